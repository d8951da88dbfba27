name: rsl_rl
