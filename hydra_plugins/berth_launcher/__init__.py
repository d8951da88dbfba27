"""Berth's launchers. Every Hydra program runs this file, so it imports nothing until used."""

import importlib
from collections.abc import Sequence
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.utils import JobReturn
from hydra.plugins.launcher import Launcher

ConfigStore.instance().store(
    group="hydra/launcher",
    name="gpu",
    provider="berth",
    node={
        "_target_": "hydra_plugins.berth_launcher.GpuLauncher",
        "_convert_": "all",
        "gpus": None,
        "jobs_per_gpu": 1,
        "preemptible": False,
        "retries": 0,
        "fail_fast": False,
    },
)


class GpuLauncher(Launcher):
    def __init__(self, **settings: Any) -> None:
        self._launcher = importlib.import_module("berth.hydra_adapter.launcher").Launcher(settings)

    def setup(self, **context: Any) -> None:
        self._launcher.setup(**context)

    def launch(
        self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int
    ) -> Sequence[JobReturn]:
        returns: list[JobReturn] = self._launcher.launch(job_overrides, initial_job_idx)
        return returns
