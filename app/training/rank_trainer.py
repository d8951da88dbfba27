"""The training loop of a run with several ranks, which decide together.

They meet after each rollout, to pool what it has given and to hear of a callback that has ended
training. They meet between updates, to do as rank 0 says: save, stop or compare their weights.
"""

import contextlib
import logging
import math
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass

from stable_baselines3.common.callbacks import (
    BaseCallback,
    StopTrainingOnNoModelImprovement,
    StopTrainingOnRewardThreshold,
)
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from ..errors import Paused
from ..ranks.peers import RankFailed
from ..sb3.algorithm import synchronise
from ..state.users_code import home_of, is_known
from .drift import Drift
from .learn_steps import OFF_POLICY_LOG_INTERVAL, FunctionCallback, LearnSteps
from .new_values import all_callbacks
from .pooled_progress import PooledLogs, PooledMoments
from .rank_checkpointer import RankCheckpointer
from .trainer import CutShort, Trainer

log = logging.getLogger(__name__)

# An off-policy rollout may be one step long, so those ranks meet between updates only this often.
_MEETING_SECONDS = 0.1
_DRIFT_SECONDS = 10.0


class _Ended(BaseException):
    """A callback has ended training on another rank."""


def leave_scores_to_rank_0(callbacks: Sequence[BaseCallback]) -> None:
    """Keep SB3's callbacks from ending the run for another rank's score, which no log shows."""
    for callback in all_callbacks(callbacks):
        if isinstance(callback, StopTrainingOnRewardThreshold):
            callback.reward_threshold = math.inf
        elif isinstance(callback, StopTrainingOnNoModelImprovement):
            callback.min_evals = sys.maxsize


