"""Evaluation during training: in the learner's process, or in one on another device."""

import io
import pickle
from collections.abc import Callable
from typing import Any, Protocol

from stable_baselines3.common.base_class import BaseAlgorithm

from app.algorithms.build import algorithm_class
from app.algorithms.device import use_device
from app.algorithms.saving import MODEL, NORMALIZER, policy_files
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
    def evaluate(self, model: BaseAlgorithm, on_step: Callable[[], None]) -> list[Episode]:
        """`on_step` is called often, and may raise to cut the evaluation short."""

    def observe(self) -> dict[str, Sighting]: ...


class LocalEvaluator:
    def __init__(self, config: Config, pool: Pool) -> None:
        self._arena = Arena(config, pool)
        self.observe = pool.observe

    def evaluate(self, model: BaseAlgorithm, on_step: Callable[[], None]) -> list[Episode]:
        return self._arena.play(model.policy, model.get_vec_normalize_env(), on_step)


class RemoteEvaluator:
    def __init__(self, config: Config, process: ProcessPlan) -> None:
        self._child = Child(process.name, process.variables, _Judge, config, process)
        self._busy = False

    def wait_until_ready(self) -> None:
        self._result()

    def evaluate(self, model: BaseAlgorithm, on_step: Callable[[], None]) -> list[Episode]:
        self._child.request("play", policy_files(model))
        self._busy = True
        while not self._child.channel.ready(0.1) and self._child.wait(0) is None:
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

    def play(self, files: dict[str, bytes]) -> list[Episode]:
        # Only the policy is used, so the replay buffer that loading makes can be tiny.
        model = self._algorithm.load(io.BytesIO(files[MODEL]), device=self._device, buffer_size=1)
        normalizer = pickle.loads(files[NORMALIZER]) if NORMALIZER in files else None
        return self._arena.play(model.policy, normalizer)
