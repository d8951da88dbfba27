"""Play whole episodes with a policy."""

import contextlib
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, pstdev
from typing import Any

import numpy as np
from stable_baselines3.common.policies import BasePolicy

from ..config.schema import USUAL_MAX_STEPS, Config
from ..envs.infos import INFO, SUCCESS, Info
from ..envs.interface import Interface
from ..envs.own_files import OwnFiles
from ..envs.protocols import Pool
from ..envs.seeds import SeedFor, derive_seed
from ..envs.time_limits import declared_limit
from ..envs.vecenv import is_simulator, settled, vec_env_over
from ..envs.wrapped import WrappedEnvs
from ..envs.wrappers import MASKS
from ..jit.rng import separate_rng
from ..metric_names import EVAL_RETURN
from ..sb3.custom import described
from ..trees import Array
from .video import recording_video, render_frame


@dataclass(frozen=True)
class Episode:
    """The result of one evaluation episode. `capped` means that `eval.max_steps` cut it short."""

    reward: float
    length: int
    capped: bool = False
    success: bool | None = None
    seed: int | None = None
    metrics: dict[str, float] = field(default_factory=dict)  # holds the env.info_keys


def summarise(episodes: list[Episode], gives_success: bool = False) -> dict[str, float]:
    """Return the metrics of an evaluation, named as SB3's `EvalCallback` names those it has.

    In an env that `gives_success`, or shows here that it does, an episode without it has failed.
    """
    rewards = [episode.reward for episode in episodes]
    metrics = {
        EVAL_RETURN: fmean(rewards),
        "eval/std_reward": pstdev(rewards),
        "eval/mean_ep_length": fmean(episode.length for episode in episodes),
        "eval/capped_episodes": sum(episode.capped for episode in episodes),
    }
    if gives_success or any(episode.success is not None for episode in episodes):
        metrics["eval/success_rate"] = fmean(bool(episode.success) for episode in episodes)
    return metrics | mean_metrics("eval", [episode.metrics for episode in episodes])


def mean_metrics(section: str, episodes: Collection[Mapping[str, float]]) -> dict[str, float]:
    """Average each `env.info_keys` metric over the episodes that have it, under `section/`."""
    means = {}
    for name in dict.fromkeys(itertools.chain.from_iterable(episodes)):
        if name.startswith(INFO):
            means[f"{section}/{name}"] = fmean(each[name] for each in episodes if name in each)
    return means


def share_episodes(episodes: int, n_envs: int, seed: int) -> list[list[int]]:
    """Give each env the numbers of its episodes beforehand, so that short ones are not favoured.

    Simulators deal out terrains by index, in blocks or in turn. So of more envs than episodes, one
    is drawn from each equal part of the batch. The first is env 0, which a video shows.
    """
    if n_envs <= episodes:
        return [list(range(index, episodes, n_envs)) for index in range(n_envs)]
    bounds = np.arange(episodes + 1) * n_envs // episodes
    chosen = np.random.default_rng(seed).integers(bounds[:-1], bounds[1:])
    chosen[0] = 0
    shares: list[list[int]] = [[] for _ in range(n_envs)]
    for number, index in enumerate(chosen):
        shares[index].append(number)
    return shares


