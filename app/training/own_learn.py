"""What the trainer needs to know of a `learn` that the user has written."""

import contextlib
import dis
import hashlib
import inspect
from collections.abc import Iterator, Sequence
from pathlib import PurePath
from types import FrameType
from typing import Any

from gymnasium import Space
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import VecEnv
from torch import nn
from torch.optim import Optimizer

from ..envs.protocols import Pool
from ..errors import RequestError
from ..state.graph import Graph, View
from ..state.users_code import Ownership, home_of_globals, is_known
from ..stored.checkpoints import State

_SAVED_WITH_MODEL = (nn.Module, Optimizer, VecEnv, Logger, Space)


class LearnLocals:
    """The local variables of the user's functions that are running as a rollout starts.

    A resume calls `learn` afresh, so it is exact only if those then have the values that they had.
    One that the first rollout's start does not have yet is made anew in each iteration.
    """

    def __init__(self, model: BaseAlgorithm, total: int) -> None:
        self._model = model
        self._total = total
        self._callbacks: Sequence[BaseCallback] = ()
        self._caller: FrameType | None = None
        self._frames: list[tuple[FrameType, int]] = []  # each with the instruction that it was at
        self._names: set[str] | None = None

    def follow(self, caller: FrameType | None, callbacks: Sequence[BaseCallback]) -> None:
        """Note the frame that is about to call `learn`, and the callbacks that it will pass."""
        self._caller = caller
        self._callbacks = callbacks

    def on_rollout_start(self) -> None:
        """Find the user's functions between that caller and here."""
        self._frames = []
        frame = inspect.currentframe()
        while frame and frame is not self._caller:
            if not is_known(home_of_globals(frame.f_globals)):
                self._frames.append((frame, frame.f_lasti))
            frame = frame.f_back
        if self._names is None:
            self._names = set(self._locals())

    def state_dict(self) -> State:
        """Return a fingerprint of each thing that the frames hold, or None if it shows none."""
        if not self._frames:
            return {"learn": {}}
        anchors = self._anchors()
        values = {k: v for k, v in self._locals().items() if k in (self._names or ())}
        values["the total that `learn` trains to"] = self._model._total_timesteps
        prints = {label: self._fingerprint(value, anchors) for label, value in values.items()}
        place = [f"{frame.f_code.co_name} {at}" for frame, at in self._frames]
        prints["the place that `learn` has reached"] = ", ".join(place)
        for frame, at in self._frames:
            if _is_in_for_loop(frame, at):
                file = PurePath(frame.f_code.co_filename).name
                prints[f"the `for` loop of {frame.f_code.co_name} in {file}"] = None
        return {"learn": prints}

    def _locals(self) -> dict[str, object]:
        return {
            f"the local `{name}` of {frame.f_code.co_name}": value
            for frame, _ in self._frames
            for name, value in frame.f_locals.items()
            if not isinstance(value, BaseCallback | type)
        }

    def _anchors(self) -> dict[str, object]:
        """Name the objects that a checkpoint holds in any case."""
        model = self._model
        parts = {**vars(model), **dict(model.policy.named_modules(prefix="policy"))}
        parts["policy.optimizer"] = getattr(model.policy, "optimizer", None)
        anchors: dict[str, object] = {"the model": model}
        anchors |= {k: v for k, v in parts.items() if isinstance(v, _SAVED_WITH_MODEL)}
        anchors |= dict(model.policy.named_parameters(prefix="policy"))
        anchors |= {f"callback {number}": each for number, each in enumerate(self._callbacks)}
        return anchors

    def _fingerprint(self, value: object, anchors: dict[str, object]) -> str | None:
        if type(value) is int and value == self._total:
            return "the total"  # which a resume may raise
        for name, anchor in anchors.items():
            if value is anchor:
                return name
        try:
            graph = Graph(View({"": [value]}, anchors), Ownership(), follows_code=False)
        except Exception:  # it is the user's object, and may raise anything
            return None
        if any(node.checksum is None for node in graph.nodes.values()):
            return None
        contents = [(n.attributes, n.items, n.form, n.checksum) for n in graph.nodes.values()]
        return hashlib.sha256(repr(contents).encode()).hexdigest()


def _is_in_for_loop(frame: FrameType, at: int) -> bool:
    """Such a loop's iterator is in no variable, and a resume starts it again."""
    instructions = dis.get_instructions(frame.f_code)
    return any(i.opname == "FOR_ITER" and i.offset < at < i.argval for i in instructions)


class CallbackCheck(BaseCallback):
    """Refuses, in the first rollouts, a `learn` that does not call its callback as SB3's do."""

    reads_locals = False

    def __init__(self, name: str) -> None:
        super().__init__()
        self._name = name
        self._called: set[str] = set()
        self._steps_before = 0

    @contextlib.contextmanager
    def watching(self, pool: Pool) -> Iterator[None]:
        """Within the block, refuse a first step of the envs that is in no rollout."""
        patched: Any = pool

        def begin_step(actions: Any) -> None:
            del patched.begin_step
            self._require("on_training_start", "on_rollout_start")
            pool.begin_step(actions)

        patched.begin_step = begin_step
        try:
            yield
        finally:
            vars(pool).pop("begin_step", None)
        self._require("on_training_start")

    def _on_training_start(self) -> None:
        self._called.add("on_training_start")

    def _on_rollout_start(self) -> None:
        self._require("on_training_start")
        if "on_rollout_start" in self._called:
            self._require("on_rollout_end")
        self._called.add("on_rollout_start")
        self._steps_before = self.model.num_timesteps

    def _on_step(self) -> bool:
        self._called.add("on_step")
        return True

    def _on_rollout_end(self) -> None:
        if "on_rollout_end" in self._called:
            return
        self._require("on_rollout_start", "on_step")
        self._called.add("on_rollout_end")
        if self.model.num_timesteps == self._steps_before == 0:
            raise RequestError(
                f"{self._name}.learn does not count its steps. Add self.n_envs to "
                "self.num_timesteps after each."
            )

    def _require(self, *events: str) -> None:
        for event in events:
            if event not in self._called:
                raise RequestError(
                    f"{self._name}.learn has not called callback.{event}(), without which Berth "
                    "cannot evaluate, save or stop it. Take the callback from _setup_learn, and "
                    "call its on_training_start. Then call on_rollout_start before each rollout, "
                    "on_step after each step, and on_rollout_end before the update."
                )
