"""What a run does only for a batch of envs: keep its data on the device, and follow a simulator."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any, cast

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from ..config.schema import Config
from ..devices.device_plan import Choice
from ..envs.failures import EnvFailed
from ..envs.interface import Interface
from ..envs.protocols import Pool
from ..envs.seeds import SeedFor, derive_seed
from ..envs.vecenv import is_simulator
from ..errors import RequestError
from ..evaluation.episodes import Episode
from ..sb3.algorithm import engine_of
from ..sb3.device_path import move_to_device
from ..sb3.off_policy import READ_EVERY
from .evaluators import LocalEvaluator
from .exactness import start_fresh_episodes
from .learn_steps import has_stock_learn

log = logging.getLogger(__name__)


class Simulation:
    """The trainer's dealings with a batch. With any other envs its methods do nothing."""

    def __init__(self, config: Config, model: BaseAlgorithm, pool: Pool) -> None:
        self._config, self._pool = config, pool
        self._model: Any = model
        self._simulates, self._logged_at = is_simulator(cast(VecEnv, model.env), config), 0

    def start(self) -> Choice | None:
        """Keep the data on the device if that can be, and say where it is. It needs a reset."""
        self.age_episodes()
        if self._config.vecenv.name != "native":
            return None
        why = self._move_to_device()
        if why is None:
            return Choice("tensors", "they stay on the device that the envs and learner share")
        if self._simulates:
            log.warning("Each step of the simulator is copied to the host, since %s.", why)
        return Choice("host", why)

    def age_episodes(self) -> None:
        """Spread the ages of episodes that have just been started, if the config asks for that."""
        if getattr(self._config.algo, "random_episode_ages", False):
            if not self._simulates:
                raise RequestError(
                    f"{self._config.env.id} cannot age its episodes. Set "
                    "algo.random_episode_ages=false."
                )
            self._model.env.env_method("randomise_ages", indices=0)

    def log_metrics(self) -> list[str]:
        """Record what the simulator has logged, and return its names.

        That is done after a rollout, or off-policy every so often.
        """
        if not self._simulates:
            return []
        model = self._model
        steps = (model.num_timesteps - self._logged_at) // self._config.vecenv.n_envs
        if steps < (1 if isinstance(model, OnPolicyAlgorithm) else READ_EVERY):
            return []
        self._logged_at = model.num_timesteps
        logs = model.env.env_method("take_logs", indices=0)[0]
        named = {name if "/" in name else f"env/{name}": value for name, value in logs.items()}
        for name, value in named.items():
            model.logger.record(name, value)
        return list(named)

    def _move_to_device(self) -> str | None:
        engine = engine_of(self._model)
        group = self._pool.batch()
        if group is None:
            return "the envs are in a worker, or are an SB3 VecEnv"
        if not (engine and engine.backend and has_stock_learn(self._model)):
            return group.why_not_tensors() or "SB3's own code collects"
        return move_to_device(engine, group, self._config.env.info_keys)


@contextlib.contextmanager
def suggesting_sharing(simulates: bool) -> Iterator[None]:
    """Name the remedy, if it is evaluation's own simulator that fails to start in the block."""
    try:
        yield
    except EnvFailed as error:
        if not simulates:
            raise
        raise EnvFailed(
            f"{error}\nThat was the simulator for evaluation. If there is no room for a second, "
            "set eval.shared=true."
        ) from None


class SharedEvaluator(LocalEvaluator):
    """Evaluates on the training simulator, for a card that has no room for a second.

    Training then goes on with new episodes, and with its curriculum as it was.
    """

    def __init__(self, config: Config, pool: Pool) -> None:
        super().__init__(config, pool)
        if not is_simulator(self._envs.wrapped.bare, config):
            raise RequestError(
                f"eval.shared is for a simulator, and {config.env.id} is none. Leave it out."
            )
        self._config, self._pool = config, pool
        self.observe = dict  # the training envs report for themselves

    def check(self, interface: Interface) -> None:
        super().check(interface)
        self._envs.wrapped.thaw(interface.statistics)

    def result(self, on_step: Callable[[], None]) -> list[Episode]:
        model: Any = self._model
        state = self._pool.each("save", {0: None})  # or a curriculum would count these steps
        try:
            episodes = super().result(on_step)
        finally:
            model.env.env_method("take_logs", indices=0)
            self._envs.wrapped.thaw(self._interface.statistics)
            self._pool.each("restore", state)
        start_fresh_episodes(
            model, derive_seed(self._config.seed, SeedFor.RESUME, model.num_timesteps)
        )
        Simulation(self._config, model, self._pool).age_episodes()
        return episodes