@dataclass(eq=False)
class RankTrainer(Trainer):
    """Every rank runs it."""

    checkpointer: RankCheckpointer

    def __post_init__(self) -> None:
        assert self.run.ranks and self.run.team
        self._ranks, self._team = self.run.ranks, self.run.team
        self._drift = Drift(self.model, self._ranks)
        self._moments = PooledMoments(self.model, self.run.pool, self._ranks)
        self._will_meet = True  # between this update and the next
        self._met_at = self._compared_at = 0.0
        self._has_compared_an_update = False
        # Whether a callback hears of a rollout's end, which comes after the ranks have met.
        self._may_change_late = any(
            not is_known(home_of(type(callback)._on_rollout_end))
            for callback in all_callbacks(self.callbacks)
        )
        self._told_warnings = 0
        self._told_placement: object = None

    def _loop(self) -> None:
        hooks = FunctionCallback(
            step=self._on_step,
            rollout_start=self.checkpointer.on_rollout_start,
            rollout_end=self._pool_rollout,  # before the user's callbacks hear of it
        )
        total = self.run.config.total_timesteps
        steps = LearnSteps(self.model, total, hooks, self.callbacks, logs_episodes=False)
        with self._starting(restores_late=False):
            steps.start_callbacks()
        self._start_alike()
        with contextlib.suppress(_Ended):
            while steps.remain():
                self._between_updates()
                if not steps.collect():
                    self._pool_rollout(has_ended=True)
                self._after_rollout()
                steps.update()
        self._finish()
        steps.end_callbacks()
        self._meet()

    def _start_alike(self) -> None:
        synchronise(self.model)
        self._drift.take_rank_0s()
        if self.run.checkpoint or self.run.config.init_from:
            self._moments.take_rank_0s()
        else:
            self._moments.pool()  # those of the first reset
        self._logs = PooledLogs(self.model)

    def _pool_rollout(self, *, has_ended: bool = False) -> None:
        model = self.model
        synchronise(model)
        note = self._logs.note(self.simulation.log_metrics())
        note["ended_at"] = model.num_timesteps if has_ended else None
        note["will_meet"] = self._ranks.number == 0 and self._has_business()
        note["settings"] = self._drift.print_of_settings()
        notes = self._ranks.share(note)
        episodes = self._logs.merge(notes)
        self._moments.pool()
        self._will_meet = notes[0]["will_meet"]
        if ends := [each["ended_at"] for each in notes if each["ended_at"] is not None]:
            model.num_timesteps = min(ends)
            raise _Ended
        self._check_settings([each["settings"] for each in notes])
        if any(number % OFF_POLICY_LOG_INTERVAL == 0 for number in episodes):
            model.dump_logs()

    def _check_settings(self, prints: list[int]) -> None:
        """Do so before an update, since other hyperparameters may ask for other collectives."""
        if len(set(prints)) > 1:
            self._drift.check()

    def _after_rollout(self) -> None:
        if self._may_change_late:
            self._check_settings(self._ranks.share(self._drift.print_of_settings()))
        super()._after_rollout()

    def _has_business(self) -> bool:
        is_late = time.monotonic() - self._met_at > _MEETING_SECONDS
        is_asked = self.run.stop.number is not None or self.checkpointer.due()
        return is_late or is_asked or isinstance(self.model, OnPolicyAlgorithm)

    def _between_updates(self) -> None:
        self._check_update()
        self._note_update()
        pause_at = self.run.pause_at
        pauses = bool(pause_at and self.model.num_timesteps >= pause_at)
        evaluate = self.evaluation.finish if pauses else self.evaluation.evaluate_if_due
        with contextlib.suppress(CutShort):
            evaluate(self.model, self._check_evaluation)
        self._verify_placement_if_due()
        if pauses or self._will_meet:
            self._do_as_rank_0_says(pauses)
        self._collecting = True
        self._rollout_began_at = self.model.num_timesteps

    def _do_as_rank_0_says(self, pauses: bool) -> None:
        stop, checkpointer = self.run.stop, self.checkpointer
        is_first = self._optimizers_audited and not self._has_compared_an_update
        is_late = time.monotonic() - self._compared_at > _DRIFT_SECONDS
        number, saves, holds, compares = self._meet(
            stop.number, checkpointer.due(), checkpointer.may_hold(), is_first or is_late
        )
        saves = saves or pauses or number is not None
        if saves or holds or compares:
            self._drift.check()
            self._compared_at = time.monotonic()
            self._has_compared_an_update = self._optimizers_audited
        with self._turn:
            self._stop_if_saved()
            if saves:
                checkpointer.save()
            elif holds:
                checkpointer.hold()
            if number is not None:
                stop.number = number
                self._stop_if_asked()
            self._stopping = pauses
        if pauses:
            self.placement.check()
            self._meet()
            raise Paused

    def _meet(self, *decisions: int | None) -> list[int | None]:
        """Return rank 0's decisions. It hears the others' warnings, and where they have run."""
        warnings = list(self._team.warnings)[self._told_warnings :]
        placement = self.placement.own_json()
        news = placement != self._told_placement and placement
        self._told_warnings += len(warnings)
        self._told_placement = placement
        first, *others = self._ranks.share([warnings, news] if self._ranks.number else decisions)
        self._met_at = time.monotonic()
        if self._ranks.number == 0:
            self._hear(dict(enumerate(others, 1)))
        return list(first)

    def _hear(self, notes: dict[int, list[list[object]]]) -> None:
        for rank, (warnings, _) in notes.items():
            for warning in map(str, warnings):
                if warning not in self._team.warnings:
                    self._team.warnings[warning] = None
                    log.warning("Rank %d: %s", rank, warning)
        if reports := {rank: placement for rank, (_, placement) in notes.items() if placement}:
            self.placement.take_reports(reports)  # type: ignore[arg-type]

    def _on_step(self) -> None:
        self._ranks.check()
        if self.checkpointer.saves_alone or self.run.stop.number is None:
            super()._on_step()  # else a stop waits for the meeting, which is at most a rollout away

    def _check_evaluation(self) -> None:
        self._ranks.check()
        super()._check_evaluation()

    def _finish(self) -> None:
        if not self._collecting:
            self._check_update()
            self._drift.check()
            synchronise(self.model)
            self._logs.merge(self._ranks.share(self._logs.note(())))  # the last update's metrics
        super()._finish()

    def _explain(self, error: Exception) -> None:
        if self._ranks.number == 0 and isinstance(error, RankFailed):
            with self._turn:
                self.checkpointer.save_held()
                if self._collecting:
                    self.checkpointer.rescue_model()
        super()._explain(error)
