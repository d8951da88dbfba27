"""Ways to run a tensor function: eagerly, from a tape, compiled, or as a CUDA graph."""
