"""SB3's `VecEnv` over a pool of envs."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from operator import methodcaller
from typing import Any, NoReturn

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvObs, VecEnvStepReturn

from ..config.schema import Config, PolicyConfig
from ..devices.device_plan import Rank
from ..errors import RequestError
from ..trees import Array, Tree
from .api import Env, Wrapper
from .arrays import Space, copy_of
from .batch_group import ALL_MASKS, SIMULATES
from .group import call_method, is_wrapped
from .protocols import Pool
from .sb3_adapter import NORMALIZE
from .seeds import seed_of_env
from .wrappers import MASKS

OUT_OF_REACH = 1e6  # the bound of an action that has none
# What simulators call the observations of the actor, and the privileged ones of the critic.
_GROUPS = (("actor", "policy", "state"), ("critic", "privileged"))


class _LiveEnvs(list[Env]):
    def __setitem__(self, *_: object) -> NoReturn:
        raise RequestError(
            "An env in training_env.envs can be changed, but not replaced. Name its wrapper in "
            "env.wrappers."
        )


class PooledVecEnv(VecEnv):
    """An SB3 `VecEnv` that steps a `Pool`. Every `vecenv=` option is this class."""

    kind = "dummy"  # as `vecenv=` names it

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        both = pool.open()
        VecEnv.__init__(self, pool.n_envs, *both)
        self.metadata = self.get_attr("metadata", 0)[0]

    @property
    def envs(self) -> list[Env]:
        """Return the env objects, as SB3's `DummyVecEnv` does."""
        if (envs := self.pool.live_envs()) is None:
            # Not an AttributeError: a callback that asks with `hasattr` would then do nothing.
            raise RequestError(
                "training_env.envs exists only with vecenv=dummy, and here the envs are in other "
                "processes or in one batch. Set vecenv=dummy, or reach them with "
                "training_env.get_attr, set_attr and env_method, which work with every vec-env."
            )
        return _LiveEnvs(envs)

    def seed(self, seed: int | None = None) -> Sequence[int | None]:
        """Derive an independent seed for each env's next `reset`."""
        if seed is None:
            seed = int(np.random.randint(2**31))
        first = self.pool.first_env
        seeds = [seed_of_env(seed, first + index) for index in range(self.num_envs)]
        seeds[0] = seed_of_env(seed, first, self.kind)
        return self.use_seeds(seeds)

    def use_seeds(self, seeds: Sequence[int]) -> Sequence[int | None]:
        """Give each env its seed for the next `reset`, which leaves out any envs beyond those."""
        self._seeds = list(seeds)
        return self._seeds

    def reset(self) -> VecEnvObs:
        arguments = {
            index: {"seed": seed, **({"options": options} if options else {})}
            for index, (seed, options) in enumerate(zip(self._seeds, self._options, strict=False))
        }
        infos = self.pool.each("reset", arguments)
        self.reset_infos = [*infos.values(), *self.reset_infos[len(infos) :]]
        self._reset_seeds()
        self._reset_options()
        observations: VecEnvObs = copy_of(self.pool.arrays.observations)
        return observations

    def step_async(self, actions: Array) -> None:
        self.pool.begin_step(actions)

    def step_wait(self) -> VecEnvStepReturn:
        infos, reset_infos = self.pool.finish_step()
        for index, info in reset_infos.items():
            self.reset_infos[index] = info
        arrays = self.pool.arrays
        return copy_of(arrays.observations), arrays.rewards.copy(), arrays.dones.copy(), infos

    def close(self) -> None:
        self.pool.close()

    def get_images(self) -> Sequence[Array | None]:
        if self.render_mode != "rgb_array":
            warnings.warn("Images need env.kwargs.render_mode=rgb_array.", stacklevel=2)
            return [None] * self.num_envs
        return self.env_method("render")

    def has_attr(self, attr_name: str) -> bool:
        return all(self._apply(methodcaller("has_wrapper_attr", attr_name), None))

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return self._apply(methodcaller("get_wrapper_attr", attr_name), indices)

    def set_attr(self, attr_name: str, value: Tree, indices: VecEnvIndices = None) -> None:
        self._apply(methodcaller("set_wrapper_attr", attr_name, value), indices, by="change")

    def env_method(
        self, method_name: str, *arguments: object, indices: VecEnvIndices = None, **named: object
    ) -> list[Any]:
        return self._apply(call_method, indices, method_name, arguments, named, by="change")

    def env_is_wrapped(
        self, wrapper_class: type[Wrapper], indices: VecEnvIndices = None
    ) -> list[bool]:
        if wrapper_class is Monitor:  # SB3 asks this to learn whether infos carry "episode"
            return [True for _ in self._get_indices(indices)]
        name = (wrapper_class.__module__, wrapper_class.__qualname__)
        return self._apply(is_wrapped, indices, *name)

    def _apply(
        self,
        function: Callable[..., object],
        indices: VecEnvIndices,
        *rest: object,
        by: str = "apply",
    ) -> list[Any]:
        wanted = [range(self.num_envs)[index] for index in self._get_indices(indices)]
        results = self.pool.each(by, dict.fromkeys(wanted), function, *rest)
        return [results[index] for index in wanted]


