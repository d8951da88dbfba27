"""Step one vector env that holds a whole batch of envs: `vecenv=native` and `vecenv=envpool`."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, TypeVar

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from ..errors import RequestError
from ..state.wrappers import layers_of
from ..stored.checkpoints import State
from ..trees import Tree, tree_leaves
from .adapt import AdaptBatch
from .api import ResetArguments, Vector
from .arrays import check_choices, copy_of, write_all
from .batch_group import ALL_MASKS, SIMULATES, SPENDS_RESET_STEPS, BatchGroup
from .failures import Phase
from .infos import (
    Info,
    StepInfos,
    clean_episode_key,
    clean_last_info,
    episode_metrics,
    split_by_env,
)
from .layers import UPDATES, check_reachable
from .make import GroupSpec, Purpose, apply_wrappers
from .moments import moments_by_name
from .seeds import seed_globals
from .spaces import Space, parts
from .state import wrappers_of_member
from .vector import NumpyVector, on_host
from .wrappers import MASKS, OwnRewards, first_allowed, mask_size

if TYPE_CHECKING:
    import torch

    from ..simulators.base import Simulator

T = TypeVar("T")


# The info key of a step in which an env only reset itself. The learner replaces that transition.
RESET_STEP = "berth.filler"
NO_LAST_OBSERVATION = (
    "The env gave no info['final_obs'], which its autoreset_mode of SAME_STEP promises. Put there "
    "the observations on which its episodes end."
)


class BatchedEnvs(BatchGroup):
    """An `EnvGroup` over one vector env. It converts Gymnasium's autoreset modes to SB3's."""

    def __init__(self, spec: GroupSpec, inner: NumpyVector) -> None:
        count = inner.num_envs
        super().__init__(spec, count)
        self._inner = inner
        self.gives_masks = spec.masks
        self.before_use: Callable[[], None] | None = None  # for one who steps it as tensors
        self._resetting = np.zeros(count, bool)  # the envs whose next step only resets them
        bare = inner.unwrapped
        if isinstance(bare, AsyncVectorEnv) and any(bare.call("has_wrapper_attr", UPDATES)):
            check_reachable(spec.env.id, bare.get_attr(UPDATES))
        self.vector: Vector = apply_wrappers(inner, spec.env)
        if spec.env.adapt_spaces:
            self.vector = AdaptBatch(self.vector)
        self._own_rewards = self._beneath_normalisers()
        self.simulator: Simulator | None = getattr(inner.env, "simulator", None)
        self._mode = AutoresetMode(self.vector.metadata["autoreset_mode"])
        if self._mode == AutoresetMode.NEXT_STEP and _honours_reset_mask(
            self.vector, self._any_actions
        ):
            self._mode = AutoresetMode.DISABLED
        self._evaluates = spec.purpose is not Purpose.TRAINING
        self._as_made = None
        within = [self.simulator, *self.simulator.layers] if self.simulator else []
        if not self._evaluates and spec.vecenv == "native":
            self._keep([*layers_of(self.vector), *within])
        elif self.simulator:  # not the wrappers around it, which are given the model's statistics
            self.simulator.evaluates = True
            self._keep(within)
            self._as_made = self.save([0])
        elif spec.checkpointed and spec.vecenv == "native":
            self._keep(layers_of(self.vector))

    def spaces(self) -> list[tuple[Space, Space]]:
        pair = self.vector.single_observation_space, self.vector.single_action_space
        return [pair] * len(self._indices)

    def reset(self, arguments: Mapping[int, ResetArguments]) -> dict[int, Info]:
        if self.before_use:
            self.before_use()
        try:
            if self._evaluates and arguments[0].get("seed") is not None:
                seed_globals(arguments[0]["seed"])  # a simulator's own resets draw from them
            observations, info = self.vector.reset(**arguments[0])
            write_all(self._arrays.observations, observations)
            check_choices(self.vector.single_observation_space, self._arrays.observations)
        except Exception as error:
            raise self.failure(error, 0, Phase.RESET) from None
        self.returns[:] = 0
        self.lengths[:] = 0
        self._resetting[:] = False
        self._raw_rewards()  # of no episode
        self._check_finite()
        return dict(enumerate(split_by_env(info, len(self._indices))))

    def step(self, actions: Tree) -> StepInfos:
        if self.before_use:
            self.before_use()
        try:
            return self._step(actions)
        except Exception as error:
            raise self.failure(error, 0, Phase.STEP) from None

    def apply(
        self, indices: Iterable[int], function: Callable[..., T], *rest: object
    ) -> dict[int, T]:
        return {index: function(_Attributes(self, index), *rest) for index in indices}

    change = apply

    def restore(self, saved: Mapping[int, State]) -> dict[int, None]:
        if self.simulator:
            self.simulator.curriculum.keep_through_next_reset()
        return super().restore(saved)

    def _close(self) -> None:
        self.vector.close()

    @functools.cached_property
    def mask_source(self) -> Callable[[], Tree] | None:
        """What gives the action masks of the whole batch, if anything does."""
        layers = [*layers_of(self.vector), *(self.simulator.layers if self.simulator else ())]
        if owner := next((layer for layer in layers if hasattr(layer, MASKS)), None):
            return lambda: getattr(owner, MASKS)()
        bare = self._inner.unwrapped
        has_members = isinstance(bare, AsyncVectorEnv | SyncVectorEnv)
        if has_members and all(bare.call("has_wrapper_attr", MASKS)):  # type: ignore[attr-defined]
            return lambda: np.stack(bare.call(MASKS))  # type: ignore[attr-defined]
        return None

    def action_masks(self) -> Tree:
        """Return the actions that are allowed next (envs, flags), in the envs' kind of array."""
        assert self.mask_source
        try:
            masks = self.mask_source()
            masks = masks if hasattr(masks, "detach") else np.asarray(on_host(masks))
        except Exception as error:
            raise self.failure(error, 0, Phase.STEP) from None
        wanted = len(self._indices), mask_size(self.vector.single_action_space)
        if tuple(masks.shape) != wanted:
            raise RequestError(
                f"The batch's {MASKS}() returned the shape {tuple(masks.shape)}. Make it return "
                f"{wanted}: a row of flags for each env."
            )
        return masks

    def why_not_tensors(self) -> str | None:
        """Say why it cannot be stepped as tensors, or return None. Ask once it has been reset."""
        if self._inner.device is None:
            return "the envs do not return torch tensors"
        if self.vector is not self._inner:
            return "env.wrappers and env.adapt_spaces work on the host"
        if self._own_rewards:
            return "the returns are counted beneath a NormalizeReward"
        if self._mode != AutoresetMode.SAME_STEP:
            return "the envs do not reset in the step that ends their episodes"
        return None

    @property
    def bare(self) -> Vector:
        """The vector env itself, which gives its own kind of arrays."""
        return self._inner.env

    @property
    def device(self) -> "torch.device | None":
        """The device of its tensors, if it has returned any."""
        return self._inner.device

    @property
    def spends_reset_steps(self) -> bool:
        """Whether an env spends a step on its reset."""
        return self._mode == AutoresetMode.NEXT_STEP

    def wrappers_in(self, index: int) -> tuple[list[object], list[object]]:
        """Do as `state.wrappers_in` does. The whole batch's wrappers count as env 0's."""
        bare, *wrappers = reversed(layers_of(self.vector))
        own = wrappers_of_member(bare, index)
        if index:
            return own, []
        if self.simulator:
            task, *own = reversed(self.simulator.layers)
            own = [task, *own] if moments_by_name(task) else own
        count = wrappers.index(self._inner)
        return own + wrappers[:count], wrappers[count + 1 :]

    def forget_evaluations(self) -> None:
        """Put evaluation's own simulator back as it was made, so that its curriculum stands."""
        if self._as_made:
            super().restore(self._as_made)

    def keep_as_made(self) -> None:
        """Have `forget_evaluations` put it back as it is now, after a callback has changed it."""
        if self._as_made:
            self._as_made = self.save([0])

    def _any_actions(self) -> Tree:
        """Return an action for each env that it allows."""
        space = self.vector.single_action_space
        if not (self.gives_masks and mask_size(space) and self.mask_source):
            return self.vector.action_space.sample()
        return first_allowed(space, on_host(self.action_masks()))

    def _beneath_normalisers(self) -> list[OwnRewards]:
        """Count rewards beneath each env's own `NormalizeReward`, or else beneath the batch's."""
        bare, *wrappers = reversed(layers_of(self._inner.env))
        each = [OwnRewards.beneath(wrappers_of_member(bare, index)) for index in self._indices]
        return list(filter(None, each if all(each) else [OwnRewards.beneath(wrappers)]))

    def _raw_rewards(self) -> Tree:
        if not self._own_rewards:
            return self._inner.raw_rewards
        return np.ravel(on_host(tuple(each.take() for each in self._own_rewards)))

    def _step(self, actions: Tree) -> StepInfos:
        arrays = self._arrays
        resetting = self._resetting
        before = {i: copy_of(arrays.observations, i) for i in np.flatnonzero(resetting).tolist()}
        observations, rewards, terminated, truncated, info = self.vector.step(actions)
        write_all(arrays.observations, observations)
        arrays.rewards[:] = rewards
        self.returns += np.where(resetting, 0, self._raw_rewards())
        self.lengths += ~resetting
        self._check_finite()
        ended = np.logical_or(terminated, truncated) & ~resetting
        infos = split_by_env(info, len(ended))
        reset_infos = {}
        for index, last in before.items():
            infos[index] = {RESET_STEP: True, "terminal_observation": last}
        for index in np.flatnonzero(ended).tolist():
            if self._mode == AutoresetMode.SAME_STEP:
                reset_infos[index] = first = infos[index]
                if not (keys := first.keys() & {"final_obs", "final_observation"}):
                    raise RequestError(NO_LAST_OBSERVATION)
                last = first.pop(min(keys))
                final = first.pop("final_info", None)
                infos[index] = dict(final if isinstance(final, dict) and final else first)
            else:
                last = copy_of(arrays.observations, index)
            infos[index]["terminal_observation"] = last
            metrics = episode_metrics(infos[index], self._spec.env.info_keys)
            clean_last_info(infos[index])
            if np.broadcast_to(self._inner.games_over, ended.shape)[index]:
                infos[index]["episode"] = self.episode_so_far(index) | metrics
                self.returns[index] = self.lengths[index] = 0
        if self.simulator:  # it has one at every step, for every env
            for each in infos:
                each.pop("final_obs", None)
        if "episode" in info:
            for index in np.flatnonzero(~ended).tolist():
                if "episode" in infos[index]:
                    clean_episode_key(infos[index])
        for each, cut in zip(infos, ended & ~np.asarray(terminated, bool), strict=True):
            each["TimeLimit.truncated"] = bool(cut)
        arrays.dones[:] = ended | resetting
        if self._mode == AutoresetMode.NEXT_STEP:
            self._resetting = ended
        elif self._mode == AutoresetMode.DISABLED and ended.any():
            observations, info = self.vector.reset(options={"reset_mask": ended})
            write_all(arrays.observations, observations)
            self._check_finite()
            by_env = split_by_env(info, len(ended))
            reset_infos = {i: each for i, each in enumerate(by_env) if ended[i]}
        self._steps += 1
        return infos, reset_infos


