"""A pool's envs under all of the user's wrappers, and the learner's way to their statistics."""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TypeVar

from stable_baselines3.common.vec_env import VecEnv, VecFrameStack, VecNormalize

from ..config.dotted import construct
from ..config.schema import Config
from ..errors import RequestError
from .freezing import load_statistics, thaw
from .group import own_keys
from .layers import Layer, survey
from .moments import Statistics, pooled, read_moments
from .statistics import load_drawn, read_drawn, read_statistics
from .vecenv import PooledVecEnv

T = TypeVar("T")
log = logging.getLogger(__name__)


class WrappedEnvs:
    """Adds `vecenv.wrappers`, and reaches those and each env's own wrappers alike."""

    def __init__(self, bare: PooledVecEnv, config: Config) -> None:
        self.bare = bare
        self.envs = _with_vec_wrappers(bare, config)
        self.layers = [*self._of_first(survey), *survey(self.envs)]
        if config.vecenv.name == "envpool" and config.env.atari:
            self.layers.insert(0, Layer("AtariPreprocessing", True, True, own=False))
        self._observation_keys, action_keys = self._of_first(own_keys)
        self.keys: list[str] = self._observation_keys + [f"action {key}" for key in action_keys]
        self._watched = [layer.name for layer in self.layers if layer.watched]
        self._warned: set[str] = set()

    def keeps_keys(self, keys: Sequence[str]) -> bool:
        """Say whether the env's parts reach the policy by name, as these `keys`."""
        return self.keys == self._observation_keys and len(keys) >= len(self.keys)

    def read(self) -> Statistics:
        """Return what the wrappers have learnt since the first call.

        Running moments are pooled over the envs. Any other statistics are env 0's.
        """
        if not self._watched:
            return {}
        statistics: Statistics = self._of_first(read_statistics, self._watched)
        gathered = defaultdict(list)
        for of_env in self._of_all("apply", read_moments, list(statistics)) if statistics else ():
            for place, moments in of_env.items():
                gathered[place].append(moments)
        for (name, path), each in gathered.items():
            if path.partition("/")[0] in statistics[name]["attributes"]:
                statistics[name]["moments"][path] = pooled(each)
        return statistics | read_statistics(self.envs, self._watched)

    def load(self, statistics: Statistics, *, frozen: bool) -> None:
        """Give every env's wrappers these statistics."""
        if statistics:
            self._of_all("change", load_statistics, statistics, frozen)
            load_statistics(self.envs, statistics, frozen)

    def read_drawn(self) -> Statistics:
        """Return what env 0's wrappers may have drawn at random as they were made."""
        drawn: Statistics = self._of_first(read_drawn, self._watched) if self._watched else {}
        return drawn

    def load_drawn(self, drawn: Statistics) -> None:
        """Give that to every env's wrappers."""
        if drawn:
            self._of_all("change", load_drawn, drawn)

    def thaw(self, statistics: Statistics) -> None:
        """Let the wrappers that have these statistics learn again."""
        if statistics:
            self._of_all("change", thaw, statistics)

    def warn_once(self, message: str) -> None:
        """Log a warning about these envs, unless it has been logged."""
        if message not in self._warned:
            self._warned.add(message)
            log.warning("%s", message)

    def _of_first(self, function: Callable[..., T], *rest: object) -> T:
        result: T = self.bare.pool.each("apply", {0: None}, function, *rest)[0]
        return result

    def _of_all(self, method: str, function: Callable[..., T], *rest: object) -> list[T]:
        indices = dict.fromkeys(range(self.bare.num_envs))
        return list(self.bare.pool.each(method, indices, function, *rest).values())


def _with_vec_wrappers(envs: VecEnv, config: Config) -> VecEnv:
    for dotted, named in config.vecenv.wrappers:
        envs = construct(dotted, "vecenv.wrappers", envs, **named)
        if not isinstance(envs, VecEnv):
            raise RequestError(f"vecenv.wrappers: {dotted} must be an SB3 VecEnvWrapper.")
        if isinstance(envs, VecNormalize | VecFrameStack):
            key = "env.normalize" if isinstance(envs, VecNormalize) else "env.frame_stack"
            raise RequestError(
                f"vecenv.wrappers: in place of {dotted}, set {key}, which is saved with the model."
            )
    return envs
