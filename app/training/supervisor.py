"""What happens between SB3's updates: evaluation, placement checks and stopping."""

import time

from stable_baselines3.common.callbacks import BaseCallback

from app.algorithms.saving import policy_files
from app.config.schema import Config
from app.evaluation.episodes import summarise
from app.evaluation.evaluator import Evaluator
from app.runs.folder import RunFolder
from app.runs.signals import StopRequest
from app.tracking.tracker import Tracker
from app.training.audit import audit_optimizers, enforce
from app.training.witness import Witness

_PROGRESS_SECONDS = 0.25
_CHECK_SECONDS = 15.0


class Supervisor(BaseCallback):
    reads_locals = False  # which spares the fast engine from gathering them at each step

    def __init__(
        self,
        config: Config,
        folder: RunFolder,
        tracker: Tracker,
        evaluator: Evaluator | None,
        witness: Witness,
        stop: StopRequest,
    ) -> None:
        super().__init__()
        self._every = config.eval.every
        self._folder, self._tracker, self._evaluator = folder, tracker, evaluator
        self._witness, self._stop = witness, stop
        self._evaluated_at = 0
        self._next_progress = self._next_check = 0.0
        self._optimizers_audited = False

    def _on_step(self) -> bool:
        self._stop.check()
        now = time.monotonic()
        if now >= self._next_progress:
            self._next_progress = now + _PROGRESS_SECONDS
            self._tracker.progress(self.model.num_timesteps)
            if now >= self._next_check:
                self._next_check = now + _CHECK_SECONDS
                self._witness.check()
        return True

    def _on_rollout_start(self) -> None:
        """The last update is complete here, and the next rollout has not begun."""
        if not self._optimizers_audited and self.model._n_updates:
            self._optimizers_audited = True
            enforce(audit_optimizers(self.model))
        steps = self.model.num_timesteps
        if self._every and steps // self._every > self._evaluated_at // self._every:
            self._evaluate()

    def _on_training_end(self) -> None:
        self._folder.write_files(policy_files(self.model))
        if self.model.logger.name_to_value:  # the last update's figures
            self.model.dump_logs()
        self._tracker.progress(self.model.num_timesteps)
        self._evaluate()
        self._witness.check()

    def _evaluate(self) -> None:
        if self._evaluator is None:
            return
        self._evaluated_at = self.model.num_timesteps
        metrics = summarise(self._evaluator.evaluate(self.model, self._stop.check))
        self._tracker.log({"timesteps": self._evaluated_at, **metrics})
        score, best = metrics["eval/mean_reward"], self._folder.record.best_return
        if best is None or score >= best:
            self._folder.write_files(policy_files(self.model), "best")
            best = score
        self._folder.update(timesteps=self._evaluated_at, eval_return=score, best_return=best)
