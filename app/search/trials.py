"""Feed a sweep's queue with trials, prune the poor ones, and write down the winner."""

import statistics
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import optuna
import yaml
from optuna.trial import TrialState

from app.config.rules import checked_config
from app.config.run_folder import escaped
from app.config.schema import Config
from app.errors import RequestError
from app.launch.job import Job
from app.launch.queue import Queue
from app.runs.atomic import atomic_files
from app.runs.checkpoints import Checkpoints
from app.runs.folder import read_record
from app.runs.metrics import Evaluations
from app.runs.standing import standing
from app.search.space import Space
from app.search.study import SearchSettings

WINNER = "best.yaml"
_LOOK_SECONDS = 0.25
_NOT_THE_EXPERIMENT = ("device", "tracker", "preset", "resume")

MakeJob = Callable[[int, list[str]], Job]  # from its number and overrides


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
            if standing(job.folder).status == "finished":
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
            kept = {key: value for key, value in values.items() if key not in _NOT_THE_EXPERIMENT}
            text = yaml.safe_dump({"preset": "none", **kept}, sort_keys=False, allow_unicode=True)
            with atomic_files(self._sweep / WINNER) as [file]:
                file.write(f"# Trial {best.number}, with a return of {best.value:.6g}.\n".encode())
                file.write(escaped(text).encode())
