app_name: berth
header: ""
footer: ""
template: |
  Berth trains Stable-Baselines3 agents, with every process on the device that you ask for.

  Usage
    ${program:} [overrides]                 train
    ${program:} -m [overrides]              sweep, one GPU a job
    ${program:} plan [--json] [-m] [...]    check the request and print the device plan
    ${program:} resume DIR [overrides]      continue a run, or what is unfinished in a sweep
    ${program:} resume SWEEP seed=4,5       add seeds to a sweep
    ${program:} evaluate RUN [--json] [...] score a run, a sweep or an SB3 zip; video=true films it
    ${program:} export RUN                  write RUN/policy.onnx
    ${program:} report DIR... [--out DIR] [--watch]   compare runs; --out adds figures and tables
    ${program:} doctor [--json]             check this node, and prove placement on each GPU

  Finding, repeating and branching (RUN may be `latest`)
    ${program:} ls [DIR] [KEY=VALUE] [--tag T] [--status S] [--sort KEY]   one line a run
    ${program:} diff RUN RUN                  their config, code, versions and hardware
    ${program:} rerun [-m] RUN [overrides]    train again, from the folder's own config and code
    ${program:} fork [-m] RUN [model=STEPS] [overrides]   go on from a checkpoint, with other values

  On a shared node
    ${program:} --detach [-m] [overrides]   check it, print its folder, and return
    ${program:} status [--json] [--watch] [DIR]   what is live, and who holds or awaits a GPU
    ${program:} logs [-f] DIR               a run's, a job's or a sweep's output
    ${program:} stop DIR                    save and stop a run, one job or a sweep
    ${program:} clean [--dry-run] DIR       free the checkpoints of finished runs

  Examples
    ${program:}                                      PPO solves CartPole
    ${program:} device=cuda:3 vecenv=subproc         learner and env workers on GPU 3
    ${program:} device=cuda:3 device.learner=cpu env=my_module:MyEnv-v0
    ${program:} algo=sac env=Pendulum-v1 total_timesteps=2e4 algo.learning_rate=lin_1e-3
    ${program:} policy.net_arch=[256,256] env.normalize=true tracker=wandb
    ${program:} -m device=cuda seed=1,2,3,4 hydra.launcher.gpus=[1,3]
    ${program:} -m hydra/sweeper=optuna 'algo.learning_rate=tag(log,interval(1e-5,1e-2))'
    ${program:} -m hydra/sweeper=pbt hydra.sweeper.population=8      population-based training
    ${program:} -m hydra/launcher=slurm device=cuda seed=1,2,3,4     (or ray)

  Groups (the first option is the default)
    device    auto, cpu, cuda (any free GPU), cuda:N, N, GPU-<uuid>, MIG-<uuid>, [cuda:1,cuda:3]
    vecenv    auto, dummy, subproc, native (a Gymnasium vector env), envpool
    algo      ${algorithms:}
    policy    auto, mlp, cnn, multi_input, lstm, linear
    env       CartPole-v1, or any Gymnasium id: ALE/Pong-v5, my_module:MyEnv-v0
    preset    tuned, none, or the path of an RL Zoo file
    engine    fast, sb3
    tracker   local, tensorboard, wandb
    experiment  none, or a set-up of yours: conf/experiment/<name>.yaml, or a path

  Keys
    device.learner, device.envs, device.eval       a device for one role
    device.count, device.collectives               one run on several GPUs; auto, nccl or gloo
    device.share                                   run on a card that another job has leased
    vecenv.n_envs, vecenv.workers                  how many envs, in how many processes
    algo.<name>, policy.<name>                     SB3's hyperparameters and policy_kwargs
    env.kwargs, env.wrappers, env.normalize, env.frame_stack
    eval.every, eval.metric, eval.episodes, eval.max_steps, eval.video, eval.background
    checkpoint.every, .keep, .replay, resume, vecenv.step_timeout, vecenv.restarts
    algo.class, policy.class, callbacks, init_from   your own classes, or a model to start from
    name, tags, total_timesteps, seed, schedule, snapshot, vecnormalize, hydra.run.dir
    hydra.launcher.gpus, .jobs_per_gpu, .retries, .fail_fast, .preemptible

  `--cfg job` prints every key with its value, and `--hydra-help` lists Hydra's own flags.
  Exit codes: 0 finished, 1 failed, 2 the request cannot be met, 128+N stopped by signal N.
