"""What Berth's algorithms add to SB3's: the fast engine, a checked device, and the audit.

The application and users' own scripts use the same classes. The mixins here add as few names to a
model as they can, since a user's subclass shares its namespace.
"""

import functools
import io
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, SupportsIndex, TypeVar

import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import ReplayBuffer, RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.type_aliases import (
    GymEnv,
    MaybeCallback,
    ReplayBufferSamples,
    RolloutBufferSamples,
    RolloutReturn,
    TrainFreq,
)
from stable_baselines3.common.vec_env import VecEnv
from torch import Tensor, nn

from ..jit.program import Backend
from . import extra_modules as modules
from . import transitions
from .audit import audit, enforce
from .backends import why_not_on_tape
from .collectors import RolloutCollector
from .device_path import leave_device_if_needed
from .engine import Engine
from .lazy import Fetched, fetch_for
from .overrides import adds_nothing, is_overridden
from .replay_collector import ReplayCollector
from .startup_check import fall_back_until_right
from .torch_compiler import compiler_left_unloaded
from .torch_device import checked_device
from .transitions import TransitionBatch

Model = TypeVar("Model", bound="FastAlgorithm")


class FastAlgorithm(BaseAlgorithm):
    """A mixin that gives an SB3 algorithm a fast engine. It comes before SB3's class."""

    fast_engine_class: ClassVar[type[Engine]]
    fast_engine: Any = None
    needs_next_observations = False  # whether the batches of an on-policy `extra_loss` have them
    if not TYPE_CHECKING:  # while the envs are on a device, their latest values may be there
        _last_obs = Fetched()
        _last_original_obs = Fetched()
        _last_episode_starts = Fetched()
        _episode_num = Fetched()
        ep_info_buffer = Fetched()
        ep_success_buffer = Fetched()

        @functools.wraps(BaseAlgorithm.save)
        def save(self, path: Any, *rest: Any, **named: Any) -> None:
            fetch_for(self)
            modules.attach(self)
            save = super().save
            if modules.modules_of(self):
                modules.save_with_modules(self, path, lambda to: save(to, *rest, **named))
            else:
                save(path, *rest, **named)

    def __init_subclass__(cls, **named: Any) -> None:
        super().__init_subclass__(**named)
        if is_overridden(cls, "extra_modules"):
            modules.attach_when_made(cls)

    @adds_nothing
    def extra_modules(self) -> dict[str, nn.Module]:
        """Override this to return modules that Berth places, trains on the extra losses and saves.

        It is called once, as the model is made. Each module becomes the attribute of its name.
        """
        return {}

    @adds_nothing
    def extra_reward(self, batch: TransitionBatch) -> Tensor:
        """Override this to return a bonus for each transition. Logged returns stay the env's."""
        return torch.zeros(len(batch.actions), device=self.device)

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        fetch_for(self)
        return super().__reduce_ex__(protocol)

    def _setup_model(self) -> None:
        with compiler_left_unloaded():
            super()._setup_model()  # type: ignore[safe-super]
        enforce(audit(self))
        engine_for(self).pack()

    def _init_callback(self, callback: MaybeCallback, progress_bar: bool = False) -> BaseCallback:
        callback = transitions.around(self, super()._init_callback(callback, progress_bar))
        modules.attach(self)
        if not (engine := engine_for(self)).started:
            engine.start(Backend("eager" if why_not_on_tape(engine) else "native"))
            fall_back_until_right(engine)
        engine.expect(callback)
        return callback

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "fast_engine", *modules.unsaved_names(self)]

    @classmethod
    def load(
        cls: type[Model],
        path: str | Path | io.BufferedIOBase,
        env: GymEnv | None = None,
        device: torch.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        **kwargs: Any,
    ) -> Model:
        """Load any SB3 file, as SB3's `load` does. A device that cannot be had raises."""
        rest = custom_objects, print_system_info, force_reset
        model = super().load(path, env, checked_device(device), *rest, **kwargs)
        engine_for(model).pack()  # with the optimisers' state this time
        modules.load_modules(model, path)
        return model

    def set_parameters(
        self,
        load_path_or_dict: str | dict[str, Tensor],
        exact_match: bool = True,
        device: torch.device | str = "auto",
    ) -> None:
        """Load parameters as SB3 does. `device` is read as the constructor's is."""
        if isinstance(load_path_or_dict, dict):
            sb3s = modules.without_modules(load_path_or_dict)
            with compiler_left_unloaded():
                super().set_parameters(sb3s, exact_match, checked_device(device))
            if exact_match or len(sb3s) < len(load_path_or_dict):
                modules.restore(self, load_path_or_dict)
        else:
            super().set_parameters(load_path_or_dict, exact_match, checked_device(device))
            modules.load_modules(self, load_path_or_dict)

    def get_parameters(self) -> dict[str, dict[str, Any]]:
        """Return what SB3 does, and the state of any extra modules."""
        with compiler_left_unloaded():
            return super().get_parameters() | modules.parameters_by_name(self)


