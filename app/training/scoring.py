"""Evaluate during training, and keep the best policy."""

from collections.abc import Callable
from pathlib import Path

from stable_baselines3.common.base_class import BaseAlgorithm

from app.algorithms.saving import policy_files
from app.config.schema import EvalConfig
from app.evaluation.episodes import summarise
from app.evaluation.evaluator import Evaluator
from app.runs.folder import RunFolder
from app.runs.metrics import EVAL_RETURN
from app.tracking.tracker import Tracker
from app.training.health import check_weights


class Scoring:
    """One evaluation at a time. In the background, the next one waits its turn; training never."""

    def __init__(
        self,
        config: EvalConfig,
        folder: RunFolder,
        tracker: Tracker,
        evaluator: Evaluator | None,
        scored_at: int,
    ) -> None:
        self._config, self._folder, self._tracker = config, folder, tracker
        self._evaluator, self.scored_at = evaluator, scored_at
        self._snapshot: tuple[int, dict[str, bytes]] | None = None  # what is being evaluated

    def keep_up(self, model: BaseAlgorithm, on_step: Callable[[], None]) -> None:
        """Between updates. `on_step` may raise, which leaves the evaluation to a resume."""
        if self._evaluator is None:
            return
        if self._snapshot and self._evaluator.ready():
            self._conclude(on_step)
        every = self._config.every
        if not self._snapshot and model.num_timesteps // every > self.scored_at // every:
            self._begin(model)
            if not self._config.background:
                self._conclude(on_step)

    def finish(self, model: BaseAlgorithm, on_step: Callable[[], None]) -> None:
        if self._snapshot:
            self._conclude(on_step)
        if self._evaluator and self.scored_at != model.num_timesteps:
            self._begin(model)
            self._conclude(on_step)

    def _begin(self, model: BaseAlgorithm) -> None:
        assert self._evaluator is not None
        check_weights(model)
        self._snapshot = model.num_timesteps, policy_files(model)
        self._evaluator.begin(model, self._snapshot[1], self._video(model.num_timesteps))

    def _video(self, timesteps: int) -> Path | None:
        return self._folder.path / f"videos/{timesteps}.mp4" if self._config.video else None

    def _conclude(self, on_step: Callable[[], None]) -> None:
        assert self._evaluator is not None and self._snapshot is not None
        metrics = summarise(self._evaluator.result(on_step))
        (self.scored_at, files), self._snapshot = self._snapshot, None
        self._tracker.log({"timesteps": self.scored_at, **metrics})
        if video := self._video(self.scored_at):
            self._tracker.video(self.scored_at, video)
        score, record = metrics[EVAL_RETURN], self._folder.record
        best = record.best_return
        if best is None or score >= best:
            self._folder.write_files(files, "best")
            best = score
        reached = max(self.scored_at, record.timesteps)
        self._folder.update(timesteps=reached, eval_return=score, best_return=best)
