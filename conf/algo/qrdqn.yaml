# sb3-contrib's defaults, then the preset for the env, if there is one.
defaults:
  - _self_
  - optional /preset@_global_: ${preset}/qrdqn/${env}

name: qrdqn
learning_rate: 5.0e-05
buffer_size: 1_000_000
learning_starts: 100
batch_size: 32
tau: 1.0
gamma: 0.99
train_freq: 4
gradient_steps: 1
replay_buffer_class: null
replay_buffer_kwargs: null
optimize_memory_usage: false
n_steps: 1
target_update_interval: 10_000
exploration_fraction: 0.005
exploration_initial_eps: 1.0
exploration_final_eps: 0.01
max_grad_norm: null
stats_window_size: 100
