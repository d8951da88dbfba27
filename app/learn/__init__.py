"""The algorithms' losses and gradient steps, as functions of tensors. It imports no SB3."""
