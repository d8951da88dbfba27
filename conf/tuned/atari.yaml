# Figures from RL Baselines3 Zoo 2.9.2 (Antonin Raffin and contributors, MIT licence), where they
# differ from SB3's defaults. The format is in docs/configuration.md.

ppo:
  Atari:
    total_timesteps: 10_000_000
    vecenv: {n_envs: 8}
    env: {frame_stack: 4}
    eval: {deterministic: false}
    algo: {batch_size: 256, clip_range: lin_0.1, ent_coef: 0.01, learning_rate: lin_2.5e-4,
           n_epochs: 4, n_steps: 128}

a2c:
  Atari:
    total_timesteps: 10_000_000
    vecenv: {n_envs: 16}
    env: {frame_stack: 4}
    eval: {deterministic: false}
    policy: {optimizer_class: RMSpropTFLike, optimizer_kwargs: {eps: 1.0e-5}}
    algo: {ent_coef: 0.01, vf_coef: 0.25}

dqn:
  Atari:
    total_timesteps: 10_000_000
    env: {frame_stack: 4}
    eval: {deterministic: false}
    algo: {buffer_size: 100_000, exploration_final_eps: 0.01, learning_starts: 100_000,
           target_update_interval: 1000}

qrdqn:
  Atari:
    total_timesteps: 10_000_000
    env: {frame_stack: 4}
    eval: {deterministic: false}
    algo: {exploration_fraction: 0.025, learning_starts: 50_000}

ppo_lstm:
  Atari:
    total_timesteps: 10_000_000
    vecenv: {n_envs: 8}
    env: {atari: {terminal_on_life_loss: false}, frame_stack: 4}
    eval: {deterministic: false}
    policy: {enable_critic_lstm: false, lstm_hidden_size: 128}
    algo: {batch_size: 256, clip_range: lin_0.1, ent_coef: 0.01, learning_rate: lin_2.5e-4,
           n_epochs: 4}
