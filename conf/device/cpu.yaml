spec: cpu
