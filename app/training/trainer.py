"""The training loop."""

import contextlib
import functools
import inspect
import logging
import shlex
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from ..config.algorithms import Custom, OnPolicy
from ..devices.verification import PlacementMonitor
from ..envs.failures import EnvFailed
from ..errors import BerthError, Paused, RequestError
from ..sb3.algorithm import engine_of, synchronise
from ..sb3.audit import audit_optimizers, enforce
from ..tracking.tracker import Tracker
from .checkpointer import Checkpointer
from .context import RunContext
from .health import check_losses, check_not_from_nan
from .learn_steps import FunctionCallback, LearnSteps, has_stock_learn, has_users_learn
from .logger import dump_logs, has_dump_logs
from .own_learn import CallbackCheck
from .periodic_evaluation import PeriodicEvaluation
from .simulation import Simulation

log = logging.getLogger(__name__)

_PROGRESS_SECONDS = 0.25
_PLACEMENT_SECONDS = 15.0
_LOG_STEPS = 1000  # between the logs of an algorithm that has no `dump_logs`


class CutShort(BaseException):
    """A stop has ended an evaluation."""


class _PastTotal(BaseException):
    """A resumed `learn` has started its own count again, and would train beyond the total."""


@dataclass(eq=False)
class Trainer:
    """Trains a model, and between its updates evaluates it, saves it and verifies its placement."""

    run: RunContext
    model: BaseAlgorithm
    callbacks: list[BaseCallback]
    tracker: Tracker
    evaluation: PeriodicEvaluation
    checkpointer: Checkpointer
    placement: PlacementMonitor
    simulation: Simulation
    _next_progress = _next_placement_check = 0.0
    _optimizers_audited = _collecting = False
    # Held to save, or to change `_updating`, since a stop may save from another thread.
    _turn: threading.RLock = field(default_factory=threading.RLock)
    _rollout_began_at = 0
    _updating = False
    _stopping = False  # once a stop has its save, or training is over

    def train(self) -> None:
        """Train to the config's total, or until a callback or a signal ends the run."""
        engine = engine_of(self.model)
        is_custom = isinstance(self.run.config.algo, Custom)
        try:
            if is_custom:
                self.checkpointer.check_model_file()
            if has_stock_learn(self.model):
                with engine.learning() if engine else contextlib.nullcontext():
                    self._loop()
            else:
                self._follow_learn()
            if is_custom:
                self._warn_of_model_file()
        except Exception as error:
            self._explain(error)
            raise
        finally:
            with self._turn:
                self._stopping = True

    def _loop(self) -> None:
        hooks = FunctionCallback(
            step=self._on_step, rollout_start=self.checkpointer.on_rollout_start
        )
        steps = LearnSteps(self.model, self.run.config.total_timesteps, hooks, self.callbacks)
        with self._starting(restores_late=False):
            steps.start_callbacks()
        while steps.remain():
            self._between_updates()
            if not steps.collect():
                break
            self._after_rollout()
            steps.update()
        self._finish()
        steps.end_callbacks()

    def _between_updates(self) -> None:
        """The last update is complete here, and the next rollout has not begun."""
        self._check_update()
        self._note_update()
        if self.run.pause_at and self.model.num_timesteps >= self.run.pause_at:
            self._pause()
        try:  # noqa: SIM105 (a context manager is slow, and this may run at every step)
            self.evaluation.evaluate_if_due(self.model, self._check_evaluation)
        except CutShort:
            pass  # a resume will make this evaluation
        with self._turn:
            self._stop_if_saved()
            if self.run.stop.number is not None or self.checkpointer.due():
                self.checkpointer.save()
                self._stop_if_asked()
            if self.checkpointer.may_hold():
                self.checkpointer.hold()
        self._verify_placement_if_due()
        self._collecting = True
        self._rollout_began_at = self.model.num_timesteps

    def _pause(self) -> None:
        with contextlib.suppress(CutShort):
            self.evaluation.finish(self.model, self._check_evaluation)
        with self._turn:
            self._stop_if_saved()
            self.checkpointer.save()
            self._stop_if_asked()
            self._stopping = True
        self.placement.check()
        raise Paused

    def _follow_learn(self) -> None:
        """Let an algorithm's own `learn` own the loop, and do the same work from callbacks."""
        config = self.run.config
        is_custom = isinstance(config.algo, Custom)
        # The user's code may run between the start of training and that of the first rollout.
        restores_late = bool(config.algo.class_) and not config.algo.population_based
        starting = contextlib.ExitStack()
        has_started = False

        def training_start() -> None:
            nonlocal has_started
            if not has_started:  # a `learn` may call SB3's several times
                has_started = True
                starting.enter_context(self._starting(restores_late=restores_late))

        def rollout_start() -> None:
            self.checkpointer.learn_locals.on_rollout_start()
            starting.close()
            has_lost_count = is_custom and self.run.folder.record.exact is not True
            if has_lost_count and self.model.num_timesteps >= config.total_timesteps:
                raise _PastTotal
            self.checkpointer.on_rollout_start(already_drawn=True)
            self._between_updates()

        def finish() -> None:
            starting.close()
            self._finish()

        first = FunctionCallback(
            self._on_step, training_start=training_start, rollout_start=rollout_start
        )
        last = FunctionCallback(rollout_end=self._after_rollout)
        callbacks = [first, *self.callbacks, last]
        if not restores_late:
            callbacks.append(FunctionCallback(training_start=starting.close))
        with starting:
            if is_custom:
                self._call_custom_learn(callbacks)
                finish()  # only now, since it may change the model after its last rollout
            else:
                self._call_learn([FunctionCallback(training_end=finish), *callbacks])

    def _call_custom_learn(self, callbacks: list[BaseCallback]) -> None:
        check = CallbackCheck(type(self.model).__name__)
        try:
            with check.watching(self.run.pool):
                self._call_learn([check, *callbacks])
        except _PastTotal:
            for callback in self.callbacks:
                callback.on_training_end()

    def _call_learn(self, callbacks: list[BaseCallback]) -> None:
        named: dict[str, Any] = {"log_interval": None} if self._logs_iterations else {}
        self.checkpointer.learn_locals.follow(inspect.currentframe(), callbacks)
        self.model.learn(self.run.config.total_timesteps, callbacks, **named)

    @contextlib.contextmanager
    def _starting(self, *, restores_late: bool) -> Iterator[None]:
        files = self.run.earlier_files()
        with self.checkpointer.restoring(self.run.checkpoint, late=restores_late), files.kept():
            yield
        if data := self.simulation.start():
            self.placement.record("data", data)
        self.checkpointer.on_rollout_end()
        # Only now, since it may be the first reset that loads them.
        self.run.code.check_named_files(self.run.config.written)
        self.run.folder.note_code()
        self.run.stop.protect(self.run.config.checkpoint.grace, self._save_for_stop)

    def _note_update(self) -> None:
        with self._turn:
            self._stop_if_saved()
            self._updating = False
            self.checkpointer.on_update()

    def _stop_if_saved(self) -> None:
        """Stop if a stop's thread has saved. Call it on taking the turn."""
        if self._stopping:
            self.run.stop.check()

    def _save_for_stop(self) -> bool:
        """Save the last finished update, for a stop that cannot wait for the next."""
        with self._turn:
            if not self._stopping and self.checkpointer.save_last_update(updating=self._updating):
                self._stopping = True
                self._say_saved()
                return True
        return False

    def _check_evaluation(self) -> None:
        if self.run.stop.number is not None:
            raise CutShort

    def _on_step(self) -> None:
        if self.run.stop.number is not None and self.run.stop.is_overdue():
            self._save_for_stop()
            self.run.stop.check()
        if (now := time.monotonic()) >= self._next_progress:
            self._next_progress = now + _PROGRESS_SECONDS
            self.tracker.progress(self.model.num_timesteps)
            self._verify_placement_if_due()  # since a rollout may take hours

    def _after_rollout(self) -> None:
        with self._turn:
            self._stop_if_saved()
            self._collecting, self._updating = False, True
        self.checkpointer.on_rollout_end()
        self.simulation.log_metrics()
        model: Any = self.model
        if self._logs_iterations:
            # SB3 would count these iterations from the last resume, and so log at other steps.
            rollout = model.n_steps * model.n_envs * self.run.plan.rank.count
            iteration = model.num_timesteps // rollout
            if iteration % self.run.config.algo.log_interval == 0:
                model.dump_logs(iteration)
            return
        is_due = model.num_timesteps // _LOG_STEPS > self._rollout_began_at // _LOG_STEPS
        if is_due and not has_dump_logs(model):
            dump_logs(model)

    @functools.cached_property
    def _logs_iterations(self) -> bool:
        """Whether the trainer writes an on-policy algorithm's logs, in place of its `learn`."""
        if not isinstance(self.model, OnPolicyAlgorithm):
            return False
        return isinstance(self.run.config.algo, OnPolicy) or not has_users_learn(self.model)

    def _check_update(self) -> None:
        check_losses(self.model)
        is_first = self._updating and self._rollout_began_at == 0
        if is_first and isinstance(self.run.config.algo, Custom):  # it has state of its own by now
            self.checkpointer.check_model_file()
        if not self._optimizers_audited and self.model._n_updates:
            self._optimizers_audited = True
            enforce(audit_optimizers(self.model))

    def _warn_of_model_file(self) -> None:
        try:
            self.checkpointer.check_model_file()
        except RequestError as error:
            log.warning("The saved model and its scores may be wrong. %s", error)

    def _verify_placement_if_due(self) -> None:
        # The first check waits for a step, in which an env may open its context.
        if self._next_progress and time.monotonic() >= self._next_placement_check:
            self._next_placement_check = time.monotonic() + _PLACEMENT_SECONDS
            self.placement.check()

    def _finish(self) -> None:
        synchronise(self.model)
        check_losses(self.model)
        if self.model.logger.name_to_value or not has_dump_logs(self.model):
            dump_logs(self.model)  # the last update's metrics
        self.tracker.progress(self.model.num_timesteps)
        self._note_update()
        evaluated = False
        with contextlib.suppress(CutShort):
            self.evaluation.finish(self.model, self._check_evaluation)
            evaluated = True
        with self._turn:
            self._stop_if_saved()
            self.checkpointer.save(last=True, mid_step=self._collecting)
            self._stopping = True
        if not evaluated:
            self._stop_if_asked()
        self.placement.check()
        self.evaluation.check_scored()

    def _stop_if_asked(self) -> None:
        if self.run.stop.number is not None:
            self._stopping = True
            self._say_saved()
            self.run.stop.check()

    def _say_saved(self) -> None:
        folder = self.run.folder
        steps, path = f"{folder.record.saved_timesteps:,}", shlex.quote(str(folder.path))
        log.info("Saved at %s steps. To go on: berth resume %s", steps, path)

    def _explain(self, error: Exception) -> None:
        """Raise a clearer error where the cause is known, and keep the model if an env failed."""
        model, folder = self.model, self.run.folder
        if folder.has_moved:  # the user's own code may have failed to find it
            with self._turn:
                self.checkpointer.save_last_update(updating=self._updating)
        reached = max(model.num_timesteps, folder.record.saved_timesteps)
        folder.record = replace(folder.record, timesteps=reached)
        if "before the end of the first episode" in str(error):  # SB3's has no class of its own
            raise RequestError(
                "HER needs a whole episode first. Raise algo.learning_starts."
            ) from None
        if not isinstance(error, BerthError):
            check_not_from_nan(error, model)
        if isinstance(error, EnvFailed):
            self.checkpointer.rescue_model()
            raise EnvFailed(f"At timestep {model.num_timesteps:,}: {error}") from None
