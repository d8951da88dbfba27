# SB3's defaults, then the preset for the env, if there is one.
defaults:
  - _self_
  - optional /preset@_global_: ${preset}/a2c/${env}

name: a2c
learning_rate: 0.0007 # or a schedule, such as lin_3e-4
n_steps: 5
gamma: 0.99
gae_lambda: 1.0
ent_coef: 0.0
vf_coef: 0.5
max_grad_norm: 0.5
rms_prop_eps: 1.0e-5
use_rms_prop: true
use_sde: false
sde_sample_freq: -1
rollout_buffer_class: null
rollout_buffer_kwargs: null
normalize_advantage: false
stats_window_size: 100
