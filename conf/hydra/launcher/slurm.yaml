_target_: hydra_plugins.berth_launcher.GpuLauncher
_convert_: all
_scheduler_: slurm
partition: null
account: null
qos: null
constraint: null
gres: gpu:1 # for each job, or rank, that would use a GPU, such as gpu:a100:1; null: none has one
nodes: 1 # over which each job's ranks are spread
timeout_min: 60
cpus_per_task: 4 # for each rank
mem_gb: null # on each node
array_parallelism: 64
signal_delay_s: 120 # how long before its time limit a job saves and is requeued
max_requeues: 100
additional_parameters: {} # more of sbatch's options
retries: 0
fail_fast: false
