"""A real Slurm and a real Ray, each with two GPUs. `make test-cluster` runs these tests."""

import contextlib
import os
import socket
import stat
import subprocess

import pytest

from tests.running import wait_until

SLURM = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
ReturnToService=2
MaxArraySize=4
GresTypes=gpu
# A lone node called localhost answers to every name, so it comes second.
NodeName=other NodeAddr=127.0.0.1 Port=6820 CPUs=8 RealMemory=16000 Gres=gpu:2
NodeName=localhost NodeAddr=127.0.0.1 CPUs=8 RealMemory=16000 Gres=gpu:2
PartitionName=main Nodes=localhost Default=YES
PartitionName=both Nodes=localhost,other
"""


@pytest.fixture(autouse=True, scope="session")
def isolated():
    """Ray asks cloud metadata addresses about itself, so it must have nowhere to send that."""
    if {name for _, name in socket.if_nameindex()} & {"near", "far"} != {"near", "far"}:
        pytest.fail("Run these through tests/cluster/isolated.sh, as `make test-cluster` does.")


@contextlib.contextmanager
def daemon(*command, **options):
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


@pytest.fixture(scope="session")
def slurm_environment(isolated, tmp_path_factory):
    folder = tmp_path_factory.mktemp("slurm")
    (folder / "slurm.conf").write_text(SLURM.format(folder=folder))
    for number in range(2):
        os.mknod(folder / f"gpu{number}", stat.S_IFCHR | 0o666, os.makedev(1, 3))
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-1]\n")
    (folder / "munge.key").write_bytes(os.urandom(128))
    (folder / "munge.key").chmod(0o600)
    files = {"key-file": "key", "socket": "socket", "pid-file": "pid", "seed-file": "seed"}
    munge = [f"--{flag}={folder}/munge.{name}" for flag, name in files.items()]
    variables = {"SLURM_CONF": str(folder / "slurm.conf")}
    env = os.environ | variables

    def is_idle():
        command = ["sinfo", "--noheader", "--Node", "--format=%t"]
        states = subprocess.run(command, env=env, capture_output=True, text=True).stdout
        return set(states.split()) == {"idle"}

    with daemon("munged", "--foreground", "--force", *munge):
        wait_until((folder / "munge.socket").exists)
        with (
            daemon("slurmctld", "-D", env=env),
            daemon("slurmd", "-D", "-N", "localhost", env=env),
            daemon("slurmd", "-D", "-N", "other", env=env),
        ):
            wait_until(is_idle, 40)
            yield variables


@pytest.fixture
def slurm(berth, slurm_environment):
    berth.on_node(gpus=2, mixed=True)
    berth.env |= slurm_environment
    return ("hydra/launcher=slurm", "hydra.launcher.cpus_per_task=1")


@pytest.fixture
def ray(berth):
    berth.on_node(gpus=2, mixed=True)
    (berth.cwd.parent / "ray_bootstrap_config.yaml").write_text("{}")
    berth.env |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    return ("hydra/launcher=ray", "hydra.launcher.init={num_cpus:4,object_store_memory:100000000}")
