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
from ..envs.own_files import OwnFiles
from ..envs.protocols import Pool
from ..envs.seeds import SeedFor, derive_seed
from ..envs.spaces import Space
from ..envs.vecenv import MaskedVecEnv, PooledVecEnv, settled, vec_env_over, wrap
from ..envs.wrappers import MASKS
from ..errors import BerthError, RequestError, describe
from ..runs.metrics import EVAL_RETURN
from ..runs.replacing import MARK

_REMEDY = "Its render() must return an image under render_mode='rgb_array'."


@dataclass(frozen=True)
class Episode:
    """The result of one evaluation episode. `capped` means that `eval.max_steps` cut it short."""

    reward: float
    length: int
    capped: bool = False
    success: bool | None = None
    seed: int | None = None
    metrics: dict[str, float] = field(default_factory=dict)  # holds the env.info_keys


def summarise(episodes: list[Episode]) -> dict[str, float]:
    """Return the metrics of an evaluation, named as SB3's `EvalCallback` names those it has."""
    rewards = [episode.reward for episode in episodes]
    metrics = {
        EVAL_RETURN: fmean(rewards),
        "eval/std_reward": pstdev(rewards),
        "eval/mean_ep_length": fmean(episode.length for episode in episodes),
        "eval/capped_episodes": sum(episode.capped for episode in episodes),
    }
    # An episode that was cut short counts as a failure.
    if any(episode.success is not None for episode in episodes):
        metrics["eval/success_rate"] = fmean(bool(episode.success) for episode in episodes)
    return metrics | mean_metrics("eval", [episode.metrics for episode in episodes])


def mean_metrics(section: str, episodes: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """Average each `env.info_keys` metric over the episodes that have it, under `section/`."""
    found = defaultdict(list)
    for name, value in itertools.chain.from_iterable(each.items() for each in episodes):
        if name.startswith(INFO):
            found[f"{section}/{name}"].append(value)
    return {name: fmean(values) for name, values in found.items()}


class EvaluationEnvs:
    """The envs for evaluation. Episode N always has the same seed, so results are comparable."""

    def __init__(self, config: Config, pool: Pool) -> None:
        self._inner = vec_env_over(pool, config)
        self._config = settled(config, self._inner)
        self._files = OwnFiles.of(config)
        with self._files.left_to_training():
            self.envs = wrap(self._inner, self._config, training=False)
        if config.eval.video:  # check now that it renders, not after hours of training
            self.envs.reset()
            render_frame(self._inner)

    def spaces(self) -> tuple[Space, Space]:
        """Return what a policy would observe in these envs, and their actions."""
        return self.envs.observation_space, self.envs.action_space

    def prepare(self, policy: BasePolicy, normalizer: VecNormalize | None) -> None:
        """Check that the policy fits the envs, and normalise observations as in its training."""
        check_fits(policy, self.spaces())
        own = unwrap_vec_normalize(self.envs)
        if own is None and normalizer is not None and normalizer.norm_obs:
            raise RequestError(
                "The policy was trained on normalised observations, and this env's are not. Have "
                "its factory add a VecNormalize too, or use env.normalize for both."
            )
        if own is not None and normalizer is not None and normalizer.norm_obs:
            own.obs_rms = normalizer.obs_rms  # safe to share: ours does not update it

    def masks(self) -> dict[str, Any]:
        """Return the action masks as keyword arguments for `predict`, if the policy takes any."""
        masked = isinstance(self._inner, MaskedVecEnv)
        return {MASKS: np.stack(self._inner.env_method(MASKS))} if masked else {}

    def play(
        self,
        policy: BasePolicy,
        normalizer: VecNormalize | None,
        on_step: Callable[[], None] = lambda: None,
        video: Path | None = None,
    ) -> list[Episode]:
        """Play `eval.episodes` episodes, and record the first to `video` if that is given."""
        self.prepare(policy, normalizer)
        wanted, n_envs = self._config.eval.episodes, self.envs.num_envs
        episodes: list[Episode] = []
        seed = derive_seed(self._config.seed, SeedFor.EVALUATION, wanted)
        with separate_rng(seed), self._files.left_to_training():
            for first in range(0, wanted, n_envs):
                numbers = range(first, min(first + n_envs, wanted))
                episodes += self._play_round(policy, numbers, on_step, None if first else video)
        return episodes

    def _play_round(
        self, policy: BasePolicy, numbers: range, on_step: Callable[[], None], video: Path | None
    ) -> list[Episode]:
        """Play one episode in each env, so that short episodes are not favoured."""
        config, n_envs = self._config, self.envs.num_envs
        first = numbers[0]
        seeds = [derive_seed(config.seed, SeedFor.EVALUATION, first + i) for i in range(n_envs)]
        self._inner.use_seeds(seeds)
        observations: Any = self.envs.reset()
        done: dict[int, Episode] = {}
        state, starts = None, np.ones(n_envs, bool)  # for a recurrent policy
        with (
            recording_video(self._inner, video) if video else contextlib.nullcontext() as add_frame
        ):
            for _ in range(config.eval.max_steps):
                if add_frame and 0 not in done:
                    add_frame()
                actions, state = policy.predict(
                    observations, state, starts, config.eval.deterministic, **self.masks()
                )
                observations, _, starts, infos = self.envs.step(actions)
                on_step()
                for i, info in enumerate(infos[: len(numbers)]):
                    if starts[i] and "episode" in info and i not in done:
                        success = None if "is_success" not in info else bool(info["is_success"])
                        stats = info["episode"]
                        done[i] = Episode(stats["r"], stats["l"], success=success, metrics=stats)
                if len(done) == len(numbers):
                    break
        for i in set(range(len(numbers))) - set(done):
            [partial] = self._inner.env_method("episode_so_far", indices=i)
            done[i] = Episode(partial["r"], partial["l"], capped=True)
        own_seeds = not config.vecenv.batched
        return [replace(done[i], seed=seeds[i] if own_seeds else None) for i in sorted(done)]


def render_frame(envs: PooledVecEnv) -> NDArray[np.uint8]:
    """Render env 0 as an RGB image."""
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
def recording_video(envs: PooledVecEnv, path: Path) -> Iterator[Callable[[], None]]:
    """Yield a function that adds env 0's frame to a video, which appears at `path` when done."""
    import imageio_ffmpeg  # an optional dependency

    height, width, _ = render_frame(envs).shape
    path.parent.mkdir(exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    marked = "-metadata", f"comment={MARK}"
    writer = imageio_ffmpeg.write_frames(
        str(partial),
        (width, height),
        fps=envs.metadata.get("render_fps") or 30,
        macro_block_size=2,  # H.264 needs even sizes
        ffmpeg_log_level="error",
        output_params=["-f", "mp4", "-movflags", "+faststart", "-threads", "1", *marked],
    )
    try:
        with contextlib.closing(writer):
            writer.send(None)
            yield lambda: writer.send(render_frame(envs))
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
