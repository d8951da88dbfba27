"""The typed config of a run, its checks, and the presets and RL Zoo files that feed it."""
