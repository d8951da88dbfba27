"""Hyperparameter search, on Optuna."""
