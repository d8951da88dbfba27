"""Step an SB3 `VecEnv` that a factory of the user's has made, as SuperSuit does for PettingZoo."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from ..config.schema import Normalize
from ..errors import BerthError, RequestError
from ..state.layers import layers_of
from .arrays import Space, StepArrays, check_choices, check_finite, write_all
from .batched import SIMULATES, SPENDS_RESET_STEPS
from .failures import Phase, explain_failure
from .infos import Info, StepInfos, clean_episode_key, clean_last_info, episode_metrics
from .layers import UPDATES, check_reachable
from .make import Purpose, Recipe
from .resumable import ResumableBatch
from .seeds import seed_globals
from .state import wrappers_of_member

log = logging.getLogger(__name__)

NORMALIZE = (
    "berth_normalize"  # the attribute by which the learner asks for `SuppliedEnvs.normalize`
)


class SuppliedEnvs(ResumableBatch):
    """An `EnvGroup` over a `VecEnv`, whose results are SB3's already and only need checking."""

    def __init__(self, recipe: Recipe, venv: Any) -> None:
        from stable_baselines3.common.monitor import Monitor  # the factory has loaded SB3

        if recipe.env.wrappers or recipe.env.adapt_spaces:
            raise RequestError(
                f"env={recipe.env.id} makes a VecEnv, which env.wrappers and env.adapt_spaces "
                "cannot reach into. Use vecenv.wrappers, or wrap its envs in the factory."
            )
        self._recipe, self._steps, self._started = recipe, 0, time.time()
        self.venv, self.normalize = _without_normalizer(venv, recipe)
        self._returns, self._lengths = np.zeros(venv.num_envs), np.zeros(venv.num_envs, int)
        self._layers = layers_of(self.venv, "venv")
        # A monitor inside it knows the true returns, and which endings are those of whole episodes.
        self._monitored = any(type(layer).__name__ == "VecMonitor" for layer in self._layers)
        with contextlib.suppress(Exception):
            self._monitored |= all(self.venv.env_is_wrapped(Monitor))
        singles = vars(self._layers[-1]).get("envs")
        singles = singles if isinstance(singles, list) else ()
        if "remotes" in vars(self._layers[-1]) and self._layers[-1].has_attr(UPDATES):
            check_reachable(recipe.env.id, self._layers[-1].get_attr(UPDATES))
        if recipe.purpose is Purpose.TRAINING:
            self._keep([*self._layers, *(each for s in singles for each in layers_of(s))])

    def spaces(self) -> list[tuple[Space, Space]]:
        return [(self.venv.observation_space, self.venv.action_space)] * len(self._returns)

    def attach(self, arrays: StepArrays) -> None:
        self._arrays, self._probes = arrays, arrays.finite_probes(slice(None))

    def reset(self, arguments: Mapping[int, dict[str, Any]]) -> dict[int, Info]:
        try:
            seed = arguments[0]["seed"]
            self._seed(seed)
            if seed is not None and self._recipe.purpose is not Purpose.TRAINING:
                seed_globals(seed)
            if any("options" in each for each in arguments.values()):
                self.venv.set_options([each.get("options", {}) for each in arguments.values()])
            write_all(self._arrays.observations, self.venv.reset())
            check_choices(self.venv.observation_space, self._arrays.observations)
        except Exception as error:
            raise self._failure(error, 0, Phase.RESET) from None
        self._returns[:], self._lengths[:] = 0, 0
        self._check_finite()
        return {index: {} for index in arguments}

    def step(self, actions: Any) -> StepInfos:
        arrays = self._arrays
        try:
            observations, arrays.rewards[:], arrays.dones[:], given = self.venv.step(actions)
            write_all(arrays.observations, observations)
            infos = [dict(info) for info in given]
        except Exception as error:
            raise self._failure(error, 0, Phase.STEP) from None
        self._returns += arrays.rewards
        self._lengths += 1
        self._check_finite()
        self._steps += 1
        for index, info in enumerate(infos):
            if arrays.dones[index]:
                self._end_episode(index, info)
            elif "episode" in info:
                clean_episode_key(info)
        return infos, {}

    def apply(self, indices: Iterable[int], function: Callable[..., Any], *rest: Any) -> Any:
        return {index: function(SuppliedEnv(self, index), *rest) for index in indices}

    change = apply

    def close(self) -> None:
        try:
            self.venv.close()
        except Exception as error:
            log.warning("%s", self._failure(error, 0, Phase.CLOSE))

    def episode_so_far(self, index: int) -> dict[str, float]:
        """Return an env's current return, length and time, under the keys of SB3's `Monitor`."""
        total, elapsed = float(self._returns[index]), time.time() - self._started
        return {"r": round(total, 6), "l": int(self._lengths[index]), "t": round(elapsed, 6)}

    def _seed(self, seed: int | None) -> None:
        if seed is not None and hasattr(self._layers[-1], "seed"):
            self.venv.seed(seed)
        elif seed is not None:  # SuperSuit's wraps a Gymnasium vector env, and cannot seed it
            self._layers[-1].reset(seed=seed)

    def _end_episode(self, index: int, info: Info) -> None:
        metrics = episode_metrics(info, self._recipe.env.info_keys)
        clean_last_info(info)
        if not self._monitored:
            info["episode"] = self.episode_so_far(index)
        if "episode" in info:
            info["episode"] |= metrics
            self._returns[index] = self._lengths[index] = 0

    def _check_finite(self) -> None:
        arrays = self._arrays
        if any(dot(zeros) for dot, zeros in self._probes) or not np.isfinite(arrays.rewards).all():
            for index in range(len(self._returns)):
                try:
                    check_finite(arrays.observations, index, "an observation")
                    check_finite(arrays.rewards, index, "a reward")
                except Exception as error:
                    raise self._failure(error, index, Phase.STEP) from None

    def _failure(self, error: Exception, index: int, phase: Phase) -> BerthError:
        step = int(self._lengths[index])
        return explain_failure(error, self._recipe, index, phase, step, first=not self._steps)


