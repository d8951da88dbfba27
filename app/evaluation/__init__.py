"""Evaluate a policy, record videos of it, and export it."""
