# Figures from RL Baselines3 Zoo 2.9.2 (Antonin Raffin and contributors, MIT licence), where they
# differ from SB3's defaults. The format is in docs/configuration.md.

ppo:
  BipedalWalker:
    total_timesteps: 5_000_000
    vecenv: {n_envs: 32}
    env: {normalize: true}
    algo: {clip_range: 0.18, gamma: 0.999}
  BipedalWalkerHardcore:
    total_timesteps: 100_000_000
    vecenv: {n_envs: 16}
    env: {normalize: true}
    algo: {clip_range: lin_0.2, ent_coef: 0.001, learning_rate: lin_2.5e-4}
  LunarLander LunarLanderContinuous:
    total_timesteps: 1_000_000
    vecenv: {n_envs: 16}
    algo: {ent_coef: 0.01, gae_lambda: 0.98, gamma: 0.999, n_epochs: 4, n_steps: 1024}
  CarRacing:
    total_timesteps: 4_000_000
    vecenv: {n_envs: 8}
    env:
      wrappers:
        - {gymnasium.wrappers.RepeatAction: {num_repeats: 2}}
        - {gymnasium.wrappers.ResizeObservation: {shape: [64, 64]}}
        - {gymnasium.wrappers.GrayscaleObservation: {keep_dim: true}}
      frame_stack: 2
      normalize: {norm_obs: false, norm_reward: true}
    policy: {activation_fn: GELU, log_std_init: -2, net_arch: [256], ortho_init: false}
    algo: {batch_size: 128, learning_rate: lin_1e-4, n_steps: 512, sde_sample_freq: 4,
           use_sde: true}

a2c:
  LunarLander:
    total_timesteps: 200_000
    vecenv: {n_envs: 8}
    algo: {ent_coef: 1.0e-5, gamma: 0.995, learning_rate: lin_0.00083}
  LunarLanderContinuous:
    total_timesteps: 5_000_000
    vecenv: {n_envs: 4}
    env: {normalize: true}
    policy: {log_std_init: -2, ortho_init: false}
    algo: {gae_lambda: 0.9, learning_rate: lin_7e-4, n_steps: 8, use_sde: true, vf_coef: 0.4}
  BipedalWalker:
    total_timesteps: 5_000_000
    vecenv: {n_envs: 16}
    env: {normalize: true}
    policy: {log_std_init: -2, ortho_init: false}
    algo: {gae_lambda: 0.9, learning_rate: lin_0.00096, n_steps: 8, use_sde: true, vf_coef: 0.4}
  BipedalWalkerHardcore:
    total_timesteps: 200_000_000
    vecenv: {n_envs: 32}
    env: {normalize: true}
    policy: {log_std_init: -2, ortho_init: false}
    algo: {ent_coef: 0.001, gae_lambda: 0.9, learning_rate: lin_0.0008, n_steps: 8, use_sde: true,
           vf_coef: 0.4}

dqn:
  LunarLander:
    total_timesteps: 100_000
    policy: {net_arch: [256, 256]}
    algo: {batch_size: 128, buffer_size: 50_000, exploration_final_eps: 0.1,
           exploration_fraction: 0.12, gradient_steps: -1, learning_rate: 0.00063,
           learning_starts: 0, target_update_interval: 250}

sac:
  shared:
    policy: {net_arch: [400, 300]}
    algo: {learning_starts: 10_000}
  LunarLanderContinuous:
    total_timesteps: 500_000
    algo: {learning_rate: lin_7.3e-4, tau: 0.01}
  BipedalWalker:
    total_timesteps: 500_000
    policy: {log_std_init: -3, use_expln: true}
    algo: {buffer_size: 300_000, gamma: 0.98, gradient_steps: 64, learning_rate: 0.00073,
           tau: 0.02, train_freq: 64, use_sde: true}
  BipedalWalkerHardcore:
    total_timesteps: 10_000_000
    algo: {ent_coef: 0.005, learning_rate: lin_7.3e-4, tau: 0.01}

td3:
  shared:
    policy: {net_arch: [400, 300]}
    algo: {action_noise: {type: normal, std: 0.1}, learning_starts: 10_000}
  LunarLanderContinuous:
    total_timesteps: 300_000
    algo: {buffer_size: 200_000, gamma: 0.98}
  BipedalWalker:
    total_timesteps: 1_000_000
    algo: {buffer_size: 200_000, gamma: 0.98}
  BipedalWalkerHardcore:
    total_timesteps: 10_000_000
    algo: {learning_rate: lin_7e-4}

ddpg:
  shared:
    policy: {net_arch: [400, 300]}
    algo: {action_noise: {type: normal, std: 0.1}, learning_starts: 10_000}
  LunarLanderContinuous:
    total_timesteps: 300_000
    algo: {buffer_size: 200_000, gamma: 0.98}
  BipedalWalker:
    total_timesteps: 1_000_000
    algo: {buffer_size: 200_000, gamma: 0.98}
  BipedalWalkerHardcore:
    total_timesteps: 10_000_000
    algo: {learning_rate: lin_7e-4}

