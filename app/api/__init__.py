"""Runs and sweeps from Python: `berth.train`, `berth.sweep` and `berth.Run`."""
