"""The one package that knows Hydra: composing configs, and running jobs and sweeps through it."""
