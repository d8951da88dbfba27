"""Evaluate during training, and keep the best policy."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from stable_baselines3.common.base_class import BaseAlgorithm

from ..algorithms.build import algorithm_class, use_device
from ..algorithms.saving import load_policy, policy_files
from ..config.schema import Config, EvalConfig
from ..devices.cuda import ProcessReport, observe
from ..devices.device_plan import ProcessPlan
from ..envs.pool import start_pool
from ..envs.protocols import Pool
from ..errors import BerthError, RequestError
from ..evaluation.episodes import Episode, EvaluationEnvs, summarise
from ..process.child import ChildError
from ..process.parent import Child, close_all
from ..runs.folder import RunFolder
from ..runs.metrics import EVAL_RETURN
from ..tracking.tracker import Tracker
from .health import check_weights


class Evaluator(Protocol):
    def begin(self, model: BaseAlgorithm, files: dict[str, bytes], video: Path | None) -> None:
        """`files` are the model's, as it is now."""

    def ready(self) -> bool: ...

    def result(self, on_step: Callable[[], None]) -> list[Episode]:
        """`on_step` is called often, and may raise to cut the evaluation short."""

    def observe(self) -> dict[str, ProcessReport]: ...


class PeriodicEvaluation:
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


class LocalEvaluator:
    def __init__(self, config: Config, pool: Pool) -> None:
        self._envs = EvaluationEnvs(config, pool)
        self.observe = pool.observe

    def begin(self, model: BaseAlgorithm, files: dict[str, bytes], video: Path | None) -> None:
        self._model, self._video = model, video

    def ready(self) -> bool:
        return True

    def result(self, on_step: Callable[[], None]) -> list[Episode]:
        normalizer = self._model.get_vec_normalize_env()
        return self._envs.play(self._model.policy, normalizer, on_step, self._video)


class RemoteEvaluator:
    def __init__(self, config: Config, process: ProcessPlan) -> None:
        self._child = Child(process.name, process.variables, _EvaluatorProcess, config, process)
        self._busy = False

    def wait_until_ready(self) -> None:
        self._result()

    def begin(self, model: BaseAlgorithm, files: dict[str, bytes], video: Path | None) -> None:
        self._child.request("play", files, video)
        self._busy = True

    def ready(self, seconds: float = 0) -> bool:
        return self._child.channel.ready(seconds) or self._child.wait(0) is not None

    def result(self, on_step: Callable[[], None]) -> list[Episode]:
        while not self.ready(0.1):
            on_step()
        self._busy = False
        episodes: list[Episode] = self._result()
        return episodes

    def observe(self) -> dict[str, ProcessReport]:
        if self._busy:
            return {}
        self._child.request("observe")
        return {self._child.name: self._result()}

    def close(self) -> None:
        close_all([self._child], 0 if self._busy else 5)

    def _result(self) -> Any:
        try:
            return self._child.result()
        except ChildError as failure:
            if isinstance(error := failure.original(), RequestError):
                raise error from None
            raise BerthError(f"The evaluator failed:{failure}") from None


class _EvaluatorProcess:
    """What the evaluator's process holds."""

    def __init__(self, config: Config, process: ProcessPlan) -> None:
        self._algorithm = algorithm_class(config)
        self._device = use_device(process)
        pool = start_pool(config, len(process.envs), training=False)
        self._envs = EvaluationEnvs(config, pool)
        self.observe, self.close = observe, pool.close

    def play(self, files: dict[str, bytes], video: Path | None) -> list[Episode]:
        return self._envs.play(*load_policy(self._algorithm, files, self._device), video=video)
