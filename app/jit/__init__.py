"""Record a function of tensors, guard the recording, and replay it. It knows no SB3 and no RL."""
