"""Evaluate the policy at intervals during training, and keep the best."""

import logging
import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from stable_baselines3.common.base_class import BaseAlgorithm

from ..config.schema import EvalConfig
from ..envs.interface import TrainingInterface
from ..errors import RequestError, suggest
from ..evaluation.episodes import summarise
from ..metric_names import EVAL_RETURN, SCORE
from ..sb3.algorithm import synchronise
from ..sb3.saving import policy_files
from ..stored.checkpoints import State
from ..stored.folder import RunFolder
from ..tracking.tracker import Row, Tracker
from .evaluators import Evaluator, ModelCopy
from .health import check_weights
from .logger import as_number
from .reached_envs import ReachedEnvs
from .stages import SCORES

log = logging.getLogger(__name__)

# Unless another interval is set, evaluation takes one part in this many of a simulator's steps.
# On a GPU a step of ten envs takes about as long as one of thousands.
_BUDGET = 20


class PeriodicEvaluation:
    """Evaluates every `eval.every` steps, logs the scores, and keeps the best policy in best/.

    One evaluation runs at a time. In the background the next waits its turn, and training does not.
    """

    def __init__(
        self,
        config: EvalConfig,
        folder: RunFolder,
        tracker: Tracker,
        evaluator: Evaluator | None,
        interface: TrainingInterface,
        budgeted_envs: int,
    ) -> None:
        """`budgeted_envs` are a simulator's, if its steps are to limit how often it evaluates."""
        self._budgeted_envs = 0 if config.background else budgeted_envs
        self._longest = 0  # the steps of the last evaluation's longest episode
        self._config, self._folder, self._tracker = config, folder, tracker
        self._evaluator, self._evaluated_at = evaluator, 0
        self._interface = interface
        self._copy: ModelCopy | None = None  # what is being evaluated
        self._gives_success = False
        self._logged: dict[str, float] = {}  # the latest value of each of training's metrics
        self._logged_score: float | None = None  # that of `eval.metric`, as the copy was taken
        self._has_warned = False
        self.envs = ReachedEnvs(evaluator.reach if evaluator else None, self._wait)

    def note(self, row: Row) -> None:
        """Note a row that training has logged, since it may have `eval.metric`."""
        self._logged.update(row)

    def evaluate_if_due(self, model: BaseAlgorithm, on_step: Callable[[], None]) -> None:
        """Evaluate if it is time. `on_step` may raise, which leaves the evaluation to a resume."""
        if self._evaluator is None:
            return
        if self._copy and self._evaluator.ready():
            self._conclude(on_step)
        every, since = self._config.every, model.num_timesteps - self._evaluated_at
        cost = self._longest * self._budgeted_envs
        if since < _BUDGET * cost:
            return
        if not self._copy and model.num_timesteps // every > self._evaluated_at // every:
            self._begin(model)
            if not self._config.background:
                self._conclude(on_step)

    def finish(self, model: BaseAlgorithm, on_step: Callable[[], None]) -> None:
        """Wait for any evaluation that is under way, and evaluate the final policy."""
        if self._copy:
            self._conclude(on_step)
        if self._evaluator and self._evaluated_at != model.num_timesteps:
            self._begin(model)
            self._conclude(on_step)

    def check_scored(self) -> None:
        """Raise if no evaluation of the run has had `eval.metric`."""
        if self._evaluator and self._folder.record.best_score is None:
            raise RequestError(
                f"eval.metric={self._config.metric} was never logged, so there is no best/. The "
                "last model is saved. Choose a key of metrics.jsonl."
            )

    def state_dict(self) -> State:
        record = self._folder.record
        scores = {name: getattr(record, name) for name in SCORES}
        own = {"evaluated_at": self._evaluated_at, "gives_success": self._gives_success}
        return own | scores | {"logged_score": self._logged.get(self._config.metric)}

    def load_state_dict(self, state: State) -> None:
        self._evaluated_at = state["evaluated_at"]
        self._gives_success = state.get("gives_success", False)
        if state.get("logged_score") is not None:
            self._logged[self._config.metric] = state["logged_score"]
        # What was stored before there was an `eval.metric` has only returns.
        saved = {"eval_score": state["eval_return"], "best_score": state["best_return"]} | state
        record = self._folder.record
        if record.best_score is None and record.metric == EVAL_RETURN:
            record = replace(record, best_score=record.best_return)
        # best/ may be newer than the checkpoint, and must not give way to a worse policy.
        if saved["best_score"] is not None and self._beats(saved["best_score"], record.best_score):
            record = replace(
                record, best_score=saved["best_score"], best_return=saved["best_return"]
            )
        last = {name: saved[name] for name in ("eval_return", "eval_score")}
        self._folder.record = replace(record, **last)

    def _beats(self, score: float, best: float | None) -> bool:
        """The later of two equal scores wins."""
        sign = self._config.sign
        return best is None or math.isnan(best) or sign * score >= sign * best

    def _wait(self) -> None:
        if self._copy:
            self._conclude(lambda: None)

    def _begin(self, model: BaseAlgorithm) -> None:
        assert self._evaluator is not None
        synchronise(model)
        check_weights(model)
        if self._config.background:
            self.envs.state_dict()  # a checkpoint cannot ask them while they play
        interface = self._interface.now()
        self._copy = ModelCopy(model.num_timesteps, interface, policy_files(model, interface))
        self._gives_success |= bool(model.ep_success_buffer) and self._config.env is None
        pending = as_number(model.logger.name_to_value.get(self._config.metric))
        self._logged_score = self._logged.get(self._config.metric) if pending is None else pending
        self._evaluator.begin(model, self._copy, self._video(model.num_timesteps))

    def _video(self, timesteps: int) -> Path | None:
        return self._folder.path / f"videos/{timesteps}.mp4" if self._config.video else None

    def _conclude(self, on_step: Callable[[], None]) -> None:
        assert self._evaluator is not None and self._copy is not None
        episodes = self._evaluator.result(on_step)
        self._longest = max(episode.length for episode in episodes)
        metrics = summarise(episodes, self._gives_success)
        self._gives_success = "eval/success_rate" in metrics
        self._evaluated_at, files = self._copy.timesteps, self._copy.files
        self._copy = None
        score = self._score(metrics)
        if self._config.metric != EVAL_RETURN:
            metrics[SCORE] = math.nan if score is None else score
        self._tracker.log({"timesteps": self._evaluated_at, **metrics})
        if video := self._video(self._evaluated_at):
            self._tracker.video(self._evaluated_at, video)
        record = self._folder.record
        scores = {"eval_return": metrics[EVAL_RETURN], "eval_score": score}
        if score is not None and self._beats(score, record.best_score):
            self._folder.write_files(files, "best")
            scores |= {"best_return": metrics[EVAL_RETURN], "best_score": score}
        self._folder.update(timesteps=max(self._evaluated_at, record.timesteps), **scores)

    def _score(self, metrics: Row) -> float | None:
        name = self._config.metric
        score = metrics.get(name, self._logged_score)
        if score is None and not self._has_warned:
            self._has_warned = True
            hint = suggest(name, [*metrics, *self._logged])
            log.warning(
                "eval.metric=%s has no value yet, so there is no best/ so far.%s", name, hint
            )
        return score
