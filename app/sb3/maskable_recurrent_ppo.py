"""PPO with action masks and an LSTM, which sb3-contrib has only apart."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces
from sb3_contrib.common.maskable.utils import is_masking_supported
from sb3_contrib.common.recurrent import buffers as contrib
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv
from torch import Tensor

from ..envs.wrappers import MASKS, mask_size
from ..errors import RequestError
from ..jit.program import Backend
from ..trees import Array, Tree
from .algorithm import engine_for
from .device_path import leave_device_if_needed
from .maskable_ppo import mask_reader
from .masked_policy import with_masks
from .recurrent_buffers import MaskableRecurrentSamples, MovableSequences
from .recurrent_collector import RecurrentCollector
from .recurrent_ppo import RecurrentPPO, RecurrentPPOEngine


class _KeepsMasks(RolloutBuffer):
    """A mixin that gives a recurrent buffer the masks as one more column."""

    pad: Callable[[Array], Tensor]  # as the latest minibatch is padded

    def reset(self) -> None:
        super().reset()
        self.mask_dims = mask_size(self.action_space) or 0
        self.action_masks = np.ones((self.buffer_size, self.n_envs, self.mask_dims), np.float32)

    def add(self, *arguments: Any, action_masks: Array, **named: Any) -> None:  # type: ignore[override]
        self.action_masks[self.pos] = action_masks.reshape(self.n_envs, self.mask_dims)
        super().add(*arguments, **named)

    def get(self, batch_size: int | None = None) -> Any:
        if self.full and not self.generator_ready:
            self.action_masks = self.swap_and_flatten(self.action_masks)
        yield from super().get(batch_size)

    def _get_samples(self, batch_inds: Array, *arguments: Any, **named: Any) -> Any:
        samples: Any = super()._get_samples(batch_inds, *arguments, **named)
        masks = self.pad(self.action_masks[batch_inds]).flatten(0, 1)
        return MaskableRecurrentSamples._make([*samples, masks])


class MaskableRecurrentRolloutBuffer(_KeepsMasks, contrib.RecurrentRolloutBuffer):  # type: ignore[misc]
    """sb3-contrib's recurrent buffer, with masks."""


class MaskableRecurrentDictRolloutBuffer(_KeepsMasks, contrib.RecurrentDictRolloutBuffer):  # type: ignore[misc]
    """The same, for dict observations."""


class _Movable(MovableSequences, MaskableRecurrentRolloutBuffer):  # type: ignore[misc]
    stock_class = MaskableRecurrentRolloutBuffer


class _MovableDict(MovableSequences, MaskableRecurrentDictRolloutBuffer):  # type: ignore[misc]
    stock_class = MaskableRecurrentDictRolloutBuffer


class MaskableRecurrentPPOEngine(RecurrentPPOEngine):
    """With no back end it still runs, but on sb3-contrib's own sampling and torch's optimiser."""

    buffer_classes = (MaskableRecurrentRolloutBuffer, MaskableRecurrentDictRolloutBuffer)
    movable_buffers = (_Movable, _MovableDict)
    policy_inputs = (MASKS,)
    has_stock_twin = False

    def start(self, backend: Backend | None) -> None:
        self.support = self.inspect()  # which collecting reads
        super().start(backend)

    def _can_train(self) -> bool:
        return True

    def _train_on_sb3(self, sb3s_train: Callable[..., None], *arguments: int) -> None:
        self._train_without_backend()


class MaskableRecurrentPPO(RecurrentPPO):
    """RecurrentPPO, with its arguments and policies, which never takes an action that is masked.

    The env gives the masks as for MaskablePPO, by a method `action_masks`.
    """

    fast_engine_class = MaskableRecurrentPPOEngine

    def _setup_model(self) -> None:
        if not mask_size(self.action_space):
            raise RequestError(
                f"Actions in {self.action_space} cannot be masked. Use RecurrentPPO, or give the "
                "env a Discrete, a MultiDiscrete or a flat MultiBinary."
            )
        given = self.policy_class
        self.policy_class = with_masks(given)
        try:
            super()._setup_model()
        finally:
            self.policy_class = given  # so that the saved file names nothing of Berth's
        self.uses_action_masks = True  # by which that file is told from RecurrentPPO's
        self._predicted_states: tuple[Array, ...] | None = None
        kind: Any = MaskableRecurrentRolloutBuffer
        if isinstance(self.observation_space, spaces.Dict):
            kind = MaskableRecurrentDictRolloutBuffer
        plain: Any = self.rollout_buffer
        shapes = self.observation_space, self.action_space, plain.hidden_state_shape
        rest = self.device, self.gae_lambda, self.gamma, self.n_envs
        self.rollout_buffer = kind(self.n_steps, *shapes, *rest)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_predicted_states"]

    def collect_rollouts(
        self, env: VecEnv, callback: BaseCallback, rollout_buffer: Any, n_rollout_steps: int
    ) -> bool:
        """Fill the rollout buffer. Returns False if a callback has stopped training."""
        engine = engine_for(self)
        leave_device_if_needed(engine)
        if not (engine.device_envs or is_masking_supported(env)):
            raise RequestError(
                f"MaskableRecurrentPPO needs an env with an {MASKS}() method. Add one, or wrap the "
                "env in sb3-contrib's ActionMasker."
            )
        reader = mask_reader(engine, env)
        collector = RecurrentCollector(engine, env, callback, rollout_buffer, reader)
        return collector.run(n_rollout_steps)

    def predict(
        self,
        observation: Tree,
        state: tuple[Array, ...] | None = None,
        episode_start: Array | None = None,
        deterministic: bool = False,
        action_masks: Array | None = None,
    ) -> tuple[Array, tuple[Array, ...] | None]:
        """Return the actions, of those that `action_masks` allow, and the next state.

        Given an `episode_start` but no `state`, it goes on from the last such call's. That is how
        sb3-contrib's `evaluate_policy` for masks calls it, which never passes a state back.
        """
        remembers = state is None and episode_start is not None
        earlier = self._predicted_states
        if remembers and earlier and earlier[0].shape[1] == np.size(episode_start):  # type: ignore[arg-type]
            state = earlier
        policy: Any = self.policy
        given = observation, state, episode_start, deterministic
        actions, state = policy.predict(*given, action_masks=action_masks)
        if remembers:
            self._predicted_states = state
        return actions, state
