"""The checks and training trials that `berth doctor` runs on a node."""