tqc:
  shared:
    policy: {net_arch: [400, 300]}
    algo: {learning_starts: 10_000}
  LunarLanderContinuous:
    total_timesteps: 500_000
    algo: {learning_rate: lin_7.3e-4, tau: 0.01}
  BipedalWalker:
    total_timesteps: 500_000
    policy: {log_std_init: -3, use_expln: true}
    algo: {buffer_size: 300_000, gamma: 0.98, gradient_steps: 64, learning_rate: 0.00073,
           tau: 0.02, train_freq: 64, use_sde: true}
  BipedalWalkerHardcore:
    total_timesteps: 2_000_000
    algo: {learning_rate: lin_7.3e-4, tau: 0.01}

qrdqn:
  LunarLander:
    total_timesteps: 100_000
    policy: {n_quantiles: 170, net_arch: [256, 256]}
    algo: {batch_size: 128, buffer_size: 100_000, exploration_final_eps: 0.18,
           exploration_fraction: 0.24, gamma: 0.995, gradient_steps: -1, learning_rate: lin_1.5e-3,
           learning_starts: 10_000, target_update_interval: 1, train_freq: 256}

trpo:
  shared:
    vecenv: {n_envs: 2}
  LunarLander:
    total_timesteps: 200_000
    algo: {cg_damping: 0.01, gae_lambda: 0.98, n_critic_updates: 15, n_steps: 512}
  LunarLanderContinuous:
    total_timesteps: 100_000
    env: {normalize: true}
    algo: {n_critic_updates: 20, n_steps: 1024}
  BipedalWalker:
    total_timesteps: 1_000_000
    env: {normalize: true}
    algo: {cg_max_steps: 25, n_critic_updates: 20, n_steps: 1024}
  BipedalWalkerHardcore:
    total_timesteps: 10_000_000
    env: {normalize: true}
    algo: {cg_max_steps: 25, n_critic_updates: 20, n_steps: 1024}

crossq:
  shared:
    total_timesteps: 200_000
    algo: {learning_starts: 10_000}
  LunarLanderContinuous: {}
  BipedalWalker:
    policy: {net_arch: {pi: [256, 256], qf: [1024, 1024]}}
    algo: {buffer_size: 300_000, gamma: 0.98}

ars:
  shared:
    env: {normalize: {norm_obs: true, norm_reward: false}}
    policy: {net_arch: [16]}
  LunarLander:
    total_timesteps: 2_000_000
    algo: {delta_std: 0.1, learning_rate: 0.018, n_delta: 6, n_top: 1, zero_policy: false}
  LunarLanderContinuous:
    total_timesteps: 2_000_000
    algo: {delta_std: 0.1, learning_rate: 0.018, n_delta: 4, n_top: 1, zero_policy: false}
  BipedalWalker:
    total_timesteps: 100_000_000
    algo: {alive_bonus_offset: -0.1, delta_std: 0.0075, n_delta: 64, n_top: 32}
  BipedalWalkerHardcore:
    total_timesteps: 500_000_000
    algo: {alive_bonus_offset: -0.1, delta_std: 0.0075, n_delta: 64, n_top: 32}

ppo_lstm:
  shared:
    policy: {ortho_init: false}
  BipedalWalker:
    total_timesteps: 5_000_000
    vecenv: {n_envs: 32}
    env: {normalize: true}
    policy: {activation_fn: ReLU, enable_critic_lstm: true, lstm_hidden_size: 64, net_arch: [64]}
    algo: {batch_size: 256, clip_range: 0.18, gamma: 0.999, n_steps: 256}
  BipedalWalkerHardcore:
    total_timesteps: 100_000_000
    vecenv: {n_envs: 32}
    env: {normalize: true}
    policy: {activation_fn: ReLU, enable_critic_lstm: true, lstm_hidden_size: 64, net_arch: [64]}
    algo: {batch_size: 256, clip_range: lin_0.2, ent_coef: 0.001, gamma: 0.999,
           learning_rate: lin_3e-4, n_steps: 256}
  CarRacing:
    total_timesteps: 4_000_000
    vecenv: {n_envs: 8}
    env:
      wrappers:
        - {gymnasium.wrappers.ResizeObservation: {shape: [64, 64]}}
        - {gymnasium.wrappers.GrayscaleObservation: {keep_dim: true}}
      frame_stack: 2
      normalize: {norm_obs: false, norm_reward: true}
    policy: {activation_fn: GELU, enable_critic_lstm: false, log_std_init: -2,
             lstm_hidden_size: 128}
    algo: {learning_rate: lin_1e-4, n_steps: 512, sde_sample_freq: 4, use_sde: true}
