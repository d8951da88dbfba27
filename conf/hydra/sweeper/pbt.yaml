_target_: berth.hydra_adapter.populations.start_population
population: 8
every: auto # timesteps in a generation; auto: a tenth of total_timesteps
quantile: 0.25 # the worst such share copies the best such share
resample: 0.25 # the chance that a copied value is drawn anew, and not moved a step
seed: 0 # of those draws
params: null # the space, if it is not on the command line: {key: interval(0, 1), ...}
