"""Run a function as a Hydra job, in this process or in a fresh one.

Every job of any application imports this, so it must not lead to Gymnasium or NumPy.
"""

import functools
import pickle
import re
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra._internal.callbacks import Callbacks
from hydra.core.hydra_config import HydraConfig
from hydra.core.singleton import Singleton
from hydra.core.utils import JobReturn, JobStatus, run_job, setup_globals
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, OmegaConf, open_dict, read_write

from ..config.schema import escaped
from ..process.pickling import dumps

_JOBS_KEY = re.compile(r"(?<!\\)\$\{(?!hydra\.)(\w[\w.]*)\}")


@dataclass(frozen=True)
class FrozenConfig:
    """A job's composed config: a packed one, which jobs may share, and the values that differ."""

    packed: bytes
    changes: Mapping[str, object]  # by dotted key

    def changed(self, changes: Mapping[str, object]) -> "FrozenConfig":
        """Return the same packed config with other changes."""
        return FrozenConfig(self.packed, changes)

    def apply_to(self, config: DictConfig) -> None:
        """Make the changes in a config that was unpacked from the same bytes."""
        for key, value in self.changes.items():
            node_at(config, key)._set_value(value)

    def thaw(self) -> DictConfig:
        """Return the config."""
        config: DictConfig = pickle.loads(zlib.decompress(self.packed))
        self.apply_to(config)
        return config


def freeze(composed: DictConfig) -> FrozenConfig:
    """Pack a job's composed config, since a sweep may hold thousands."""
    return FrozenConfig(zlib.compress(pickle.dumps(composed), 1), {})


def node_at(config: DictConfig, key: str) -> Any:
    """Return the node at a dotted key, or None. It follows no interpolation."""
    node: Any = config
    for part in key.split("."):
        content = node._value() if node is not None else None
        if isinstance(content, list) and part.isdigit():
            node = content[int(part)]
        else:
            node = content.get(part) if isinstance(content, dict) else None
    return node


def pickled_hydra(callbacks: Callbacks) -> bytes:
    """Pack Hydra's global state, which a job's fresh process lacks."""
    return dumps((Singleton.get_state(), callbacks))


@dataclass(frozen=True)
class HydraJob:
    """What another process needs to run one job of a sweep as Hydra would."""

    hydra: bytes  # from `pickled_hydra`
    config: FrozenConfig
    number: int
    folder: Path

    def bind(self, function: TaskFunction) -> Callable[[], JobReturn]:
        """Return a function that runs `function` as this job, in whichever process calls it."""
        return functools.partial(self._run, dumps(function))

    def _run(self, function: bytes) -> JobReturn:
        state, callbacks = pickle.loads(self.hydra)
        Singleton.set_state(state)
        setup_globals()
        config = self.config.thaw()
        with open_dict(config):
            config.hydra.job.id = config.hydra.job.num = self.number
            config.hydra.runtime.output_dir = str(self.folder)  # resolved once, by the sweep
        HydraConfig.instance().set_config(config)  # for ${hydra:...}
        return raise_if_failed(run_as_job(pickle.loads(function), config, callbacks))


def run_as_job(function: TaskFunction, composed: DictConfig, callbacks: Callbacks) -> JobReturn:
    """Run a function with the job's folder, log, variables and callbacks in force."""
    _settle_env_set(composed)
    context = HydraContext(None, callbacks)  # type: ignore[arg-type]
    return run_job(function, composed, "hydra.runtime.output_dir", None, context)


def raise_if_failed(result: JobReturn) -> JobReturn:
    """Raise the exception that Hydra caught in a job, or else return the job's result."""
    if result.status == JobStatus.FAILED:
        raise result._return_value
    return result


def _settle_env_set(config: DictConfig) -> None:
    """Fill the job's keys into hydra.job.env_set, which Hydra resolves where it cannot see them.

    The rest is left as written, so that no secret from `${oc.env:...}` is saved with the run.
    """
    written: Any = OmegaConf.to_container(config.hydra.job.env_set)
    with read_write(config.hydra):
        for name, text in written.items():
            config.hydra.job.env_set[name] = _JOBS_KEY.sub(
                lambda match: escaped(str(OmegaConf.select(config, match[1]))), text
            )
