"""A hyperparameter search: an Optuna study whose trials are fed to a sweep's queue."""

import math
import os
import statistics
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import optuna
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.study import StudyDirection
from optuna.trial import TrialState

from ..config.fields import Count, CountOrZero, MaybeArguments, one_of, whole
from ..config.schema import Config
from ..devices.allocation import Needs
from ..errors import BerthError, RequestError
from ..metric_names import CAPPED, EVAL_RETURN
from ..stored.checkpoints import Checkpoints
from ..stored.folder import last_score, read_record
from ..stored.journal import STUDY
from ..stored.metrics import CUT_NOTE, Evaluations, last_evaluation
from ..stored.run_status import run_status
from .job import Job
from .queue import JobSource, Queue
from .space import Space, described
from .winner import described_score, write_winner

STUDY_FORMAT = 2
_NAME = "berth"
_MOST_HALVINGS = 3  # of Hyperband, each of which keeps a third
_LOOK_SECONDS = 0.25

MakeJob = Callable[[int, list[str]], Job]  # from its number and overrides


@dataclass(frozen=True)
class SearchSettings:
    """The keys of `hydra.sweeper`. Their defaults are in conf/hydra/sweeper/optuna.yaml."""

    n_trials: Annotated[int, whole(1, 10_000)]
    seeds: Annotated[int, whole(1, 100)]
    pruner: Annotated[str, one_of("median", "hyperband", "none")]
    n_startup_trials: Count
    seed: CountOrZero
    params: MaybeArguments


class _NoLock:
    """The folder's lock keeps other writers out, and Optuna's would outlive a killed one."""

    def acquire(self) -> bool:
        return True

    def release(self) -> None:
        pass


