# The defaults, except for hyperparameters and trackers. Types and ranges: app/config/schema.py.
# Later entries win, and `algo` brings in the preset, so whatever you choose overrides it.
defaults:
  - hydra_defaults
  - _self_
  - algo: ppo
  - preset: tuned
  - device: auto
  - vecenv: auto
  - policy: auto
  - env: CartPole-v1
  - engine: fast
  - tracker: local
  - experiment: null

name: null # a label, for `berth ls` and the trackers
tags: []
total_timesteps: 100_000
seed: 0
resume: false # true: if the folder holds this run or sweep already, continue it
snapshot: true # run from a copy of your code; to resume after an edit: original, or current
init_from: null # an SB3 model.zip or a run's folder, whose networks training starts from
vecnormalize: null # that model's VecNormalize file, or none; null: its own, or the one beside it
callbacks: [] # dotted names, or {dotted.name: {argument: value}}
schedule: [] # values to take on later: [{timesteps: 5e4, algo.learning_rate: 1e-4}]

algo:
  class: null # your own subclass of the algorithm, by dotted name
  kwargs: null # its further arguments

device:
  spec: auto
  count: auto # of ranks, each a learner with its share of the envs; auto: one for each GPU named
  collectives: auto # how ranks exchange gradients: nccl or gloo; auto: nccl if it passes a test
  learner: null # null: follow `device`
  envs: null
  eval: null # null: the policy where the learner runs, the envs where the envs run
  threads: auto # the learner's
  share: false # true: run on a card that another job has leased, and do not wait for it

vecenv:
  name: auto
  n_envs: 1
  workers: auto # auto: one for each env of your own; the standard suites share one a core
  step_timeout: null # seconds; null: say where a stuck env is, and keep waiting
  restarts: 0 # how many failed workers to replace
  wrappers: [] # SB3 VecEnvWrappers, written as env.wrappers are

env:
  id: ???
  kwargs: {} # for gymnasium.make, or for your class or function
  wrappers: [] # dotted names, or {dotted.name: {argument: value}}
  normalize: false # true, or VecNormalize's arguments
  frame_stack: 1
  atari: auto # the standard preprocessing, for Atari games; false, or AtariWrapper's arguments
  info_keys: [] # numbers in an episode's last info, to log
  adapt_spaces: false # convert spaces that SB3 cannot train on, such as a Tuple or a Dict of actions
  action_limit: null # the bound for actions that have none

# SB3's policy_kwargs. null: SB3's default for this algorithm and policy.
policy:
  name: auto
  net_arch: null
  activation_fn: null
  features_extractor_class: null
  features_extractor_kwargs: null
  share_features_extractor: null
  normalize_images: null
  optimizer_class: null
  optimizer_kwargs: null
  ortho_init: null
  log_std_init: null
  full_std: null
  use_expln: null
  squash_output: null
  clip_mean: null
  n_critics: null
  n_quantiles: null
  lstm_hidden_size: null
  n_lstm_layers: null
  shared_lstm: null
  enable_critic_lstm: null
  actor_obs: null # the keys of a dict observation that the actor sees; null: all
  critic_obs: null
  class: null # your own policy class, by dotted name
  kwargs: null # any other policy_kwargs

engine:
  name: fast
  backend: auto # native (the CPU only), eager, or compile (torch.compile)
  cuda_graphs: false # on a GPU, for networks that are made of stock modules

eval:
  every: auto # timesteps; auto: 25,000, or more on a simulator; 0: no evaluation at all
  metric: eval/mean_reward # what chooses best/, and what a search or a population optimises
  lower_is_better: false
  episodes: 10
  max_steps: auto # for one episode; auto: 27,000, or the env's own limit if that is longer
  deterministic: true
  background: false # in a process of its own, while training goes on
  shared: false # play on the training simulator, for a card with no room for a second
  video: false # film each evaluation's first episode
  env: null # another env to evaluate on
  kwargs: {} # laid over env.kwargs

checkpoint:
  every: auto # timesteps; auto: 100,000, or more if saving is slow; 0: no checkpoints at all
  seconds: 60 # and this often, unless saving is slow
  keep: 2 # resume states; a number in `every` also keeps each such step's policy
  grace: auto # seconds to save in after a signal; auto: 8 after a SIGTERM from outside
  replay: auto # a resume replays actions into the standard suites alone; true: any env; false
  replay_steps: 100_000 # the longest episode that a resume replays

hydra:
  job:
    name: train
  run:
    dir: outputs/${now:%Y-%m-%d_%H-%M-%S}_${unique:}
  sweep:
    dir: outputs/${now:%Y-%m-%d_%H-%M-%S}_${unique:}
