# Figures from RL Baselines3 Zoo 2.9.2 (Antonin Raffin and contributors, MIT licence), where they
# differ from SB3's defaults. The format is in docs/configuration.md.

ppo:
  Pendulum:
    total_timesteps: 100_000
    vecenv: {n_envs: 4}
    algo: {gamma: 0.9, learning_rate: 0.001, n_steps: 1024, sde_sample_freq: 4, use_sde: true}
  CartPole:
    total_timesteps: 100_000
    vecenv: {n_envs: 8}
    algo: {batch_size: 256, clip_range: lin_0.2, gae_lambda: 0.8, gamma: 0.98,
           learning_rate: lin_0.001, n_epochs: 20, n_steps: 32}
  MountainCar:
    total_timesteps: 1_000_000
    vecenv: {n_envs: 16}
    env: {normalize: true}
    algo: {gae_lambda: 0.98, n_epochs: 4, n_steps: 16}
  MountainCarContinuous:
    total_timesteps: 20_000
    env: {normalize: true}
    policy: {log_std_init: -3.29, ortho_init: false}
    algo: {batch_size: 256, clip_range: 0.1, ent_coef: 0.00429, gae_lambda: 0.9, gamma: 0.9999,
           learning_rate: 7.77e-5, max_grad_norm: 5, n_steps: 8, use_sde: true, vf_coef: 0.19}
  Acrobot:
    total_timesteps: 1_000_000
    vecenv: {n_envs: 16}
    env: {normalize: true}
    algo: {gae_lambda: 0.94, n_epochs: 4, n_steps: 256}

a2c:
  CartPole:
    total_timesteps: 500_000
    vecenv: {n_envs: 8}
  MountainCar:
    total_timesteps: 1_000_000
    vecenv: {n_envs: 16}
    env: {normalize: true}
  Acrobot:
    total_timesteps: 500_000
    vecenv: {n_envs: 16}
    env: {normalize: true}
  Pendulum:
    total_timesteps: 1_000_000
    vecenv: {n_envs: 8}
    env: {normalize: true}
    policy: {log_std_init: -2, ortho_init: false}
    algo: {gae_lambda: 0.9, gamma: 0.9, learning_rate: lin_7e-4, n_steps: 8, use_sde: true,
           vf_coef: 0.4}
  MountainCarContinuous:
    total_timesteps: 100_000
    vecenv: {n_envs: 4}
    env: {normalize: true}
    policy: {log_std_init: 0.0, ortho_init: false}
    algo: {n_steps: 100, sde_sample_freq: 16, use_sde: true}

dqn:
  shared:
    eval: {every: 2500} # ours: these policies swing, and best/ must be able to catch a good one
    policy: {net_arch: [256, 256]}
  CartPole:
    total_timesteps: 50_000
    algo: {batch_size: 64, buffer_size: 100_000, exploration_final_eps: 0.04,
           exploration_fraction: 0.16, gradient_steps: 128, learning_rate: 0.0023,
           learning_starts: 1000, target_update_interval: 10, train_freq: 256}
  MountainCar:
    total_timesteps: 120_000
    algo: {batch_size: 128, buffer_size: 10_000, exploration_final_eps: 0.07,
           exploration_fraction: 0.2, gamma: 0.98, gradient_steps: 8, learning_rate: 0.004,
           learning_starts: 1000, target_update_interval: 600, train_freq: 16}
  Acrobot:
    total_timesteps: 100_000
    algo: {batch_size: 128, buffer_size: 50_000, exploration_final_eps: 0.1,
           exploration_fraction: 0.12, gradient_steps: -1, learning_rate: 0.00063,
           learning_starts: 0, target_update_interval: 250}

sac:
  MountainCarContinuous:
    total_timesteps: 50_000
    policy: {log_std_init: -3.67, net_arch: [64, 64], use_expln: true}
    algo: {batch_size: 512, buffer_size: 50_000, ent_coef: 0.1, gamma: 0.9999, gradient_steps: 32,
           learning_starts: 0, tau: 0.01, train_freq: 32, use_sde: true}
  Pendulum:
    total_timesteps: 20_000
    algo: {learning_rate: 0.001}

td3:
  shared:
    policy: {net_arch: [400, 300]}
  MountainCarContinuous:
    total_timesteps: 300_000
    algo: {action_noise: {type: ornstein_uhlenbeck, std: 0.5}}
  Pendulum:
    total_timesteps: 20_000
    algo: {action_noise: {type: normal, std: 0.1}, buffer_size: 200_000, gamma: 0.98,
           learning_starts: 10_000}

