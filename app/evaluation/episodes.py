"""Play whole episodes with a policy."""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean, pstdev
from typing import Any

from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.vec_env import VecNormalize, unwrap_vec_normalize

from app.algorithms.randomness import separate_streams
from app.config.schema import Config
from app.envs.pool import Pool
from app.envs.seeds import Stream, derive_seed
from app.vecenv.pooled import PooledVecEnv
from app.vecenv.wrap import wrap


@dataclass(frozen=True)
class Episode:
    reward: float
    length: int
    capped: bool = False
    success: bool | None = None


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
    return metrics


class Arena:
    """Evaluation's own envs. Episode N always starts from the same seed, so scores compare."""

    def __init__(self, config: Config, pool: Pool) -> None:
        self._config = config
        self._bare = PooledVecEnv(pool)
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
        for _ in range(config.eval.max_steps):
            actions, _ = policy.predict(observations, deterministic=config.eval.deterministic)
            observations, _, _, infos = self._envs.step(actions)
            on_step()
            for i, info in enumerate(infos[: len(numbers)]):
                if "terminal_observation" in info and "episode" in info and i not in done:
                    success = None if "is_success" not in info else bool(info["is_success"])
                    done[i] = Episode(info["episode"]["r"], info["episode"]["l"], success=success)
            if len(done) == len(numbers):
                break
        for i in set(range(len(numbers))) - set(done):
            [partial] = self._bare.env_method("episode_so_far", indices=i)
            done[i] = Episode(partial["r"], partial["l"], capped=True)
        return [done[i] for i in sorted(done)]