def open_study(sweep: Path, *, lower_is_better: bool = False) -> optuna.Study:
    """Open the study in a sweep's folder, or start one. Call it with the folder locked."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    path = sweep / STUDY
    if path.exists():  # a writer that was killed may have left half a line
        os.truncate(path, path.read_bytes().rfind(b"\n") + 1)
    storage = JournalStorage(JournalFileBackend(str(path), _NoLock()))  # type: ignore[arg-type]
    direction = StudyDirection.MINIMIZE if lower_is_better else StudyDirection.MAXIMIZE
    return optuna.create_study(
        storage=storage, study_name=_NAME, direction=direction, load_if_exists=True
    )


def configure(study: optuna.Study, settings: SearchSettings, configs: Sequence[Config]) -> None:
    """Give the study its sampler and its pruner. `configs` are at the corners of its space."""
    # From the number of trials, or a resumed search would draw its first ones again.
    seed = (settings.seed * 100_003 + len(study.trials)) % 2**32
    startup = settings.n_startup_trials
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        # The liar keeps trials that run together from all trying the same place.
        study.sampler = optuna.samplers.TPESampler(
            seed=seed, n_startup_trials=startup, constant_liar=True
        )
    study.pruner = optuna.pruners.NopPruner()
    if settings.pruner == "median":
        study.pruner = optuna.pruners.MedianPruner(startup)
    elif settings.pruner == "hyperband":
        most = max(config.total_timesteps for config in configs)
        least = max(most // 3**_MOST_HALVINGS, *(config.eval.every for config in configs))
        study.pruner = optuna.pruners.HyperbandPruner(min(least, most), most, reduction_factor=3)


def store_request(study: optuna.Study, request: dict[str, Any]) -> None:
    """Keep the command that made the search in its study, for a resume."""
    study.set_user_attr(_NAME, {"format": STUDY_FORMAT, **request})


def stored_request(study: optuna.Study) -> dict[str, Any]:
    """Read back what `store_request` kept."""
    request = dict(study.user_attrs.get(_NAME, {}))
    if request.pop("format", None) not in range(1, STUDY_FORMAT + 1):
        raise RequestError(
            f"This search's {STUDY} is empty, or from a later Berth. Start it again, or upgrade."
        )
    return {"files": []} | request  # format 1 kept none


@dataclass
class _Trial:
    asked: optuna.Trial
    jobs: list[Job]  # one for each seed
    config: Config
    # Trials are compared on their first seed, since the others may not have started.
    evaluations: Evaluations


class Trials(JobSource):
    """Makes each trial's jobs, prunes poor trials, and writes down the winner.

    Trial T's seed S is job `T * seeds + S`.
    """

    def __init__(
        self,
        study: optuna.Study,
        settings: SearchSettings,
        space: Space,
        first_seed: int,
        sweep: Path,
        make_job: MakeJob,
        needs: Sequence[Needs],
    ) -> None:
        """`needs` has each kind of need that a trial's jobs may have."""
        super().__init__([])
        self._study, self._settings, self._space = study, settings, space
        self._first_seed, self._sweep, self._make_job = first_seed, sweep, make_job
        self._unfinished = study.get_trials(states=[TrialState.RUNNING])
        self._left = settings.n_trials - len(study.trials)
        self._live: list[_Trial] = []
        self._looked_at = 0.0
        self._refused = 0  # trials whose values did not go together
        self._diverged = 0  # trials whose jobs all finished, but not all with a finite score
        count = (len(self._unfinished) + max(self._left, 0)) * settings.seeds
        self.title = f"Up to {count} job(s) over {', '.join(space.searched)},"
        self.needs = [*needs] * count

    def check_finished(self) -> None:
        super().check_finished()
        if self._refused:
            raise BerthError(f"{self._refused} trial(s) could not be started. Narrow the space.")
        if self._diverged:
            raise BerthError(
                f"{self._diverged} trial(s) ended with a score that is NaN or infinite. Check the "
                "env's rewards, or narrow the space."
            )

    def feed(self, queue: Queue) -> None:
        while self._unfinished:
            self._begin(optuna.Trial(self._study, self._unfinished.pop(0)._trial_id), queue)
        look = time.monotonic() - self._looked_at >= _LOOK_SECONDS
        self._looked_at = time.monotonic() if look else self._looked_at
        for trial in list(self._live):
            states = {job.status for job in trial.jobs}
            if states == {"finished"}:
                self._complete(trial, queue)
            elif "failed" in states:
                self._end(trial, TrialState.FAIL, queue)
            elif look and self._is_poor(trial):
                self._end(trial, TrialState.PRUNED, queue)
        while self._left > 0 and queue.room > 0:
            self._left -= 1
            self._begin(self._study.ask(self._space.searched), queue)

    def summary(self) -> str:
        """Describe how the trials went, and write the winner's experiment file."""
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
            text += f" The best is trial {best.number}, with {self._best_score()}:{chosen}"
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
            self._refused += 1
            self._study.tell(asked, state=TrialState.FAIL)
            queue.display.say(f"Trial {asked.number} failed: {error}")
            return
        self.jobs += jobs
        for seed, job in enumerate(jobs, self._first_seed):
            job.name = f"trial {asked.number}" + (f", seed {seed}" if seeds > 1 else "")
            job.name += f": {described(asked.params)}"
            if run_status(job.folder).status == "finished":
                job.status = "finished"
        queue.add([job for job in jobs if job.status != "finished"])
        config = jobs[0].task.config
        assert config is not None
        self._live.append(_Trial(asked, jobs, config, Evaluations(jobs[0].folder)))
        if all(job.status == "finished" for job in jobs):
            self._complete(self._live[-1], queue)

    def _is_poor(self, trial: _Trial) -> bool:
        """Judge each new evaluation in turn, so that trials meet at the same timesteps."""
        config, is_poor, last = trial.config, False, False
        for timesteps, score in trial.evaluations.new():
            # Rollouts of different lengths pass the same mark at different timesteps.
            last = timesteps >= config.total_timesteps
            mark = config.total_timesteps if last else timesteps - timesteps % config.eval.every
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # that a resume has reported it before
                trial.asked.report(score, mark)
            is_poor = is_poor or trial.asked.should_prune()
        to_save = any(job.status != "finished" for job in trial.jobs[1:])
        return is_poor and (to_save or not last)

    def _complete(self, trial: _Trial, queue: Queue) -> None:
        self._is_poor(trial)  # its last evaluations are what later trials are held to
        self._live.remove(trial)
        scores = [last_score(read_record(job.folder)) for job in trial.jobs]
        finite = [score for score in scores if score is not None and math.isfinite(score)]
        if len(finite) < len(scores):
            self._diverged += 1
            self._study.tell(trial.asked, state=TrialState.FAIL)
            queue.display.say(f"Trial {trial.asked.number} failed: a seed has no finite score.")
            return
        self._study.tell(trial.asked, statistics.fmean(finite))
        self._write_winner()

    def _end(self, trial: _Trial, state: TrialState, queue: Queue) -> None:
        self._live.remove(trial)
        self._study.tell(trial.asked, state=state)
        for job in trial.jobs:
            queue.prune(job)

    def _best_score(self) -> str:
        best = self._study.best_trial
        seeds = self._settings.seeds
        folders = [self._sweep / str(best.number * seeds + n) for n in range(seeds)]
        metric = read_record(folders[0]).get("metric", EVAL_RETURN)
        text = described_score(metric, best.value or 0.0)
        if any(last_evaluation(folder).get(CAPPED) for folder in folders):
            text += f" ({CUT_NOTE})"
        return text

    def _write_winner(self) -> None:
        best = self._study.best_trial
        folder = self._sweep / str(best.number * self._settings.seeds)
        if values := Checkpoints(folder).read_config():
            write_winner(self._sweep, values, f"Trial {best.number}, with {self._best_score()}.")
