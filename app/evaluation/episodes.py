"""Play whole episodes with a policy."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from statistics import fmean, pstdev
from typing import Any

import numpy as np
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.vec_env import VecNormalize, unwrap_vec_normalize

from app.algorithms.randomness import separate_streams
from app.config.schema import Config
from app.envs.group import INFO
from app.envs.make import MASKS
from app.envs.pool import Pool
from app.envs.seeds import Stream, derive_seed
from app.vecenv.masked import MaskedVecEnv, vec_env_over
from app.vecenv.wrap import wrap


@dataclass(frozen=True)
class Episode:
    reward: float
    length: int
    capped: bool = False
    success: bool | None = None
    figures: dict[str, float] = field(default_factory=dict)  # those that env.info_keys names


def summarise(episodes: list[Episode]) -> dict[str, float]:
    """Under the names that SB3's `EvalCallback` uses, where it has one."""
    rewards = [episode.reward for episode in episodes]
    metrics = {
        "eval/mean_reward": fmean(rewards),
        "eval/std_reward": pstdev(rewards),
        "eval/mean_ep_length": fmean(episode.length for episode in episodes),
        "eval/capped_episodes": sum(episode.capped for episode in episodes),
    }
    if judged := [episode.success for episode in episodes if episode.success is not None]:
        metrics["eval/success_rate"] = fmean(judged)
    return metrics | mean_figures("eval", [episode.figures for episode in episodes])


def mean_figures(section: str, episodes: Iterable[Mapping[str, float]]) -> dict[str, float]:
    found = defaultdict(list)
    for name, value in itertools.chain.from_iterable(each.items() for each in episodes):
        if name.startswith(INFO):
            found[f"{section}/{name}"].append(value)
    return {name: fmean(values) for name, values in found.items()}


class Arena:
    """Evaluation's own envs. Episode N always starts from the same seed, so scores compare."""

    def __init__(self, config: Config, pool: Pool) -> None:
        self._config = config
        self._bare = vec_env_over(pool, config)
        self._envs = wrap(self._bare, config, training=False)

    def play(
        self,
        policy: BasePolicy,
        normalizer: VecNormalize | None,
        on_step: Callable[[], None] = lambda: None,
    ) -> list[Episode]:
        own = unwrap_vec_normalize(self._envs)
        if own is not None and normalizer is not None and normalizer.norm_obs:
            own.obs_rms = normalizer.obs_rms  # only read, since ours is not training
        wanted, width = self._config.eval.episodes, self._envs.num_envs
        episodes: list[Episode] = []
        with separate_streams(derive_seed(self._config.seed, Stream.EVALUATION, wanted)):
            for first in range(0, wanted, width):
                episodes += self._round(policy, range(first, min(first + width, wanted)), on_step)
        return episodes

    def _round(
        self, policy: BasePolicy, numbers: range, on_step: Callable[[], None]
    ) -> list[Episode]:
        """One episode from each env: taking the first that finish would favour short ones."""
        config, width = self._config, self._envs.num_envs
        self._bare.use_seeds(
            [derive_seed(config.seed, Stream.EVALUATION, numbers[0] + i) for i in range(width)]
        )
        observations: Any = self._envs.reset()
        done: dict[int, Episode] = {}
        memory, starts = None, np.ones(width, bool)  # a recurrent policy's
        how: dict[str, Any] = {"deterministic": config.eval.deterministic}
        for _ in range(config.eval.max_steps):
            if isinstance(self._bare, MaskedVecEnv):
                how[MASKS] = np.stack(self._bare.env_method(MASKS))
            actions, memory = policy.predict(observations, memory, starts, **how)
            observations, _, starts, infos = self._envs.step(actions)
            on_step()
            for i, info in enumerate(infos[: len(numbers)]):
                if "terminal_observation" in info and "episode" in info and i not in done:
                    success = None if "is_success" not in info else bool(info["is_success"])
                    whole = info["episode"]
                    done[i] = Episode(whole["r"], whole["l"], success=success, figures=whole)
            if len(done) == len(numbers):
                break
        for i in set(range(len(numbers))) - set(done):
            [partial] = self._bare.env_method("episode_so_far", indices=i)
            done[i] = Episode(partial["r"], partial["l"], capped=True)
        return [done[i] for i in sorted(done)]