class _Attributes:
    """The attributes of one env in a batch, for `apply`. Most are those of the vector env."""

    def __init__(self, group: BatchedEnvs, index: int) -> None:
        self._group = group
        self._index = index
        simulator = group.simulator
        self.simulator = simulator
        self._shared = simulator.unwrapped if simulator else group.vector.unwrapped
        render: Callable[[], Tree] = group.vector.render
        self._own: dict[str, object] = {
            "observation_space": group.vector.single_observation_space,
            "action_space": group.vector.single_action_space,
            "episode_so_far": lambda: group.episode_so_far(index),
            "render": lambda: render()[index],
            SIMULATES: bool(simulator),
            SPENDS_RESET_STEPS: group.spends_reset_steps,
        }
        if group.gives_masks and group.mask_source:
            self._own[ALL_MASKS] = lambda: on_host(group.action_masks())
            self._own[MASKS] = lambda: on_host(group.action_masks()[index])
        if simulator:
            for name in ("randomise_ages", "take_logs", "zero_ages"):
                self._own[name] = getattr(simulator, name)
            self._own |= {"metadata": group.vector.metadata}
            self._own |= {"forget_evaluations": group.forget_evaluations}
            self._own |= {"keep_as_made": group.keep_as_made}
            self._own |= {"render_mode": getattr(self._shared, "render_mode", None)}

    def wrappers_in(self) -> tuple[list[object], list[object]]:
        return self._group.wrappers_in(self._index)

    def get_wrapper_attr(self, name: str) -> object:
        return self._own[name] if name in self._own else getattr(self._shared, name)

    def has_wrapper_attr(self, name: str) -> bool:
        return name in self._own or hasattr(self._shared, name)

    def set_wrapper_attr(self, name: str, value: object) -> None:
        setattr(self._shared, name, value)


def _honours_reset_mask(vector: Vector, actions: Callable[[], Tree]) -> bool:
    """Find out by trial whether it can reset single envs. Many ignore the mask and reset all."""

    def last_env(observations: Tree) -> bytes:
        return b"".join(array[-1].tobytes() for array in tree_leaves(observations))

    if vector.num_envs == 1:
        return True
    if any(part.shape is None for _, part in parts(vector.single_observation_space)):
        return False  # this space is refused next, with a better message than a trial would give
    vector.action_space.seed(0)
    vector.reset(seed=0)
    moved = last_env(vector.step(actions())[0])
    try:
        mask = np.arange(vector.num_envs) == 0
        spared = last_env(vector.reset(options={"reset_mask": mask})[0]) == moved
    except Exception:
        return False
    return spared and last_env(vector.reset()[0]) != moved