class SuppliedEnv:
    """One env of a supplied `VecEnv`, for `apply`."""

    def __init__(self, group: SuppliedEnvs, index: int) -> None:
        self._group, self._venv, self._index = group, group.venv, index

    def wrappers_in(self) -> tuple[list[Any], list[Any]]:
        """Do as `state.wrappers_in` does. The `VecEnv`'s own wrappers count as env 0's."""
        bare, *wrappers = reversed(layers_of(self._venv, "venv"))
        return wrappers_of_member(bare, self._index) + ([] if self._index else wrappers), []

    def get_wrapper_attr(self, name: str) -> Any:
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

    def call(self, name: str, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
        """Call a method, in whichever process the env is."""
        if name == "episode_so_far":
            return self._group.episode_so_far(self._index)
        return self._venv.env_method(name, *arguments, indices=[self._index], **named)[0]

    def is_wrapped(self, kind: type) -> bool:
        """Say whether the env has a wrapper of that class."""
        return bool(self._venv.env_is_wrapped(kind, [self._index])[0])


def _without_normalizer(venv: Any, recipe: Recipe) -> tuple[Any, Normalize | None]:
    """Take off a `VecNormalize` that learns, and return its settings.

    The learner then normalises, so that the statistics are saved with the model and evaluated with.
    """
    from stable_baselines3.common.vec_env import VecNormalize

    learning = [v for v in layers_of(venv, "venv") if isinstance(v, VecNormalize) and v.training]
    if not learning:
        return venv, None
    fresh = type(venv) is VecNormalize and venv.ret_rms.count < 1
    if learning != [venv] or not fresh or recipe.env.normalize:
        raise RequestError(
            f"env={recipe.env.id} has a VecNormalize whose statistics could not be saved with the "
            "model. Take it out of the factory and set env.normalize, or freeze it: training=False."
        )
    return venv.venv, Normalize(**{name: getattr(venv, name) for name in vars(Normalize())})
