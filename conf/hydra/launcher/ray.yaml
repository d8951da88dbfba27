_target_: hydra_plugins.berth_launcher.GpuLauncher
_convert_: all
_scheduler_: ray
address: null # of a cluster, or auto; null: RAY_ADDRESS, or else a new cluster on this node
num_gpus: 1 # for each job that would use a GPU; a fraction shares one
num_cpus: 1
max_restarts: 3 # of a job whose worker or process is killed
max_pending: 1 # jobs of a search beyond those that fit, for which an autoscaler adds nodes
init: {} # more of ray.init's arguments
retries: 0
fail_fast: false
