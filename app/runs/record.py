"""What run.json holds."""

import contextlib
import importlib.metadata
import os
import platform
import secrets
import subprocess
import sys
from dataclasses import dataclass, field
from datetime import datetime, timezone
from typing import Any

FORMAT = 1

_PACKAGES = ("berth-rl", "stable-baselines3", "torch", "gymnasium", "numpy", "hydra-core")


def now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="milliseconds")


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


def git_commit() -> str | None:
    """The commit of the current folder, where the user's own code is."""
    try:
        git = subprocess.run(["git", "rev-parse", "HEAD"], capture_output=True, timeout=10)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return git.stdout.decode().strip() if git.returncode == 0 else None


@dataclass(frozen=True)
class RunRecord:
    format: int = FORMAT
    id: str = field(default_factory=lambda: secrets.token_hex(6))  # W&B's too
    status: str = "running"  # or "finished", "failed", "stopped"
    timesteps: int = 0
    total_timesteps: int = 0
    saved_timesteps: int = 0  # where model.zip and the last checkpoint stand
    exact: bool | None = True  # False once a resume has not been; None once one may not have been
    error: str | None = None
    train_return: float | None = None  # the mean of recent training episodes
    eval_return: float | None = None  # the latest evaluation's mean
    best_return: float | None = None
    started: str = field(default_factory=now)
    ended: str | None = None
    command: list[str] = field(default_factory=lambda: ["berth", *sys.argv[1:]])
    working_dir: str = field(default_factory=os.getcwd)
    # For each process that has trained it: `host`, `gpus`, `from` and `until`.
    stays: list[dict[str, Any]] = field(default_factory=list)
    host: str = field(default_factory=platform.node)
    versions: dict[str, str] = field(default_factory=versions)
    git_commit: str | None = field(default_factory=git_commit)
