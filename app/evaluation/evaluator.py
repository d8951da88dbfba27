"""Evaluation during training: in the learner's process, or in one on another device."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from stable_baselines3.common.base_class import BaseAlgorithm

from app.algorithms.build import algorithm_class
from app.algorithms.device import use_device
from app.algorithms.saving import load_policy
from app.config.schema import Config
from app.devices.child import Failure
from app.devices.observe import Sighting, observe
from app.devices.plan import ProcessPlan
from app.devices.process import Child, close_all
from app.envs.pool import Pool
from app.envs.start import start_pool
from app.errors import BerthError, RequestError
from app.evaluation.episodes import Arena, Episode


class Evaluator(Protocol):
    def begin(self, model: BaseAlgorithm, files: dict[str, bytes], video: Path | None) -> None:
        """`files` are the model's, as it is now."""

    def ready(self) -> bool: ...

    def result(self, on_step: Callable[[], None]) -> list[Episode]:
        """`on_step` is called often, and may raise to cut the evaluation short."""

    def observe(self) -> dict[str, Sighting]: ...


class LocalEvaluator:
    def __init__(self, config: Config, pool: Pool) -> None:
        self._arena = Arena(config, pool)
        self.observe = pool.observe

    def begin(self, model: BaseAlgorithm, files: dict[str, bytes], video: Path | None) -> None:
        self._model, self._video = model, video

    def ready(self) -> bool:
        return True

    def result(self, on_step: Callable[[], None]) -> list[Episode]:
        normalizer = self._model.get_vec_normalize_env()
        return self._arena.play(self._model.policy, normalizer, on_step, self._video)


class RemoteEvaluator:
    def __init__(self, config: Config, process: ProcessPlan) -> None:
        self._child = Child(process.name, process.variables, _Judge, config, process)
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

    def observe(self) -> dict[str, Sighting]:
        if self._busy:
            return {}
        self._child.request("observe")
        return {self._child.name: self._result()}

    def close(self) -> None:
        close_all([self._child], 0 if self._busy else 5)

    def _result(self) -> Any:
        try:
            return self._child.result()
        except Failure as failure:
            if isinstance(error := failure.original(), RequestError):
                raise error from None
            raise BerthError(f"The evaluator failed:{failure}") from None


class _Judge:
    """What the evaluator's process holds."""

    def __init__(self, config: Config, process: ProcessPlan) -> None:
        self._algorithm = algorithm_class(config)
        self._device = use_device(process)
        pool = start_pool(config, len(process.envs), training=False)
        self._arena = Arena(config, pool)
        self.observe, self.close = observe, pool.close

    def play(self, files: dict[str, bytes], video: Path | None) -> list[Episode]:
        return self._arena.play(*load_policy(self._algorithm, files, self._device), video=video)
