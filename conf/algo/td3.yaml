# SB3's defaults, then the preset for the env, if there is one.
defaults:
  - _self_
  - optional /preset@_global_: ${preset}/td3/${env}

name: td3
learning_rate: 0.001 # or a schedule, such as lin_3e-4
buffer_size: 1_000_000
learning_starts: 100
batch_size: 256
tau: 0.005
gamma: 0.99
train_freq: 1 # steps, or [1, episode]
gradient_steps: 1
action_noise: null # or {type: normal, std: 0.1}; the other type is ornstein_uhlenbeck
replay_buffer_class: null
replay_buffer_kwargs: null
optimize_memory_usage: false
n_steps: 1
policy_delay: 2
target_policy_noise: 0.2
target_noise_clip: 0.5
stats_window_size: 100
