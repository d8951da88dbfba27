# Not in config.yaml, whose own overrides would win over those of an experiment file.
defaults:
  - override hydra/launcher: gpu
  - override hydra/help: berth
  - override hydra/job_logging: berth
