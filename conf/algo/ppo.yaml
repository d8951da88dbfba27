# SB3's defaults, then the preset for the env, if there is one.
defaults:
  - _self_
  - optional /preset@_global_: ${preset}/ppo/${env}

name: ppo
learning_rate: 0.0003 # or a schedule, such as lin_3e-4
n_steps: 2048
batch_size: 64
n_epochs: 10
gamma: 0.99
gae_lambda: 0.95
clip_range: 0.2
clip_range_vf: null
normalize_advantage: true
ent_coef: 0.0
vf_coef: 0.5
max_grad_norm: 0.5
use_sde: false
sde_sample_freq: -1
rollout_buffer_class: null
rollout_buffer_kwargs: null
target_kl: null
stats_window_size: 100

# rsl_rl's recipe, which SB3 does not have. See docs/simulators.md. null: off.
desired_kl: null # for learning_rate=adaptive_1e-3; null: 0.01
pessimistic_value_clip: null
clip_networks_apart: null
linear_std: null
shuffle_once: null
random_episode_ages: null
