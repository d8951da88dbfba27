spec: cuda
