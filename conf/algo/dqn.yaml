# SB3's defaults, then the preset for the env, if there is one.
defaults:
  - _self_
  - optional /preset@_global_: ${preset}/dqn/${env}

name: dqn
learning_rate: 0.0001 # or a schedule, such as lin_3e-4
buffer_size: 1_000_000
learning_starts: 100
batch_size: 32
tau: 1.0
gamma: 0.99
train_freq: 4 # steps, or [1, episode]
gradient_steps: 1
replay_buffer_class: null
replay_buffer_kwargs: null
optimize_memory_usage: false
n_steps: 1
target_update_interval: 10_000
exploration_fraction: 0.1
exploration_initial_eps: 1.0
exploration_final_eps: 0.05
max_grad_norm: 10
stats_window_size: 100
