# Figures from RL Baselines3 Zoo 2.9.2 (Antonin Raffin and contributors, MIT licence), where they
# differ from SB3's defaults. The format is in docs/configuration.md.

ppo:
  shared:
    env: {normalize: true}
  Ant:
    total_timesteps: 1_000_000
  Swimmer:
    total_timesteps: 1_000_000
    vecenv: {n_envs: 4}
    algo: {batch_size: 256, gae_lambda: 0.98, gamma: 0.9999, learning_rate: 0.0006, n_steps: 1024}
  HalfCheetah:
    total_timesteps: 1_000_000
    policy: {activation_fn: ReLU, log_std_init: -2, net_arch: [256, 256], ortho_init: false}
    algo: {clip_range: 0.1, ent_coef: 0.000401762, gae_lambda: 0.92, gamma: 0.98,
           learning_rate: 2.0633e-5, max_grad_norm: 0.8, n_epochs: 20, n_steps: 512,
           vf_coef: 0.58096}
  Hopper:
    total_timesteps: 1_000_000
    policy: {activation_fn: ReLU, log_std_init: -2, net_arch: [256, 256], ortho_init: false}
    algo: {batch_size: 32, ent_coef: 0.00229519, gae_lambda: 0.99, gamma: 0.999,
           learning_rate: 9.80828e-5, max_grad_norm: 0.7, n_epochs: 5, n_steps: 512,
           vf_coef: 0.835671}
  HumanoidStandup:
    total_timesteps: 10_000_000
    policy: {activation_fn: ReLU, log_std_init: -2, net_arch: [256, 256], ortho_init: false}
    algo: {batch_size: 32, clip_range: 0.3, ent_coef: 3.62109e-6, gae_lambda: 0.9,
           learning_rate: 2.55673e-5, max_grad_norm: 0.7, n_epochs: 20, n_steps: 512,
           vf_coef: 0.430793}
  Humanoid:
    total_timesteps: 10_000_000
    policy: {activation_fn: ReLU, log_std_init: -2, net_arch: [256, 256], ortho_init: false}
    algo: {batch_size: 256, clip_range: 0.3, ent_coef: 0.00238306, gae_lambda: 0.9, gamma: 0.95,
           learning_rate: 3.56987e-5, max_grad_norm: 2, n_epochs: 5, n_steps: 512,
           vf_coef: 0.431892}
  InvertedDoublePendulum:
    total_timesteps: 1_000_000
    algo: {batch_size: 512, clip_range: 0.4, ent_coef: 1.05057e-6, gae_lambda: 0.8, gamma: 0.98,
           learning_rate: 0.000155454, n_steps: 128, vf_coef: 0.695929}
  InvertedPendulum:
    total_timesteps: 1_000_000
    algo: {clip_range: 0.4, ent_coef: 1.37976e-7, gae_lambda: 0.9, gamma: 0.999,
           learning_rate: 0.000222425, max_grad_norm: 0.3, n_epochs: 5, n_steps: 32,
           vf_coef: 0.19816}
  Reacher:
    total_timesteps: 1_000_000
    algo: {batch_size: 32, clip_range: 0.3, ent_coef: 7.52585e-8, gae_lambda: 1.0, gamma: 0.9,
           learning_rate: 0.000104019, max_grad_norm: 0.9, n_epochs: 5, n_steps: 512,
           vf_coef: 0.950368}
  Walker2d:
    total_timesteps: 1_000_000
    algo: {batch_size: 32, clip_range: 0.1, ent_coef: 0.000585045, learning_rate: 5.05041e-5,
           max_grad_norm: 1, n_epochs: 20, n_steps: 512, vf_coef: 0.871923}

a2c:
  shared:
    env: {normalize: true}
  HalfCheetah Ant Hopper Walker2d:
    total_timesteps: 1_000_000
  Humanoid:
    total_timesteps: 2_000_000
  Swimmer:
    total_timesteps: 1_000_000
    algo: {gamma: 0.9999}

sac:
  shared:
    algo: {learning_starts: 10_000}
  HalfCheetah Ant Hopper Walker2d:
    total_timesteps: 1_000_000
  Humanoid:
    total_timesteps: 2_000_000
  Swimmer:
    total_timesteps: 1_000_000
    algo: {gamma: 0.999}

td3:
  shared:
    policy: {net_arch: [400, 300]}
    algo: {action_noise: {type: normal, std: 0.1}, learning_starts: 10_000}
  HalfCheetah Ant Hopper Walker2d:
    total_timesteps: 1_000_000
  Humanoid:
    total_timesteps: 2_000_000
  Swimmer:
    total_timesteps: 1_000_000
    algo: {gamma: 0.9999}

ddpg:
  shared:
    policy: {net_arch: [400, 300]}
    algo: {action_noise: {type: normal, std: 0.1}, learning_starts: 10_000}
  HalfCheetah Ant Hopper Walker2d:
    total_timesteps: 1_000_000
  Humanoid:
    total_timesteps: 2_000_000
  Swimmer:
    total_timesteps: 1_000_000
    algo: {gamma: 0.9999}

tqc:
  shared:
    algo: {learning_starts: 10_000}
  HalfCheetah Ant Walker2d:
    total_timesteps: 1_000_000
  Hopper:
    total_timesteps: 1_000_000
    algo: {top_quantiles_to_drop_per_net: 5}
  Humanoid:
    total_timesteps: 2_000_000
  Swimmer:
    total_timesteps: 1_000_000
    algo: {gamma: 0.999}

