# @package _global_
preset:
  source: RL Baselines3 Zoo
total_timesteps: 100_000
vecenv:
  n_envs: 8
algo:
  n_steps: 32
  batch_size: 256
  n_epochs: 20
  gamma: 0.98
  gae_lambda: 0.8
  learning_rate: lin_1e-3
  clip_range: lin_0.2
