"""Run Berth as a user does, and read what it leaves."""

import contextlib
import functools
import io
import itertools
import json
import os
import shutil
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import psutil

from berth.stored.checkpoints import Checkpoints
from berth.stored.folder import read_record
from tests.preloading import READ_AT_START, Forked, Server
from tests.simgpu import Node, python_path

ROOT = Path(__file__).parents[1]
# A few updates and one short evaluation.
SHORT = (
    "total_timesteps=64",
    "vecenv.n_envs=2",
    "algo.n_steps=16",
    "algo.batch_size=32",
    "algo.n_epochs=2",
    "eval.episodes=2",
    "eval.max_steps=20",
)
_INHERITED = ("CUDA_", "SLURM_", "OMP_", "MKL_", "OPENBLAS_", "MUJOCO_", "JAX_", "XLA_", "BERTH_")
_INHERITED += ("PYOPENGL_",)  # importing mjlab sets it
_APP = ("-m", "app")


def _read_at_start(env):
    return {name: value for name, value in env.items() if name.startswith(READ_AT_START)}


@functools.cache
def _servers(variables):
    """Two take turns, so that a run and its resume have different seeds for their hashes."""
    usual = {name: value for name, value in os.environ.items() if not name.startswith(_INHERITED)}
    usual.pop("SIMGPU_DIR", None)  # so that no import can start the driver
    return itertools.cycle([Server.started(usual | dict(variables)) for _ in range(2)])


class Berth:
    def __init__(self, folder, libraries):
        self.cwd, self._libraries, self._started = folder / "work", libraries, []
        shutil.copytree(ROOT / "tests/user", self.cwd, ignore=shutil.ignore_patterns("__pycache__"))
        self.out = self.cwd / "run"
        self.env = {k: v for k, v in os.environ.items() if not k.startswith(_INHERITED)}
        self.env |= {
            "PYTHONPATH": python_path(ROOT),
            "HOME": str(folder),
            "OMP_WAIT_POLICY": "passive",  # threads that spin would starve the other tests
            "BERTH_LEASE_DIR": str(folder / "leases"),
        }
        self.on_node().lose_driver()
        self._at_start = _read_at_start(self.env)
        self._afresh = False

    def start_afresh(self):
        """Have every later command start in a new interpreter, with nothing imported."""
        self._afresh = True

    def on_node(self, **options):
        self.node = Node(self.cwd.parent / "node", self._libraries, **options)
        self.env |= self.node.env
        return self.node

    def with_cuda_torch(self):
        """Make torch look like a CUDA build. Only for `plan`, which never imports it."""
        self._fake_torch("cuda = '13.0'")

    def with_cpu_torch(self):
        self._fake_torch("cuda = None")

    def _fake_torch(self, version):
        self.start_afresh()
        (self.cwd / "torch").mkdir(exist_ok=True)
        (self.cwd / "torch/__init__.py").write_text("raise SystemExit('torch was imported')")
        (self.cwd / "torch/version.py").write_text(version)

    def start(self, *arguments, program=_APP, prefix=(), forked=False, **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
        is_plain = (program == _APP or forked) and not prefix and len(options) == 2
        start = subprocess.Popen
        at_start = _read_at_start(self.env)
        if is_plain and not self._afresh and at_start.keys() == self._at_start.keys():
            start = functools.partial(Forked, next(_servers(tuple(at_start.items()))))
        process = start(
            [*prefix, sys.executable, *program, *map(str, arguments)],
            cwd=self.cwd,
            env=self.env,
            text=True,
            start_new_session=True,
            **options,
        )
        self._started.append(process)
        return process

    def __call__(self, *arguments, code=0):
        return finish(self.start(*arguments), code)

    def python(self, code, *arguments):
        """Run code that may find torch and SB3 imported already, and return its output."""
        return finish(self.start(*arguments, program=["-c", code], forked=True)).stdout

    def train(self, *overrides, code=0):
        return self(*SHORT, f"hydra.run.dir={self.out}", *overrides, code=code)

    def plan(self, *overrides):
        return json.loads(self("plan", "--json", *overrides).stdout)

    def status(self):
        return json.loads(self("status", "--json", ".").stdout)

    def read(self, name):
        return json.loads((self.out / name).read_text())

    def seen(self):
        """What each process that held a `Telltale` env said of itself, by PID."""
        files = self.cwd.glob("seen-*.json")
        return {int(f.stem[5:]): json.loads(wait_until(f.read_text)) for f in files}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._started:
            process.kill()
            process.wait()


def finish(process, code=0):
    stdout, stderr = process.communicate(timeout=300)
    assert process.returncode == code, f"{stdout}\n{stderr}"
    if code == 2:
        assert "Traceback" not in stderr
    return subprocess.CompletedProcess(process.args, code, stdout, stderr)


def read_until(process, text):
    """The process's output, up to the line that has `text`."""
    lines = []
    for line in process.stdout:
        lines.append(line)
        if text in line:
            return "".join(lines)
    raise AssertionError(f"{text!r} never came: {lines} {process.stderr.read()}")


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def timeless(folder):
    """The metrics, without those that depend on the clock."""
    clocked = ("time/fps", "time/time_elapsed")
    return [{k: v for k, v in row.items() if k not in clocked} for row in metrics(folder)]


def weights(folder):
    import torch

    with zipfile.ZipFile(folder / "model.zip") as archive:
        state = torch.load(io.BytesIO(archive.read("policy.pth")), map_location="cpu")
    return {name: tensor.numpy().tobytes() for name, tensor in state.items()}


def contents(folder):
    """Each file under a folder, with its bytes and the time of its last change."""
    files = filter(Path.is_file, folder.rglob("*"))
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


def cut_short(source, target, checkpoints):
    """A copy of a run, as if it had been killed some time after its first few checkpoints."""
    shutil.copytree(source, target)
    for later in Checkpoints(target).files()[:-checkpoints]:
        later.unlink()
    (target / "model.zip").unlink()
    (target / "run.json").write_text(json.dumps({**read_record(target), "status": "running"}))
    return target


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


def alive(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def assert_all_end(pids):
    assert pids
    wait_until(lambda: not any(map(alive, pids)), 30)
