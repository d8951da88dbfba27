"""The Optuna study in a sweep's folder, with the request that made it."""

import os
import statistics
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import optuna
import yaml
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.trial import TrialState

from ..config.fields import Count, CountOrZero, Mark, MaybeArguments, one_of, whole
from ..config.rules import checked_config
from ..config.schema import Config, escaped
from ..errors import RequestError
from ..hydra_adapter.space import Space
from ..runs.atomic import atomic_files
from ..runs.checkpoints import Checkpoints
from ..runs.folder import read_record
from ..runs.journal import STUDY
from ..runs.metrics import Evaluations
from ..runs.run_status import run_status
from .job import Job
from .queue import Queue

STUDY_FORMAT = 1
_NAME = "berth"
WINNER = "best.yaml"
_LOOK_SECONDS = 0.25

MakeJob = Callable[[int, list[str]], Job]  # from its number and overrides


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
    study.set_user_attr(_NAME, {"format": STUDY_FORMAT, **request})


def stored_request(study: optuna.Study) -> dict[str, Any]:
    request = dict(study.user_attrs.get(_NAME, {}))
    if request.pop("format", None) != STUDY_FORMAT:
        raise RequestError(
            f"This search's {STUDY} is empty, or from a later Berth. Start it again, or upgrade."
        )
    return request


@dataclass
class _Trial:
    asked: optuna.Trial
    jobs: list[Job]  # one for each seed
    config: Config
    # Trials are compared on their first seed, since the others may not have started.
    evaluations: Evaluations


class Trials:
    """Trial T's seed S is job `T * seeds + S`."""

    def __init__(
        self,
        study: optuna.Study,
        settings: SearchSettings,
        space: Space,
        first_seed: int,
        sweep: Path,
        make_job: MakeJob,
    ) -> None:
        self._study, self._settings, self._space = study, settings, space
        self._first_seed, self._sweep, self._make_job = first_seed, sweep, make_job
        self._unfinished = study.get_trials(states=[TrialState.RUNNING])
        self._left = settings.n_trials - len(study.trials)
        self._live: list[_Trial] = []
        self._looked_at = 0.0
        self.refused = 0  # trials whose values did not go together

    @property
    def count(self) -> int:
        """How many jobs are still to come."""
        return (len(self._unfinished) + max(self._left, 0)) * self._settings.seeds

    def feed(self, queue: Queue) -> None:
        while self._unfinished:
            self._begin(optuna.Trial(self._study, self._unfinished.pop(0)._trial_id), queue)
        look = time.monotonic() - self._looked_at >= _LOOK_SECONDS
        self._looked_at = time.monotonic() if look else self._looked_at
        for trial in list(self._live):
            states = {job.status for job in trial.jobs}
            if states == {"finished"}:
                self._complete(trial)
            elif "failed" in states:
                self._end(trial, TrialState.FAIL, queue)
            elif look and self._is_poor(trial):
                self._end(trial, TrialState.PRUNED, queue)
        while self._left > 0 and queue.room > 0:
            self._left -= 1
            self._begin(self._study.ask(self._space.searched), queue)

    def summary(self) -> str:
        states = [trial.state for trial in self._study.trials]
        words = {
            "COMPLETE": "complete",
            "PRUNED": "pruned",
            "FAIL": "failed",
            "RUNNING": "unfinished",
        }
        counts = [f"{n} {words[s.name]}" for s in TrialState if (n := states.count(s))]
        text = f"{len(states)} trial(s): {', '.join(counts)}."
        if TrialState.COMPLETE in states:
            self._write_winner()
            best = self._study.best_trial
            chosen = "".join(f"\n  {key.lstrip('+')}={value}" for key, value in best.params.items())
            text += f" The best is trial {best.number}, with a return of {best.value:.6g}:{chosen}"
        return text

    def _begin(self, asked: optuna.Trial, queue: Queue) -> None:
        seeds = self._settings.seeds
        try:
            if set(asked.params) != set(self._space.searched):
                raise RequestError("The search was killed as it drew this trial's values.")
            overrides = self._space.overrides(asked.params)
            jobs = [
                self._make_job(
                    asked.number * seeds + n, [*overrides, f"seed={self._first_seed + n}"]
                )
                for n in range(seeds)
            ]
        except RequestError as error:
            self.refused += 1
            self._study.tell(asked, state=TrialState.FAIL)
            queue.display.say(f"Trial {asked.number} failed: {error}")
            return
        for job in jobs:
            job.name = f"trial {asked.number}" + f", seed {job.overrides[-1][5:]}" * (seeds > 1)
            if run_status(job.folder).status == "finished":
                job.status = "finished"
        queue.add([job for job in jobs if job.status != "finished"])
        config = checked_config(jobs[0].work.values or {})
        self._live.append(_Trial(asked, jobs, config, Evaluations(jobs[0].folder)))
        if all(job.status == "finished" for job in jobs):
            self._complete(self._live[-1])

    def _is_poor(self, trial: _Trial) -> bool:
        config, new = trial.config, trial.evaluations.new()
        for timesteps, score in new:
            # Rollouts of different lengths pass the same mark at different timesteps.
            last = timesteps >= config.total_timesteps
            mark = config.total_timesteps if last else timesteps - timesteps % config.eval.every
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # that a resume has reported it before
                trial.asked.report(score, mark)
        to_save = any(job.status != "finished" for job in trial.jobs[1:])
        return bool(new) and (to_save or not last) and trial.asked.should_prune()

    def _complete(self, trial: _Trial) -> None:
        self._is_poor(trial)  # its last evaluations are what later trials are held to
        self._live.remove(trial)
        scores = [read_record(job.folder)["eval_return"] for job in trial.jobs]
        self._study.tell(trial.asked, statistics.fmean(scores))
        self._write_winner()

    def _end(self, trial: _Trial, state: TrialState, queue: Queue) -> None:
        self._live.remove(trial)
        self._study.tell(trial.asked, state=state)
        for job in trial.jobs:
            queue.prune(job)

    def _write_winner(self) -> None:
        best = self._study.best_trial
        folder = self._sweep / str(best.number * self._settings.seeds)
        if values := Checkpoints(folder).read_config():
            personal = Config.keys_with(Mark.PERSONAL)
            kept = {key: value for key, value in values.items() if key not in personal}
            text = yaml.safe_dump({"preset": "none", **kept}, sort_keys=False, allow_unicode=True)
            with atomic_files(self._sweep / WINNER) as [file]:
                file.write(f"# Trial {best.number}, with a return of {best.value:.6g}.\n".encode())
                file.write(escaped(text).encode())
