"""What happens between SB3's updates: evaluation, checks, saving and stopping."""

import logging
import shlex
import time

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from app.algorithms.saving import policy_files
from app.config.schema import Config
from app.errors import Stopped
from app.evaluation.episodes import summarise
from app.evaluation.evaluator import Evaluator
from app.runs.checkpoints import State
from app.runs.folder import RunFolder
from app.runs.signals import GracePeriod
from app.tracking.tracker import Tracker
from app.training.audit import audit_optimizers, enforce
from app.training.health import check_losses, check_weights
from app.training.keeper import Keeper
from app.training.state import restore_noise
from app.training.witness import Witness

log = logging.getLogger(__name__)

_LOG_INTERVALS = {"a2c": 100}  # in rollouts, as SB3 has them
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
        keeper: Keeper,
        stop: GracePeriod,
        saved: State | None,
    ) -> None:
        super().__init__()
        self._config, self._folder, self._tracker = config, folder, tracker
        self._evaluator, self._witness, self._keeper = evaluator, witness, keeper
        self._stop, self._saved = stop, saved
        self._evaluated_at = saved["evaluated_at"] if saved else 0
        self._next_progress = self._next_check = 0.0
        self._optimizers_audited = False

    def _on_training_start(self) -> None:
        if self._saved is not None:
            self._keeper.restore(self.model, self._saved)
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
        # SB3 would count these iterations from the last resume, and so log at other steps.
        if isinstance(self.model, OnPolicyAlgorithm):
            iteration = self.model.num_timesteps // (self.model.n_steps * self.model.n_envs)
            if iteration % _LOG_INTERVALS.get(self._config.algo.name, 1) == 0:
                self.model.dump_logs(iteration)

    def _on_rollout_start(self) -> None:
        """The last update is complete here, and the next rollout has not begun."""
        if self._saved is not None:
            restore_noise(self.model, self._saved["model"])
            self._saved = None
        check_losses(self.model)
        if not self._optimizers_audited and self.model._n_updates:
            self._optimizers_audited = True
            enforce(audit_optimizers(self.model))
        steps, every = self.model.num_timesteps, self._config.eval.every
        if every and steps // every > self._evaluated_at // every:
            self._evaluate()
        if self._stop.number is not None or self._keeper.due(steps):
            self._keeper.save(self.model, self._evaluated_at, rollout_begun=True)
            self._stop_if_asked(steps)

    def _on_training_end(self) -> None:
        check_losses(self.model)
        if self.model.logger.name_to_value:  # the last update's figures
            self.model.dump_logs()
        self._tracker.progress(self.model.num_timesteps)
        whole = self._evaluated_at == self.model.num_timesteps or self._evaluate()
        self._keeper.save(self.model, self._evaluated_at, rollout_begun=False)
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

    def _evaluate(self) -> bool:
        """False if a signal cut it short; a resume then does it again."""
        if self._evaluator is None:
            return True
        check_weights(self.model)
        try:
            metrics = summarise(self._evaluator.evaluate(self.model, self._stop.check))
        except Stopped:
            return False
        self._evaluated_at = self.model.num_timesteps
        self._tracker.log({"timesteps": self._evaluated_at, **metrics})
        score, best = metrics["eval/mean_reward"], self._folder.record.best_return
        if best is None or score >= best:
            self._folder.write_files(policy_files(self.model), "best")
            best = score
        self._folder.update(timesteps=self._evaluated_at, eval_return=score, best_return=best)
        return True
