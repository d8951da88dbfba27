# sb3-contrib's defaults, then the preset for the env, if there is one.
defaults:
  - _self_
  - optional /preset@_global_: ${preset}/tqc/${env}

name: tqc
learning_rate: 0.0003
buffer_size: 1_000_000
learning_starts: 100
batch_size: 256
tau: 0.005
gamma: 0.99
train_freq: 1
gradient_steps: 1
action_noise: null
replay_buffer_class: null
replay_buffer_kwargs: null
optimize_memory_usage: false
n_steps: 1
ent_coef: auto
target_update_interval: 1
target_entropy: auto
top_quantiles_to_drop_per_net: 2
use_sde: false
sde_sample_freq: -1
use_sde_at_warmup: false
stats_window_size: 100