class DeviceChecked(BaseAlgorithm):
    """A mixin that checks the device, and tells the engine when `learn` has the model.

    It comes after SB3's class, so that the constructor and `learn` keep SB3's own signatures.
    """

    if not TYPE_CHECKING:

        def __init__(self, *arguments: Any, device: Any = "auto", **named: Any) -> None:
            super().__init__(*arguments, device=checked_device(device), **named)

        def learn(self, *arguments: Any, **named: Any) -> Any:
            """Learn as SB3 does."""
            with engine_for(self).learning():
                return super().learn(*arguments, **named)


class FastOnPolicy(FastAlgorithm):
    """What PPO and A2C share."""

    def collect_rollouts(
        self,
        env: VecEnv,
        callback: BaseCallback,
        rollout_buffer: RolloutBuffer,
        n_rollout_steps: int,
    ) -> bool:
        """Fill the rollout buffer. Returns False if a callback has stopped training."""
        engine = engine_for(self)
        leave_device_if_needed(engine)
        if engine.backend:
            return RolloutCollector(engine, env, callback, rollout_buffer).run(n_rollout_steps)
        stock: Any = super()
        return bool(stock.collect_rollouts(env, callback, rollout_buffer, n_rollout_steps))

    def train(self) -> None:
        """Update the policy from the rollout buffer."""
        engine_for(self).update(super().train)  # type: ignore[misc]

    @adds_nothing
    def extra_loss(self, batch: RolloutBufferSamples) -> Tensor | float:
        """Override this to add a scalar to the loss of each minibatch."""
        return 0.0


class FastOffPolicy(FastAlgorithm):
    """What DQN, SAC, TD3 and DDPG share."""

    def collect_rollouts(
        self,
        env: VecEnv,
        callback: BaseCallback,
        train_freq: TrainFreq,
        replay_buffer: ReplayBuffer,
        action_noise: ActionNoise | None = None,
        learning_starts: int = 0,
        log_interval: int | None = None,
    ) -> RolloutReturn:
        """Collect for `train_freq` into the replay buffer."""
        engine = engine_for(self)
        names = {
            "train_freq": train_freq,
            "replay_buffer": replay_buffer,
            "action_noise": action_noise,
            "learning_starts": learning_starts,
            "log_interval": log_interval,
        }
        if engine.device_envs:
            engine.synchronise_if_due()
            leave_device_if_needed(engine)
        if engine.backend and isinstance(env, VecEnv):
            return ReplayCollector(engine, env, callback, names).run()
        rollout: RolloutReturn = super().collect_rollouts(env, callback, **names)  # type: ignore[misc]
        return rollout

    def predict(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """Return the policy's actions. When SB3 calls this to collect, the engine answers."""
        collecting = observation is self._last_obs and not deterministic and state is None
        if collecting and (actions := engine_for(self).act_to_collect()) is not None:
            return actions, None
        return super().predict(observation, state, episode_start, deterministic)

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        """Take `gradient_steps` steps, each on a batch from the replay buffer."""
        engine_for(self).update(super().train, gradient_steps, batch_size)  # type: ignore[misc]


class FastActorCritics(FastOffPolicy):
    """What SAC, TD3 and DDPG share."""

    @adds_nothing
    def extra_actor_loss(self, batch: ReplayBufferSamples) -> Tensor | float:
        """Override this to add a scalar to the actor's loss."""
        return 0.0

    @adds_nothing
    def extra_critic_loss(self, batch: ReplayBufferSamples) -> Tensor | float:
        """Override this to add a scalar to the critics' loss."""
        return 0.0


def engine_for(model: Any) -> Any:
    """Return the engine of one of Berth's models. A copy of a model gets one of its own."""
    if (engine := model.fast_engine) is None or engine.model is not model:
        engine = model.fast_engine = model.fast_engine_class(model)
    return engine


def engine_of(model: BaseAlgorithm) -> Engine | None:
    """Return the engine of any model, or None if its class is not built on one of Berth's."""
    return engine_for(model) if isinstance(model, FastAlgorithm) else None


def synchronise(model: BaseAlgorithm) -> None:
    """Bring the host's side of a model up to date, if it collects on a device."""
    if isinstance(model, FastAlgorithm):
        engine_for(model).synchronise()
