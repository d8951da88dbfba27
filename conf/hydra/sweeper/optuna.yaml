_target_: berth.hydra_adapter.searches.Search
n_trials: 20
seeds: 1 # for each trial, counting up from `seed`
pruner: median # or hyperband, or none
n_startup_trials: 5 # drawn at random, and completed before any is pruned
seed: 0 # the sampler's
params: null # the space, if it is not on the command line: {key: interval(0, 1), ...}