ddpg:
  shared:
    policy: {net_arch: [400, 300]}
  MountainCarContinuous:
    total_timesteps: 300_000
    algo: {action_noise: {type: ornstein_uhlenbeck, std: 0.5}}
  Pendulum:
    total_timesteps: 20_000
    algo: {action_noise: {type: normal, std: 0.1}, buffer_size: 200_000, gamma: 0.98,
           learning_starts: 10_000}

tqc:
  MountainCarContinuous:
    total_timesteps: 50_000
    policy: {log_std_init: -3.67, net_arch: [64, 64], use_expln: true}
    algo: {batch_size: 512, buffer_size: 50_000, ent_coef: 0.1, gamma: 0.9999, gradient_steps: 32,
           learning_starts: 0, tau: 0.01, train_freq: 32, use_sde: true}
  Pendulum:
    total_timesteps: 20_000
    algo: {learning_rate: 0.001}

qrdqn:
  shared:
    eval: {every: 2500} # ours: these policies swing, and best/ must be able to catch a good one
    policy: {net_arch: [256, 256]}
  CartPole:
    total_timesteps: 50_000
    policy: {n_quantiles: 10}
    algo: {batch_size: 64, buffer_size: 100_000, exploration_final_eps: 0.04,
           exploration_fraction: 0.16, gradient_steps: 128, learning_rate: 0.0023,
           learning_starts: 1000, target_update_interval: 10, train_freq: 256}
  MountainCar:
    total_timesteps: 120_000
    policy: {n_quantiles: 25}
    algo: {batch_size: 128, buffer_size: 10_000, exploration_final_eps: 0.07,
           exploration_fraction: 0.2, gamma: 0.98, gradient_steps: 8, learning_rate: 0.004,
           learning_starts: 1000, target_update_interval: 600, train_freq: 16}
  Acrobot:
    total_timesteps: 100_000
    policy: {n_quantiles: 25}
    algo: {batch_size: 128, buffer_size: 50_000, exploration_final_eps: 0.1,
           exploration_fraction: 0.12, gradient_steps: -1, learning_rate: 0.00063,
           learning_starts: 0, target_update_interval: 250}

trpo:
  shared:
    vecenv: {n_envs: 2}
  CartPole:
    total_timesteps: 100_000
    algo: {batch_size: 512, cg_damping: 0.001, gae_lambda: 0.98, n_critic_updates: 20,
           n_steps: 512}
  Pendulum:
    total_timesteps: 100_000
    algo: {gamma: 0.9, n_critic_updates: 15, n_steps: 1024, sde_sample_freq: 4, use_sde: true}
  Acrobot:
    total_timesteps: 100_000
    env: {normalize: true}
    algo: {n_steps: 1024}
  MountainCar:
    total_timesteps: 100_000
    env: {normalize: true}
    algo: {n_critic_updates: 20, n_steps: 1024}
  MountainCarContinuous:
    total_timesteps: 50_000
    env: {normalize: true}
    algo: {sde_sample_freq: 4, use_sde: true}

crossq:
  shared:
    algo: {policy_delay: 2}
  MountainCarContinuous:
    total_timesteps: 50_000
    policy: {log_std_init: -1, net_arch: [64, 64], use_expln: true}
    algo: {buffer_size: 50_000, gamma: 0.9999, gradient_steps: 32, learning_rate: 0.0007,
           train_freq: 32, use_sde: true}
  Pendulum:
    total_timesteps: 20_000
    policy: {net_arch: [256, 256]}

ars:
  CartPole:
    total_timesteps: 50_000
    policy: {name: linear}
    algo: {n_delta: 2}
  Pendulum:
    total_timesteps: 2_000_000
    env: {normalize: {norm_obs: true, norm_reward: false}}
    policy: {net_arch: [16]}
    algo: {delta_std: 0.1, learning_rate: 0.018, n_delta: 4, n_top: 1, zero_policy: false}
  Acrobot:
    total_timesteps: 500_000
    env: {normalize: {norm_obs: true, norm_reward: false}}
    policy: {net_arch: [16]}
    algo: {delta_std: 0.1, learning_rate: 0.018, n_delta: 4, n_top: 1, zero_policy: false}
  MountainCar:
    total_timesteps: 500_000
    env: {normalize: {norm_obs: true, norm_reward: false}}
    policy: {net_arch: [16]}
    algo: {delta_std: 0.1, learning_rate: 0.018, n_top: 1, zero_policy: false}
  MountainCarContinuous:
    total_timesteps: 500_000
    env: {normalize: {norm_obs: true, norm_reward: false}}
    policy: {net_arch: [16]}
    algo: {delta_std: 0.2, learning_rate: 0.018, n_delta: 4, n_top: 1, zero_policy: false}

ppo_lstm:
  Acrobot:
    total_timesteps: 1_000_000
    vecenv: {n_envs: 16}
    env: {normalize: true}
    algo: {gae_lambda: 0.94, n_epochs: 4, n_steps: 256}
