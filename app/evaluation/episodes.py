"""Play whole episodes with a policy."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean, pstdev
from typing import Any

import numpy as np
from numpy.typing import NDArray
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.vec_env import VecNormalize, unwrap_vec_normalize

from ..algorithms.compatibility import check_fits
from ..config.schema import Config
from ..engine.rng import separate_rng
from ..envs.infos import INFO
from ..envs.protocols import Pool
from ..envs.seeds import SeedFor, derive_seed
from ..envs.vecenv import MaskedVecEnv, PooledVecEnv, vec_env_over, wrap
from ..envs.wrappers import MASKS
from ..errors import BerthError, RequestError, describe
from ..runs.metrics import EVAL_RETURN

_REMEDY = "Its render() must return an image under render_mode='rgb_array'."


@dataclass(frozen=True)
class Episode:
    reward: float
    length: int
    capped: bool = False
    success: bool | None = None
    seed: int | None = None
    metrics: dict[str, float] = field(default_factory=dict)  # those that env.info_keys names


def summarise(episodes: list[Episode]) -> dict[str, float]:
    """Under the names that SB3's `EvalCallback` uses, where it has one."""
    rewards = [episode.reward for episode in episodes]
    metrics = {
        EVAL_RETURN: fmean(rewards),
        "eval/std_reward": pstdev(rewards),
        "eval/mean_ep_length": fmean(episode.length for episode in episodes),
        "eval/capped_episodes": sum(episode.capped for episode in episodes),
    }
    # One that was cut short has not succeeded.
    if any(episode.success is not None for episode in episodes):
        metrics["eval/success_rate"] = fmean(bool(episode.success) for episode in episodes)
    return metrics | mean_metrics("eval", [episode.metrics for episode in episodes])


def mean_metrics(section: str, episodes: Iterable[Mapping[str, float]]) -> dict[str, float]:
    found = defaultdict(list)
    for name, value in itertools.chain.from_iterable(each.items() for each in episodes):
        if name.startswith(INFO):
            found[f"{section}/{name}"].append(value)
    return {name: fmean(values) for name, values in found.items()}


class EvaluationEnvs:
    """Evaluation's own envs. Episode N always starts from the same seed, so scores compare."""

    def __init__(self, config: Config, pool: Pool) -> None:
        self._config = config
        self._bare = vec_env_over(pool, config)
        self.envs = wrap(self._bare, config, training=False)
        if config.eval.video:  # to find out now, not after hours of training
            self.envs.reset()
            frame(self._bare)

    def prepare(self, policy: BasePolicy, normalizer: VecNormalize | None) -> None:
        check_fits(policy, self.envs)
        own = unwrap_vec_normalize(self.envs)
        if own is not None and normalizer is not None and normalizer.norm_obs:
            own.obs_rms = normalizer.obs_rms  # only read, since ours is not training

    def masks(self) -> dict[str, Any]:
        """As arguments of `predict`."""
        masked = isinstance(self._bare, MaskedVecEnv)
        return {MASKS: np.stack(self._bare.env_method(MASKS))} if masked else {}

    def play(
        self,
        policy: BasePolicy,
        normalizer: VecNormalize | None,
        on_step: Callable[[], None] = lambda: None,
        video: Path | None = None,
    ) -> list[Episode]:
        """The first episode is filmed if there is a `video` to write."""
        self.prepare(policy, normalizer)
        wanted, width = self._config.eval.episodes, self.envs.num_envs
        episodes: list[Episode] = []
        with separate_rng(derive_seed(self._config.seed, SeedFor.EVALUATION, wanted)):
            for first in range(0, wanted, width):
                numbers = range(first, min(first + width, wanted))
                episodes += self._round(policy, numbers, on_step, None if first else video)
        return episodes

    def _round(
        self, policy: BasePolicy, numbers: range, on_step: Callable[[], None], video: Path | None
    ) -> list[Episode]:
        """One episode for each env, so that short episodes are not favoured."""
        config, width = self._config, self.envs.num_envs
        seeds = [derive_seed(config.seed, SeedFor.EVALUATION, numbers[0] + i) for i in range(width)]
        self._bare.use_seeds(seeds)
        observations: Any = self.envs.reset()
        done: dict[int, Episode] = {}
        memory, starts = None, np.ones(width, bool)  # a recurrent policy's
        with filming(self._bare, video) if video else contextlib.nullcontext() as film:
            for _ in range(config.eval.max_steps):
                if film and 0 not in done:
                    film()
                actions, memory = policy.predict(
                    observations, memory, starts, config.eval.deterministic, **self.masks()
                )
                observations, _, starts, infos = self.envs.step(actions)
                on_step()
                for i, info in enumerate(infos[: len(numbers)]):
                    if starts[i] and "episode" in info and i not in done:
                        success = None if "is_success" not in info else bool(info["is_success"])
                        whole = info["episode"]
                        done[i] = Episode(whole["r"], whole["l"], success=success, metrics=whole)
                if len(done) == len(numbers):
                    break
        for i in set(range(len(numbers))) - set(done):
            [partial] = self._bare.env_method("episode_so_far", indices=i)
            done[i] = Episode(partial["r"], partial["l"], capped=True)
        own_seeds = not config.vecenv.batched
        return [replace(done[i], seed=seeds[i] if own_seeds else None) for i in sorted(done)]


def frame(envs: PooledVecEnv) -> NDArray[np.uint8]:
    """Env 0's."""
    try:
        [image] = envs.env_method("render", indices=0)
    except BerthError:
        raise
    except Exception as error:
        raise RequestError(f"The env cannot be filmed ({describe(error)}). {_REMEDY}") from None
    if np.ndim(image) != 3 or np.shape(image)[2] != 3:
        raise RequestError(f"The env cannot be filmed: it renders no RGB image. {_REMEDY}")
    return np.ascontiguousarray(image, np.uint8)


@contextlib.contextmanager
def filming(envs: PooledVecEnv, path: Path) -> Iterator[Callable[[], None]]:
    """Gives a function that adds the present frame. The file is named once it is whole."""
    import imageio_ffmpeg  # an extra

    height, width, _ = frame(envs).shape
    path.parent.mkdir(exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    writer = imageio_ffmpeg.write_frames(
        str(partial),
        (width, height),
        fps=envs.metadata.get("render_fps") or 30,
        macro_block_size=2,  # H.264 needs even sizes
        ffmpeg_log_level="error",
        output_params=["-f", "mp4", "-movflags", "+faststart", "-threads", "1"],
    )
    try:
        with contextlib.closing(writer):
            writer.send(None)
            yield lambda: writer.send(frame(envs))
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
