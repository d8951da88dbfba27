# What `hydra/sweeper=optuna` varies when it is given no space. A key that you set is left alone.
ppo ppo_lstm maskable_ppo maskable_ppo_lstm:
  algo.learning_rate: tag(log, interval(2e-5, 3e-3))
  algo.gamma: choice(0.95, 0.98, 0.99, 0.995, 0.999)
  algo.gae_lambda: choice(0.8, 0.9, 0.95, 0.98)
  algo.n_steps: choice(256, 512, 1024, 2048)
  algo.batch_size: choice(64, 128, 256)
  algo.n_epochs: choice(5, 10, 20)
  algo.ent_coef: tag(log, interval(1e-8, 5e-2))
a2c:
  algo.learning_rate: tag(log, interval(5e-5, 5e-3))
  algo.gamma: choice(0.95, 0.98, 0.99, 0.995, 0.999)
  algo.gae_lambda: choice(0.9, 0.95, 1.0)
  algo.n_steps: choice(5, 8, 16, 32, 64)
  algo.ent_coef: tag(log, interval(1e-8, 5e-2))
dqn qrdqn:
  algo.learning_rate: tag(log, interval(2e-5, 5e-3))
  algo.gamma: choice(0.95, 0.98, 0.99, 0.995)
  algo.batch_size: choice(32, 64, 128, 256)
  algo.target_update_interval: choice(10, 250, 1000, 10000)
  algo.exploration_fraction: interval(0.02, 0.5)
  algo.exploration_final_eps: interval(0.01, 0.15)
sac tqc td3 ddpg:
  algo.learning_rate: tag(log, interval(5e-5, 3e-3))
  algo.gamma: choice(0.95, 0.98, 0.99, 0.995)
  algo.batch_size: choice(64, 128, 256, 512)
  algo.tau: tag(log, interval(1e-3, 5e-2))