trpo:
  shared:
    vecenv: {n_envs: 2}
    env: {normalize: true}
    algo: {cg_max_steps: 25, n_critic_updates: 20, n_steps: 1024}
  Ant Hopper Walker2d:
    total_timesteps: 1_000_000
  HalfCheetah:
    total_timesteps: 1_000_000
    algo: {target_kl: 0.04}
  Humanoid:
    total_timesteps: 2_000_000
  Swimmer:
    total_timesteps: 1_000_000
    algo: {gamma: 0.9999}

crossq:
  shared:
    total_timesteps: 5_000_000
    policy: {net_arch: {pi: [256, 256], qf: [2048, 2048]}}
    algo: {learning_starts: 5000}
  HalfCheetah Ant Hopper Walker2d Humanoid HumanoidStandup: {}
  Swimmer:
    algo: {gamma: 0.999}

ars:
  shared:
    policy: {name: linear}
  Swimmer:
    total_timesteps: 2_000_000
    algo: {delta_std: 0.01, n_delta: 1, n_top: 1}
  Hopper:
    total_timesteps: 7_000_000
    env: {normalize: {norm_obs: true, norm_reward: false}}
    algo: {alive_bonus_offset: -1, delta_std: 0.025, learning_rate: 0.01, n_top: 4}
  HalfCheetah:
    total_timesteps: 12_500_000
    env: {normalize: {norm_obs: true, norm_reward: false}}
    algo: {delta_std: 0.03, n_delta: 32, n_top: 4}
  Walker2d:
    total_timesteps: 75_000_000
    env: {normalize: {norm_obs: true, norm_reward: false}}
    algo: {alive_bonus_offset: -1, delta_std: 0.025, learning_rate: 0.03, n_delta: 40, n_top: 30}
  Ant:
    total_timesteps: 75_000_000
    env: {normalize: {norm_obs: true, norm_reward: false}}
    algo: {alive_bonus_offset: -1, delta_std: 0.025, learning_rate: 0.015, n_delta: 60, n_top: 20}
  Humanoid:
    total_timesteps: 250_000_000
    env: {normalize: {norm_obs: true, norm_reward: false}}
    algo: {alive_bonus_offset: -5, delta_std: 0.0075, n_delta: 256, n_top: 256}

ppo_lstm:
  shared:
    env: {normalize: true}
  Ant:
    total_timesteps: 1_000_000
  Swimmer:
    total_timesteps: 1_000_000
    vecenv: {n_envs: 4}
    algo: {batch_size: 256, gae_lambda: 0.98, gamma: 0.9999, learning_rate: 0.0006, n_steps: 1024}
  HalfCheetah:
    total_timesteps: 1_000_000
    policy: {activation_fn: ReLU, log_std_init: -2, net_arch: [256, 256], ortho_init: false}
    algo: {batch_size: 64, clip_range: 0.1, ent_coef: 0.000401762, gae_lambda: 0.92, gamma: 0.98,
           learning_rate: 2.0633e-5, max_grad_norm: 0.8, n_epochs: 20, n_steps: 512,
           vf_coef: 0.58096}
  Hopper:
    total_timesteps: 1_000_000
    policy: {activation_fn: ReLU, log_std_init: -2, net_arch: [256, 256], ortho_init: false}
    algo: {batch_size: 32, ent_coef: 0.00229519, gae_lambda: 0.99, gamma: 0.999,
           learning_rate: 9.80828e-5, max_grad_norm: 0.7, n_epochs: 5, n_steps: 512,
           vf_coef: 0.835671}
  HumanoidStandup:
    total_timesteps: 10_000_000
    policy: {activation_fn: ReLU, log_std_init: -2, net_arch: [256, 256], ortho_init: false}
    algo: {batch_size: 32, clip_range: 0.3, ent_coef: 3.62109e-6, gae_lambda: 0.9,
           learning_rate: 2.55673e-5, max_grad_norm: 0.7, n_epochs: 20, n_steps: 512,
           vf_coef: 0.430793}
  Humanoid:
    total_timesteps: 10_000_000
    policy: {activation_fn: ReLU, log_std_init: -2, net_arch: [256, 256], ortho_init: false}
    algo: {batch_size: 256, clip_range: 0.3, ent_coef: 0.00238306, gae_lambda: 0.9, gamma: 0.95,
           learning_rate: 3.56987e-5, max_grad_norm: 2, n_epochs: 5, n_steps: 512,
           vf_coef: 0.431892}
  InvertedDoublePendulum:
    total_timesteps: 1_000_000
    algo: {batch_size: 512, clip_range: 0.4, ent_coef: 1.05057e-6, gae_lambda: 0.8, gamma: 0.98,
           learning_rate: 0.000155454, vf_coef: 0.695929}
  InvertedPendulum:
    total_timesteps: 1_000_000
    algo: {batch_size: 64, clip_range: 0.4, ent_coef: 1.37976e-7, gae_lambda: 0.9, gamma: 0.999,
           learning_rate: 0.000222425, max_grad_norm: 0.3, n_epochs: 5, n_steps: 32,
           vf_coef: 0.19816}
  Reacher:
    total_timesteps: 1_000_000
    algo: {batch_size: 32, clip_range: 0.3, ent_coef: 7.52585e-8, gae_lambda: 1.0, gamma: 0.9,
           learning_rate: 0.000104019, max_grad_norm: 0.9, n_epochs: 5, n_steps: 512,
           vf_coef: 0.950368}
  Walker2d:
    total_timesteps: 1_000_000
    algo: {batch_size: 32, clip_range: 0.1, ent_coef: 0.000585045, learning_rate: 5.05041e-5,
           max_grad_norm: 1, n_epochs: 20, n_steps: 512, vf_coef: 0.871923}
