name: linear