class EvaluationEnvs:
    """The envs for evaluation. Episode N always has the same seed, so results are comparable.

    Each episode has one reset: a separate env rests once it has ended one, until the next round.
    """

    def __init__(self, config: Config, pool: Pool, *, own_run: bool = True) -> None:
        """`own_run` is false for a model that is a file of unknown origin."""
        config = described(config)
        self._inner = vec_env_over(pool, config)
        self._config, self._own_run = settled(config, self._inner), own_run
        self._files = OwnFiles.of(config)
        with self._files.left_to_training():
            self.wrapped = WrappedEnvs(self._inner, self._config)
        self.envs = self.wrapped.envs
        self._has_stepped = False
        self._simulates = is_simulator(self._inner, config)
        limit = pool.each("apply", {0: None}, declared_limit)[0]
        self._max_steps = config.eval.max_steps or max(limit, USUAL_MAX_STEPS)
        if config.eval.video and config.eval.every:  # now, and not after hours of training
            self.envs.reset()
            render_frame(self._inner)

    def prepare(self, interface: Interface) -> None:
        """Make `envs` show a model what it was trained on, or raise if they cannot."""
        if self._simulates:
            self._inner.env_method("forget_evaluations", indices=0)
        self.envs = interface.fitted(
            self.wrapped, self._config, training=False, own_run=self._own_run
        )

    def reach(self, method: str, *arguments: Any, **named: Any) -> Any:
        """Call "get_attr", "set_attr" or "env_method" for a callback; or "save" or "restore".

        What that changes in a simulator counts from then on as how it was made.
        """
        bare, pool = self._inner, self._inner.pool
        if self._simulates:
            bare.env_method("forget_evaluations", indices=0)
        if method == "save":
            return pool.each("save", dict.fromkeys(range(pool.n_envs)))
        if method == "restore":
            [saved] = arguments  # a fork may have more envs than it, or fewer
            shared = [0] if self._config.vecenv.batched else range(pool.n_envs)
            result = pool.each("restore", {index: saved.get(index, saved[0]) for index in shared})
        else:
            result = getattr(bare, method)(*arguments, **named)
        if self._simulates:
            bare.env_method("keep_as_made", indices=0)
        return result

    def start(self, seeds: Sequence[int]) -> Any:
        """Reset an env for each seed, and return the observations of all."""
        self._inner.use_seeds(seeds)
        self._has_stepped = False
        observations = self.envs.reset()
        if self._simulates:
            self._inner.env_method("zero_ages", indices=0)
        return observations

    def step(self, actions: Array) -> tuple[Any, Array, list[Info]]:
        """Step the envs, and return their observations, dones and infos."""
        observations, _, dones, infos = self.envs.step(actions)
        self._has_stepped = True
        if self._simulates and dones.all():  # to the simulator, that is a reset of the whole batch
            self._inner.env_method("zero_ages", indices=0)
        return observations, dones, infos

    def masks(self) -> dict[str, Any]:
        """Return the action masks as keyword arguments for `predict`, if the policy takes any."""
        if not self._config.algo.uses_masks:
            return {}
        if self._has_stepped or self._config.vecenv.batched:
            return {MASKS: np.stack(self._inner.env_method(MASKS))}
        return {MASKS: np.stack([info[MASKS] for info in self._inner.reset_infos])}

    def play(
        self,
        policy: BasePolicy,
        interface: Interface,
        on_step: Callable[[], None] = lambda: None,
        video: Path | None = None,
    ) -> list[Episode]:
        """Play `eval.episodes` episodes, and record the first to `video` if that is given."""
        self.prepare(interface)
        config = self._config
        wanted = config.eval.episodes
        episodes: dict[int, Episode] = {}
        seed = derive_seed(config.seed, SeedFor.EVALUATION, wanted)
        shares = share_episodes(wanted, self.envs.num_envs, seed)
        with separate_rng(seed), self._files.left_to_training():
            while any(shares):
                film = contextlib.nullcontext(None)
                with recording_video(self._inner, video) if video else film as add_frame:
                    episodes |= self._play_round(policy, shares, on_step, add_frame)
                video = None
        return [episodes[number] for number in range(wanted)]

    def _play_round(
        self,
        policy: BasePolicy,
        shares: list[list[int]],
        on_step: Callable[[], None],
        add_frame: Callable[[], None] | None,
    ) -> dict[int, Episode]:
        """Reset the envs, and play the episodes that need no other reset. They leave `shares`."""
        config, batched = self._config, self._config.vecenv.batched
        numbers = [share[0] for share in shares if share]
        seeds = [derive_seed(config.seed, SeedFor.EVALUATION, number) for number in numbers]
        # A batch takes one seed, and resets its envs itself from then on.
        observations = self.start(seeds[:1] * len(shares) if batched else seeds)
        ages = {index: 0 for index, share in enumerate(shares) if share}  # of those still playing
        episodes = {}
        state, starts = None, np.ones(len(shares), bool)  # for a recurrent policy
        while ages:
            if add_frame and 0 not in episodes:
                add_frame()
            actions, state = policy.predict(
                observations, state, starts, config.eval.deterministic, **self.masks()
            )
            observations, starts, infos = self.step(actions)
            on_step()
            for index in list(ages):
                ages[index] += 1
                seed = None if batched else seeds[index]
                has_ended = starts[index] and "episode" in infos[index]
                if has_ended:
                    episodes[shares[index].pop(0)] = _finished(infos[index], seed)
                elif ages[index] >= self._max_steps:
                    episodes[shares[index].pop(0)] = self._cut(index, seed)
                else:
                    continue
                ages[index] = 0
                if not (batched and has_ended and shares[index]):
                    del ages[index]
        return episodes

    def _cut(self, index: int, seed: int | None) -> Episode:
        [partial] = self._inner.env_method("episode_so_far", indices=index)
        return Episode(partial["r"], partial["l"], capped=True, seed=seed)


def _finished(info: Info, seed: int | None) -> Episode:
    success = bool(info[SUCCESS]) if SUCCESS in info else None
    totals = info["episode"]
    return Episode(totals["r"], totals["l"], success=success, seed=seed, metrics=totals)
