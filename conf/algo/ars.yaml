# sb3-contrib's defaults, then the preset for the env, if there is one.
defaults:
  - _self_
  - optional /preset@_global_: ${preset}/ars/${env}

name: ars
n_delta: 8
n_top: null
learning_rate: 0.02
delta_std: 0.05
zero_policy: true
alive_bonus_offset: 0
n_eval_episodes: 1
stats_window_size: 100
