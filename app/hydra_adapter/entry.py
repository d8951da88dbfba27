"""What a job's process runs."""

import pickle
import sys
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle
from hydra.core.hydra_config import HydraConfig
from hydra.core.singleton import Singleton
from hydra.core.utils import JobStatus, run_job, setup_globals
from hydra.types import HydraContext
from omegaconf import DictConfig, open_dict

from ..errors import BerthError, RequestError, describe
from ..process.parent import keep_open
from .compose import settle_env_set


@dataclass(frozen=True)
class Outcome:
    result: bytes | None  # the pickled JobReturn
    error: str | None = None
    worth_retrying: bool = True


class Entry:
    def __init__(self, leases: tuple[int, ...]) -> None:
        keep_open(leases)

    def run(self, hydra: bytes, task: bytes, config: DictConfig, number: int, folder: Path) -> Any:
        state, callbacks = pickle.loads(hydra)
        Singleton.set_state(state)
        setup_globals()
        with open_dict(config):
            config.hydra.job.id = config.hydra.job.num = number
            config.hydra.runtime.output_dir = str(folder)  # resolved once, by the launcher
        HydraConfig.instance().set_config(config)  # for ${hydra:...}
        settle_env_set(config)
        context = HydraContext(None, callbacks)  # type: ignore[arg-type]
        result = run_job(pickle.loads(task), config, "hydra.runtime.output_dir", None, context)
        if result.status == JobStatus.COMPLETED:
            return Outcome(cloudpickle.dumps(result))
        error = result._return_value
        if isinstance(error, BerthError):
            print(f"error: {error}", file=sys.stderr)
        else:
            traceback.print_exception(error)
        return Outcome(None, describe(error), not isinstance(error, RequestError))

    def close(self) -> None:
        pass
