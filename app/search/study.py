"""The Optuna study in a sweep's folder, with the request that made it."""

import os
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import optuna
from optuna.storages.journal import JournalFileBackend, JournalStorage

from app.config.fields import Count, CountOrZero, MaybeArguments, one_of, whole
from app.errors import RequestError
from app.runs.journal import STUDY

FORMAT = 1
_NAME = "berth"


@dataclass(frozen=True)
class SearchSettings:
    """`hydra.sweeper`. Its defaults are in conf/hydra/sweeper/optuna.yaml."""

    n_trials: Annotated[int, whole(1, 10_000)]
    seeds: Annotated[int, whole(1, 100)]
    pruner: Annotated[str, one_of("median", "none")]
    n_startup_trials: Count
    seed: CountOrZero
    params: MaybeArguments


class _NoLock:
    """The folder's lock keeps other writers out, and Optuna's would outlive a killed one."""

    def acquire(self) -> bool:
        return True

    def release(self) -> None:
        pass


def open_study(sweep: Path) -> optuna.Study:
    """Call it with the folder locked."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    path = sweep / STUDY
    if path.exists():  # a writer that was killed may have left half a line
        os.truncate(path, path.read_bytes().rfind(b"\n") + 1)
    storage = JournalStorage(JournalFileBackend(str(path), _NoLock()))  # type: ignore[arg-type]
    return optuna.create_study(
        storage=storage, study_name=_NAME, direction="maximize", load_if_exists=True
    )


def configure(study: optuna.Study, settings: SearchSettings) -> None:
    # From the number of trials, or a resumed search would draw its first ones again.
    seed = (settings.seed * 100_003 + len(study.trials)) % 2**32
    startup = settings.n_startup_trials
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        # The liar keeps trials that run together from all trying the same place.
        study.sampler = optuna.samplers.TPESampler(
            seed=seed, n_startup_trials=startup, constant_liar=True
        )
    median = settings.pruner == "median"
    study.pruner = optuna.pruners.MedianPruner(startup) if median else optuna.pruners.NopPruner()


def store_request(study: optuna.Study, request: dict[str, Any]) -> None:
    study.set_user_attr(_NAME, {"format": FORMAT, **request})


def stored_request(study: optuna.Study) -> dict[str, Any]:
    request = dict(study.user_attrs.get(_NAME, {}))
    if request.pop("format", None) != FORMAT:
        raise RequestError(
            f"This search's {STUDY} is empty, or from a later Berth. Start it again, or upgrade."
        )
    return request
