"""Step an SB3 `VecEnv` that a factory of the user's has made, as SuperSuit does for PettingZoo."""

import contextlib
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, TypeVar

from ..config.schema import Normalize
from ..errors import RequestError
from ..state.wrappers import layers_of
from ..trees import Tree
from .api import ResetArguments
from .arrays import Space, check_choices, write_all
from .batch_group import SIMULATES, SPENDS_RESET_STEPS, BatchGroup
from .failures import Phase
from .infos import Info, StepInfos, clean_episode_key, clean_last_info, episode_metrics
from .layers import UPDATES, check_reachable
from .make import GroupSpec, Purpose
from .seeds import seed_globals
from .state import wrappers_of_member

if TYPE_CHECKING:
    from stable_baselines3.common.vec_env import VecEnv

T = TypeVar("T")


NORMALIZE = "berth_normalize"  # the attribute by which the learner asks for its `normalize`


class Sb3VecEnvAdapter(BatchGroup):
    """An `EnvGroup` over a `VecEnv`, whose results are SB3's already and only need checking."""

    def __init__(self, spec: GroupSpec, venv: "VecEnv") -> None:
        from stable_baselines3.common.monitor import Monitor  # the factory has loaded SB3

        if spec.env.wrappers or spec.env.adapt_spaces:
            raise RequestError(
                f"env={spec.env.id} makes a VecEnv, which env.wrappers and env.adapt_spaces "
                "cannot reach into. Use vecenv.wrappers, or wrap its envs in the factory."
            )
        super().__init__(spec, venv.num_envs)
        self.venv, self.normalize = _without_normalizer(venv, spec)
        self._layers = layers_of(self.venv, "venv")
        # A monitor inside it knows the true returns, and which endings are those of whole episodes.
        self._monitored = any(type(layer).__name__ == "VecMonitor" for layer in self._layers)
        with contextlib.suppress(Exception):
            self._monitored |= all(self.venv.env_is_wrapped(Monitor))
        singles = vars(self._layers[-1]).get("envs")
        singles = singles if isinstance(singles, list) else ()
        if "remotes" in vars(self._layers[-1]) and self._layers[-1].has_attr(UPDATES):
            check_reachable(spec.env.id, self._layers[-1].get_attr(UPDATES))
        if spec.purpose is Purpose.TRAINING or spec.checkpointed:
            self._keep([*self._layers, *(each for s in singles for each in layers_of(s))])

    def spaces(self) -> list[tuple[Space, Space]]:
        return [(self.venv.observation_space, self.venv.action_space)] * len(self.returns)

    def reset(self, arguments: Mapping[int, ResetArguments]) -> dict[int, Info]:
        try:
            seed = arguments[0]["seed"]
            self._seed(seed)
            if seed is not None and self._spec.purpose is not Purpose.TRAINING:
                seed_globals(seed)
            if any("options" in each for each in arguments.values()):
                self.venv.set_options([each.get("options", {}) for each in arguments.values()])
            write_all(self._arrays.observations, self.venv.reset())
            check_choices(self.venv.observation_space, self._arrays.observations)
        except Exception as error:
            raise self.failure(error, 0, Phase.RESET) from None
        self.returns[:] = 0
        self.lengths[:] = 0
        self._check_finite()
        return {index: {} for index in arguments}

    def step(self, actions: Tree) -> StepInfos:
        arrays = self._arrays
        try:
            observations, arrays.rewards[:], arrays.dones[:], given = self.venv.step(actions)
            write_all(arrays.observations, observations)
            infos = [dict(info) for info in given]
        except Exception as error:
            raise self.failure(error, 0, Phase.STEP) from None
        self.returns += arrays.rewards
        self.lengths += 1
        self._check_finite()
        self._steps += 1
        for index, info in enumerate(infos):
            if arrays.dones[index]:
                self._end_episode(index, info)
            elif "episode" in info:
                clean_episode_key(info)
        return infos, {}

    def apply(
        self, indices: Iterable[int], function: Callable[..., T], *rest: object
    ) -> dict[int, T]:
        return {index: function(Sb3EnvView(self, index), *rest) for index in indices}

    change = apply

    def _close(self) -> None:
        self.venv.close()

    def _seed(self, seed: int | None) -> None:
        if seed is not None and hasattr(self._layers[-1], "seed"):
            self.venv.seed(seed)
        elif seed is not None:  # SuperSuit's wraps a Gymnasium vector env, and cannot seed it
            self._layers[-1].reset(seed=seed)

    def _end_episode(self, index: int, info: Info) -> None:
        metrics = episode_metrics(info, self._spec.env.info_keys)
        clean_last_info(info)
        if not self._monitored:
            info["episode"] = self.episode_so_far(index)
        if "episode" in info:
            info["episode"] |= metrics
            self.returns[index] = self.lengths[index] = 0


class Sb3EnvView:
    """One env of a supplied `VecEnv`, for `apply`."""

    def __init__(self, group: Sb3VecEnvAdapter, index: int) -> None:
        self._group = group
        self._venv = group.venv
        self._index = index

    def wrappers_in(self) -> tuple[list[object], list[object]]:
        """Do as `state.wrappers_in` does. The `VecEnv`'s own wrappers count as env 0's."""
        bare, *wrappers = reversed(layers_of(self._venv, "venv"))
        return wrappers_of_member(bare, self._index) + ([] if self._index else wrappers), []

    def get_wrapper_attr(self, name: str) -> object:
        """Return an attribute. Those that SB3 needs are answered even if `get_attr` cannot."""
        if name == NORMALIZE:
            return self._group.normalize
        if name in (SIMULATES, SPENDS_RESET_STEPS):
            return False
        if name in ("metadata", "render_mode"):
            return vars(self._venv).get(name, {} if name == "metadata" else None)
        return self._venv.get_attr(name, [self._index])[0]

    def has_wrapper_attr(self, name: str) -> bool:
        """Say whether the envs have an attribute."""
        return name == NORMALIZE or bool(self._venv.has_attr(name))

    def set_wrapper_attr(self, name: str, value: object) -> None:
        """Set an attribute, as the `VecEnv` does."""
        self._venv.set_attr(name, value, [self._index])

    def call(self, name: str, arguments: tuple[object, ...], named: dict[str, object]) -> object:
        """Call a method, in whichever process the env is."""
        if name == "episode_so_far":
            return self._group.episode_so_far(self._index)
        return self._venv.env_method(name, *arguments, indices=[self._index], **named)[0]

    def is_wrapped(self, kind: type) -> bool:
        """Say whether the env has a wrapper of that class."""
        return bool(self._venv.env_is_wrapped(kind, [self._index])[0])


def _without_normalizer(venv: "VecEnv", spec: GroupSpec) -> tuple["VecEnv", Normalize | None]:
    """Take off a `VecNormalize` that learns, and return its settings.

    The learner then normalises, so that the statistics are saved with the model and evaluated with.
    """
    from stable_baselines3.common.vec_env import VecNormalize

    learning = [v for v in layers_of(venv, "venv") if isinstance(v, VecNormalize) and v.training]
    if not learning:
        return venv, None
    [normalizer, *others] = learning
    is_fresh = type(normalizer) is VecNormalize and normalizer.ret_rms.count < 1
    if normalizer is not venv or others or not is_fresh or spec.env.normalize:
        raise RequestError(
            f"env={spec.env.id} has a VecNormalize whose statistics could not be saved with the "
            "model. Take it out of the factory and set env.normalize, or freeze it: training=False."
        )
    return normalizer.venv, Normalize(**{name: getattr(venv, name) for name in vars(Normalize())})
