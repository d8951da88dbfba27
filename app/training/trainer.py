"""What happens between SB3's updates: evaluation, checks, saving and stopping."""

import contextlib
import logging
import shlex
import time
from collections.abc import Callable

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from ..config.schema import Config
from ..devices.verification import PlacementMonitor
from ..errors import Stopped
from ..process.signals import GracePeriod
from ..runs.checkpoints import State
from ..runs.folder import RunFolder
from ..tracking.tracker import Tracker
from .audit import audit_optimizers, enforce
from .checkpointer import Checkpointer
from .health import check_losses
from .periodic_evaluation import PeriodicEvaluation
from .state import restore_noise

log = logging.getLogger(__name__)

_PROGRESS_SECONDS = 0.25
_CHECK_SECONDS = 15.0


class Trainer(BaseCallback):
    reads_locals = False  # which spares the fast engine from gathering them at each step

    def __init__(
        self,
        config: Config,
        folder: RunFolder,
        tracker: Tracker,
        scoring: PeriodicEvaluation,
        witness: PlacementMonitor,
        keeper: Checkpointer,
        stop: GracePeriod,
        saved: State | None,
    ) -> None:
        super().__init__()
        self._config, self._folder, self._tracker = config, folder, tracker
        self._scoring, self._witness, self._keeper = scoring, witness, keeper
        self._stop, self._saved = stop, saved
        self._next_progress = self._next_check = 0.0
        self._optimizers_audited = self._collecting = False
        self._alone = True

    def around(self, callbacks: list[BaseCallback]) -> BaseCallback | list[BaseCallback]:
        """For `learn`. As under SB3, a rollout is logged once the callbacks have seen its end."""
        self._alone = not callbacks
        return [self, *callbacks, _AtRolloutEnd(self._log_rollout)] if callbacks else self

    def _on_training_start(self) -> None:
        if self._saved is not None:
            self._keeper.restore(self.model, self._saved)
        self._keeper.note_streams(self.model)
        self._stop.seconds = self._config.checkpoint.grace

    def _on_step(self) -> bool:
        now = time.monotonic()
        if now >= self._next_progress:
            self._next_progress = now + _PROGRESS_SECONDS
            self._tracker.progress(self.model.num_timesteps)
            if now >= self._next_check:
                self._next_check = now + _CHECK_SECONDS
                self._witness.check()
        return True

    def _on_rollout_end(self) -> None:
        self._collecting = False
        self._keeper.note_streams(self.model)
        if self._alone:
            self._log_rollout()

    def _log_rollout(self) -> None:
        # SB3 would count these iterations from the last resume, and so log at other steps.
        if isinstance(self.model, OnPolicyAlgorithm):
            iteration = self.model.num_timesteps // (self.model.n_steps * self.model.n_envs)
            if iteration % getattr(self._config.algo, "log_interval", 1) == 0:
                self.model.dump_logs(iteration)

    def _on_rollout_start(self) -> None:
        """The last update is complete here, and the next rollout has not begun."""
        if self._saved is not None:
            restore_noise(self.model, self._saved["model"])
            self._saved = None
        self._collecting = True
        check_losses(self.model)
        if not self._optimizers_audited and self.model._n_updates:
            self._optimizers_audited = True
            enforce(audit_optimizers(self.model))
        steps = self.model.num_timesteps
        with contextlib.suppress(Stopped):
            self._scoring.keep_up(self.model, self._stop.check)
        if self._stop.number is not None or self._keeper.due(steps):
            self._keeper.save(self.model, self._scoring.scored_at, rollout_begun=True)
            self._stop_if_asked(steps)

    def _on_training_end(self) -> None:
        check_losses(self.model)
        if self.model.logger.name_to_value:  # the last update's figures
            self.model.dump_logs()
        self._tracker.progress(self.model.num_timesteps)
        whole = False
        with contextlib.suppress(Stopped):
            self._scoring.finish(self.model, self._stop.check)
            whole = True
        scored_at = self._scoring.scored_at
        self._keeper.save(self.model, scored_at, rollout_begun=False, mid_step=self._collecting)
        if not whole:
            self._stop_if_asked(self.model.num_timesteps)
        self._witness.check()

    def _stop_if_asked(self, steps: int) -> None:
        if self._stop.number is not None:
            log.info(
                "Saved at %s steps. To go on: berth resume %s",
                f"{steps:,}",
                shlex.quote(str(self._folder.path)),
            )
            self._stop.check()


class _AtRolloutEnd(BaseCallback):
    def __init__(self, action: Callable[[], None]) -> None:
        super().__init__()
        self._action = action

    def _on_step(self) -> bool:
        return True

    def _on_rollout_end(self) -> None:
        self._action()
