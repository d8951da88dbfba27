spec: auto
