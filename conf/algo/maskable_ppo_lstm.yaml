# The defaults of ppo_lstm, then the preset for the env, if there is one.
defaults:
  - _self_
  - optional /preset@_global_: ${preset}/maskable_ppo_lstm/${env}

name: maskable_ppo_lstm
learning_rate: 0.0003
n_steps: 128
batch_size: 128
n_epochs: 10
gamma: 0.99
gae_lambda: 0.95
clip_range: 0.2
clip_range_vf: null
normalize_advantage: true
ent_coef: 0.0
vf_coef: 0.5
max_grad_norm: 0.5
target_kl: null
stats_window_size: 100
