"""Sweeps: a queue of jobs, each in a fresh process on its own GPU."""
