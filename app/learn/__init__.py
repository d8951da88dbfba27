"""Collecting, storing and each algorithm's losses, over arrays and tensors. It imports no SB3."""