def vec_env_over(pool: Pool, config: Config) -> PooledVecEnv:
    """Open the pool as a `VecEnv`, with action masks if the algorithm needs them."""
    if not config.algo.uses_masks:
        plain = PooledVecEnv(pool)
        plain.action_space = _bounded(plain.action_space, config, is_simulator(plain, config))
        return plain
    envs = MaskedBatch(pool) if config.vecenv.batched else MaskedVecEnv(pool)
    if not envs.has_attr(MASKS):
        raise RequestError(
            f"algo={config.algo.name} needs an env with an {MASKS}() method, and {config.env.id} "
            "has none. Add it, in a wrapper if you like, or use algo=ppo."
        )
    return envs


def share_of(envs: PooledVecEnv, config: Config, rank: Rank) -> PooledVecEnv:
    """Make the envs a rank's share of the run's, each with the seed that it has in one process."""
    share = config.vecenv.n_envs // rank.count
    if rank.count > 1 and envs.num_envs != share:
        raise RequestError(
            f"Each rank is to have {share} of the {config.vecenv.n_envs} envs, and "
            f"{config.env.id} makes {envs.num_envs}. Give their total in vecenv.n_envs alone, and "
            "have the factory take num_envs."
        )
    envs.kind = config.vecenv.name
    return envs


def is_simulator(envs: VecEnv, config: Config) -> bool:
    """Say whether the envs are one of the simulators that Berth adapts."""
    return config.vecenv.name == "native" and bool(envs.get_attr(SIMULATES, 0)[0])


def _bounded(space: Space, config: Config, simulator: bool) -> Space:
    """SB3 insists on bounds. Where a policy only clips to them, ones out of reach are as none."""
    if not isinstance(space, spaces.Box) or space.is_bounded():
        return space
    if (limit := config.env.action_limit) is None:
        squashes = config.algo.replays or config.policy.squash_output
        if simulator and squashes:
            raise RequestError(
                f"{config.env.id} has unbounded actions, and this policy scales its own to their "
                "bounds. Give them some, such as env.action_limit=1."
            )
        if not simulator:
            return space
    bound = limit or OUT_OF_REACH
    low, high = (np.nan_to_num(end, posinf=bound, neginf=-bound) for end in (space.low, space.high))
    return spaces.Box(low, high)


class MaskedVecEnv(PooledVecEnv):
    """Answers `action_masks` from the last step's infos, which saves a call into the envs."""

    _masks: list[Array] | None = None
    _exposed = False  # once a callback holds the envs, their masks may change at any time

    @property
    def envs(self) -> list[Env]:
        self._exposed = True
        return super().envs

    def reset(self) -> VecEnvObs:
        self._masks = None
        return super().reset()

    def step_wait(self) -> VecEnvStepReturn:
        result = _, _, dones, infos = super().step_wait()
        resets = self.reset_infos
        self._masks = [(resets if done else infos)[i][MASKS] for i, done in enumerate(dones)]
        return result

    def set_attr(self, attr_name: str, value: Tree, indices: VecEnvIndices = None) -> None:
        self._masks = None
        super().set_attr(attr_name, value, indices)

    def env_method(
        self, method_name: str, *arguments: object, indices: VecEnvIndices = None, **named: object
    ) -> list[Any]:
        if method_name == MASKS and self._masks is not None and not self._exposed:
            return [self._masks[index] for index in self._get_indices(indices)]
        self._masks = None  # any other method may change the masks
        return super().env_method(method_name, *arguments, indices=indices, **named)


class MaskedBatch(PooledVecEnv):
    """Answers `action_masks` for all the envs of a batch by one call into it."""

    def env_method(
        self, method_name: str, *arguments: object, indices: VecEnvIndices = None, **named: object
    ) -> list[Any]:
        # A batch that is an SB3 `VecEnv` answers for each env itself.
        if (
            method_name != MASKS
            or not self._apply(methodcaller("has_wrapper_attr", ALL_MASKS), 0)[0]
        ):
            return super().env_method(method_name, *arguments, indices=indices, **named)
        [masks] = super().env_method(ALL_MASKS, indices=0)
        return [masks[index] for index in self._get_indices(indices)]


def _with_groups(policy: PolicyConfig, keys: Sequence[str]) -> PolicyConfig:
    """Keep a simulator's privileged observations from the actor. A nested group has many keys."""
    actor, critic = (
        tuple(key for key in keys if key.partition("_")[0] in names) for names in _GROUPS
    )
    if not critic:
        return policy
    if not actor or len(actor + critic) < len(keys):
        raise RequestError(
            f"Of the simulator's observations ({', '.join(keys)}), {critic[0]} seems meant for the "
            "critic alone. Say which the actor may see, as in "
            f"policy.actor_obs=[{','.join(key for key in keys if key not in critic)}]."
        )
    return replace(policy, actor_obs=actor, critic_obs=policy.critic_obs or critic)


def settled(config: Config, envs: VecEnv) -> Config:
    """Take into the config what only a batch itself can say: its count, normaliser and groups."""
    if config.vecenv.name != "native":
        return config
    env = config.env
    if envs.has_attr(NORMALIZE) and (normalize := envs.get_attr(NORMALIZE, 0)[0]):
        env = replace(env, normalize=normalize)
    policy = config.policy
    keys = list(getattr(envs.observation_space, "spaces", ()))
    if is_simulator(envs, config) and not (policy.actor_obs or policy.features_extractor_class):
        policy = _with_groups(policy, keys)
    vecenv = replace(config.vecenv, n_envs=envs.num_envs * config.device.ranks)
    return replace(config, env=env, policy=policy, vecenv=vecenv)
