"""The learner's side of the envs: SB3's VecEnv contract."""
