# sb3-contrib's defaults, then the preset for the env, if there is one.
defaults:
  - _self_
  - optional /preset@_global_: ${preset}/ppo_lstm/${env}

name: ppo_lstm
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
use_sde: false
sde_sample_freq: -1
target_kl: null
stats_window_size: 100

# rsl_rl's recipe, which SB3 does not have. See docs/simulators.md. null: off.
desired_kl: null # for learning_rate=adaptive_1e-3; null: 0.01
pessimistic_value_clip: null
clip_networks_apart: null
linear_std: null
shuffle_once: null
random_episode_ages: null
