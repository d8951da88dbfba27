# sb3-contrib's defaults, then the preset for the env, if there is one.
defaults:
  - _self_
  - optional /preset@_global_: ${preset}/trpo/${env}

name: trpo
learning_rate: 0.001
n_steps: 2048
batch_size: 128
gamma: 0.99
cg_max_steps: 15
cg_damping: 0.1
line_search_shrinking_factor: 0.8
line_search_max_iter: 10
n_critic_updates: 10
gae_lambda: 0.95
use_sde: false
sde_sample_freq: -1
rollout_buffer_class: null
rollout_buffer_kwargs: null
normalize_advantage: true
target_kl: 0.01
sub_sampling_factor: 1
stats_window_size: 100
