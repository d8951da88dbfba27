"""Play evaluation's episodes during training, in the learner's process or in another."""

import pickle
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from ..config.schema import Config
from ..devices.cuda import ProcessReport, observe
from ..devices.device_plan import Plan
from ..devices.learner_setup import LearnerSetup
from ..envs.interface import Interface
from ..envs.pool import start_pool
from ..envs.protocols import Pool
from ..errors import BerthError, RequestError
from ..evaluation.episodes import Episode, EvaluationEnvs
from ..process.child import ChildError
from ..process.parent import CLOSE_SECONDS, Child, close_all
from ..process.pickling import dumps
from ..sb3.build import algorithm_class, set_up_torch
from ..sb3.loading import load_model
from ..stored.sb3_file import MODEL


@dataclass(frozen=True)
class ModelCopy:
    """A model at one moment of training."""

    timesteps: int
    interface: Interface
    files: dict[str, bytes]


class Evaluator(Protocol):
    """Plays evaluation episodes with the policy as it is at some moment of training."""

    def begin(self, model: BaseAlgorithm, copy: ModelCopy, video: Path | None) -> None:
        """Start an evaluation of the model, of which `copy` has just been taken."""

    def check(self, interface: Interface) -> None:
        """Raise if its envs cannot show a model what that is trained on."""

    def ready(self) -> bool:
        """Say whether the result can be had without waiting."""

    def result(self, on_step: Callable[[], None]) -> list[Episode]:
        """Wait for the episodes. `on_step` is called often, and may raise to cut them short."""

    def observe(self) -> dict[str, ProcessReport]:
        """Ask its processes what they see, for the placement monitor."""

    def reach(self, method: str, *arguments: Any, **named: Any) -> Any:
        """Do as `EvaluationEnvs.reach` does. No evaluation may be under way."""


class LocalEvaluator:
    """Evaluates in the learner's process, with the model's own policy."""

    def __init__(self, config: Config, pool: Pool) -> None:
        self._envs = EvaluationEnvs(config, pool)
        self.observe = pool.observe

    def reach(self, method: str, *arguments: Any, **named: Any) -> Any:
        if method != "restore":  # the envs get copies, as they would in a worker
            arguments, named = pickle.loads(dumps((arguments, named)))
        return self._envs.reach(method, *arguments, **named)

    def begin(self, model: BaseAlgorithm, copy: ModelCopy, video: Path | None) -> None:
        self._model, self._interface, self._video = model, copy.interface, video

    def check(self, interface: Interface) -> None:
        self._envs.prepare(interface)

    def ready(self) -> bool:
        return True

    def result(self, on_step: Callable[[], None]) -> list[Episode]:
        policy = self._model.policy
        # `predict` changes them, and an algorithm with a loop of its own may never set them again.
        modes = {module: module.training for module in policy.modules()}
        try:
            return self._envs.play(policy, self._interface, on_step, self._video)
        finally:
            if not isinstance(self._model, OnPolicyAlgorithm | OffPolicyAlgorithm):
                for module, training in modes.items():
                    module.training = training


class RemoteEvaluator:
    """Evaluates a copy of the policy in a process of its own, which may have another device."""

    def __init__(self, config: Config, plan: Plan, setup: LearnerSetup) -> None:
        assert plan.evaluator is not None
        held = _EvaluatorProcess, config, plan, setup
        self._child = Child(plan.evaluator.name, plan.evaluator.variables, *held)
        self._n_envs = plan.eval_envs
        self._busy = False

    def wait_until_ready(self) -> None:
        """Wait until the process has made its envs, so that its faults show before training."""
        self._result()

    def begin(self, model: BaseAlgorithm, copy: ModelCopy, video: Path | None) -> None:
        self._child.request("play", copy.files[MODEL], video)
        self._busy = True

    def check(self, interface: Interface) -> None:
        self._child.request("check", interface)
        self._result()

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
        return dict(self._result())

    def reach(self, method: str, *arguments: Any, **named: Any) -> Any:
        self._child.request("reach", method, arguments, named)
        return self._result()

    def close(self) -> None:
        """End the process, at once if it is in the middle of an evaluation."""
        close_all([self._child], 0 if self._busy else CLOSE_SECONDS * self._n_envs)

    def _result(self) -> Any:
        try:
            return self._child.result()
        except ChildError as failure:
            if isinstance(error := failure.original(), RequestError):
                raise error from None
            raise BerthError(f"The evaluator failed:{failure}") from None


class _EvaluatorProcess:
    """What the evaluator's process holds."""

    def __init__(self, config: Config, plan: Plan, setup: LearnerSetup) -> None:
        assert plan.evaluator is not None
        self._name = plan.evaluator.name
        self._algorithm = algorithm_class(config)
        self._device = set_up_torch(plan.evaluator, setup)
        self._pool = start_pool(config, plan.eval_envs, plan.eval_workers, training=False)
        self._envs = EvaluationEnvs(config, self._pool)
        self.close = self._pool.close
        self.check = self._envs.prepare

    def observe(self) -> dict[str, ProcessReport]:
        return {self._name: observe(), **self._pool.observe()}

    def reach(self, method: str, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
        return self._envs.reach(method, *arguments, **named)

    def play(self, model: bytes, video: Path | None) -> list[Episode]:
        saved = load_model(self._algorithm, model, self._device)
        return self._envs.play(saved.policy, saved.interface, video=video)
