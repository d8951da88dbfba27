"""Find the cores and memory that this process may use, and what the installed software supports."""

import contextlib
import ctypes
import functools
import importlib.util
import math
import os
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

import psutil


def affinity() -> tuple[int, ...]:
    """Return the numbers of the cores that this process may run on; empty except on Linux."""
    return tuple(sorted(os.sched_getaffinity(0))) if sys.platform == "linux" else ()


def usable_cores(root: Path = Path("/")) -> int:
    """Count the cores that this process's affinity and cgroup quotas allow."""
    cores = len(affinity()) or os.cpu_count() or 1
    for folder in _cgroups(root, "cpu"):
        quota = _numbers(folder / "cpu.max") or (
            _numbers(folder / "cpu.cfs_quota_us") + _numbers(folder / "cpu.cfs_period_us")
        )
        if len(quota) == 2 and min(quota) > 0:
            cores = min(cores, math.ceil(quota[0] / quota[1]))
    return cores


@functools.cache
def default_thread_counts() -> set[int]:
    """Return the counts that torch may start with, by its build: one a core or one a CPU."""
    siblings = set()
    for number in affinity():
        with contextlib.suppress(OSError):
            topology = Path(f"/sys/devices/system/cpu/cpu{number}/topology")
            siblings.add((topology / "thread_siblings_list").read_text())
    counts = len(siblings), len(affinity()), psutil.cpu_count(logical=False), os.cpu_count()
    return {count for count in counts if count}


def usable_memory(root: Path = Path("/")) -> int:
    """Return the bytes of memory that the machine and this process's cgroups allow."""
    limits = [int(psutil.virtual_memory().total)]
    for folder in _cgroups(root, "memory"):
        limits += _numbers(folder / "memory.max") + _numbers(folder / "memory.limit_in_bytes")
    return min(limits)


def torch_cuda_version() -> str | None:
    """Return the CUDA version that torch was built for, or None for a CPU build.

    It is read from torch's files, since importing torch takes seconds and must wait for the mask.
    """
    found = re.search(r"(?m)^cuda\b[^=\n]*= *['\"]([\d.]+)", _source("torch", "version.py"))
    return found[1] if found else None


def mujoco_counts_cuda_ids() -> bool:
    """Say whether mujoco reads MUJOCO_EGL_DEVICE_ID as a CUDA id (as 4.2 does), not EGL's index."""
    return "EGL_CUDA_DEVICE_NV" in _source("mujoco", "egl/__init__.py")


def runs_mps(environ: Mapping[str, str]) -> bool:
    """Say whether CUDA would find an MPS daemon, by looking for the daemon's control pipe."""
    folder = environ.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps")
    return os.path.exists(os.path.join(folder, "control"))


def has_library(name: str) -> bool:
    """Say whether a shared library loads. This loads it, so use a throwaway process."""
    try:
        ctypes.CDLL(name)
    except OSError:
        return False
    return True


def _source(package: str, file: str) -> str:
    spec = importlib.util.find_spec(package)
    return _text(Path(spec.origin).parent / file) if spec and spec.origin else ""


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """Yield this process's cgroup folders (v1 and v2) and their parents, whose limits bind too."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            own = Path(path.lstrip("/"))
            yield from (mount / folder for folder in (own, *own.parents))


def _numbers(file: Path) -> list[int]:
    with contextlib.suppress(ValueError):  # "max": no limit
        return [int(word) for word in _text(file).split()]
    return []


def _text(file: Path) -> str:
    try:
        return file.read_text(errors="replace")
    except OSError:
        return ""
