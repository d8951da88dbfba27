"""Trackers, which send a run's metrics to the console, files, TensorBoard and W&B."""
