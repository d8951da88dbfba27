"""Bring the envs back to where a checkpoint left them, and say whether the resume is exact."""

import logging
import platform
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.base_class import BaseAlgorithm
from torch import nn
from torch.optim import Optimizer

from ..algorithms.accelerated import engine_of
from ..config.schema import Config
from ..config.suites import is_atari
from ..devices.learner_setup import LearnerSetup
from ..engine.device_buffers import DeviceBuffer
from ..envs.protocols import Pool
from ..envs.seeds import SeedFor, derive_seed
from ..runs.checkpoints import State
from ..runs.fingerprint import differing, fingerprint, is_users
from ..runs.stored_state import problems
from .run import RunContext
from .user_state import UsersObjects

log = logging.getLogger(__name__)

_MODULE_INTERNALS = frozenset(vars(nn.Module()))
# What SB3's policies and torch's optimisers hold, and a resume rebuilds or restores.
_RESTORED = (
    *_MODULE_INTERNALS,
    *("action_dist", "action_space", "observation_space", "optimizer"),
    *("_flat_weights", "param_groups", "state"),
)


class EnvEpisodes:
    """Each env's state, and its episode so far, which a resume replays."""

    def __init__(self, config: Config, pool: Pool) -> None:
        self._config, self._pool = config, pool
        self.obstacle: str | None = None  # why the episodes could not be replayed

    def state_dict(self) -> State:
        every = dict.fromkeys(range(self._pool.n_envs))
        episodes, states = self._pool.each("save", every), self._pool.each("save_state", every)
        return {"envs": list(episodes.values()), "env_states": states}

    def load_state_dict(self, state: State) -> None:
        self.obstacle = self._against_replay(state)
        if not self.obstacle:
            arrived = self._pool.each("replay", dict(enumerate(state["envs"])))
            if strayed := [index for index, same in arrived.items() if not same]:
                self.obstacle = f"env {strayed[0]} did not repeat its episode"
        self.load_env_states(state)

    def load_env_states(self, state: State) -> None:
        """Restore what outlasts the envs' episodes, whether or not those could be replayed."""
        if states := state.get("env_states"):  # older checkpoints have none
            self._pool.each("load_state", states)

    def lost(self, state: State) -> dict[str, list[str]]:
        """Name the attributes of the wrappers and the envs that differ from the checkpoint's."""
        found: dict[str, list[str]] = {"wrappers": [], "env": [], "stock env": []}
        replayed = dict.fromkeys(() if self.obstacle else range(self._pool.n_envs))
        for index, now in self._pool.each("fingerprints", replayed).items() if replayed else ():
            for part in found.keys() & state["envs"][index].keys():  # older checkpoints have none
                found[part] += differing(state["envs"][index][part], now[part])
        return found

    def _against_replay(self, saved: State) -> str | None:
        episodes = saved["envs"]
        if self._config.vecenv.batched:
            return f"vecenv={self._config.vecenv.name} cannot replay single envs"
        if self._config.checkpoint.replay_steps == 0:
            return "checkpoint.replay_steps is 0"
        if is_atari(self._config.env.id):
            return "the Atari emulator keeps random state of its own"
        if saved.get("mid_step"):
            return "a callback ended the run in the middle of a step"
        if None in episodes:
            return (
                f"env {episodes.index(None)}'s episode was longer than checkpoint.replay_steps, or "
                "began with options that cannot be saved"
            )
        return None


class Exactness:
    """What a checkpoint cannot hold but can compare, so that a resume says whether it is exact."""

    def __init__(
        self,
        run: RunContext,
        setup: LearnerSetup,
        model: BaseAlgorithm,
        episodes: EnvEpisodes,
        users: UsersObjects,
    ) -> None:
        self._config, self._folder = run.config, run.folder
        self._model, self._episodes, self._users = model, episodes, users
        # What the last bits of a result depend on, beyond the config.
        self._conditions = {
            "the learner's device": "a GPU" if setup.on_gpu else "the CPU",
            "device.threads": None if setup.on_gpu else setup.threads,
            "the engine": getattr(getattr(engine_of(model), "backend", None), "name", "sb3"),
            "the CPU": _cpu_type(),
            **run.folder.record.versions,
        }

    def state_dict(self) -> State:
        prints = {"networks": _network_state(self._model), "objects": self._users.fingerprints()}
        return prints | {"conditions": self._conditions}

    def load_state_dict(self, state: State) -> None:
        """Call it last. It starts fresh episodes if the saved ones could not be replayed."""
        lost, now = self._episodes.lost(state), self._users.fingerprints()
        lost |= {kind: differing(state.get("objects", now)[kind], now[kind]) for kind in now}
        doubts = list(self._doubts(state))
        unsure = lost["env"] + lost["stock env"] + lost["declared"]
        if undeclared := lost["wrappers"] + lost["undeclared"]:
            doubts.append(f"{_starts_afresh(undeclared)} (a state_dict() would keep it)")
        steps, record = self._model.num_timesteps, self._folder.record
        if self._episodes.obstacle:
            seed = derive_seed(self._config.seed, SeedFor.RESUME, steps)
            start_fresh_episodes(self._model, seed)
        exact = False if doubts or record.exact is False else None if unsure else record.exact
        self._folder.record = replace(record, exact=exact)
        if doubts:
            log.info("Resuming from %s steps.", f"{steps:,}")
            log.warning("This resume is not exact: %s.", "; ".join(doubts))
        elif unsure:
            log.info("Resuming exactly from %s steps only if this does not matter:", f"{steps:,}")
            log.warning("Berth cannot tell whether it is exact: %s.", _starts_afresh(unsure))
        else:
            log.info("Resuming exactly from %s steps.", f"{steps:,}")

    def _doubts(self, state: State) -> Iterator[str]:
        for name, value in state["conditions"].items():
            if self._conditions.get(name) != value:
                yield f"{name} was {value}, and is now {self._conditions.get(name)}"
        yield from unsaved_states(state)
        if self._episodes.obstacle:
            yield f"{self._episodes.obstacle}, so the envs start fresh episodes"
        if self._model.device.type != "cpu":
            yield "a GPU's arithmetic need not repeat"
        yield from _unsaved(self._model)
        if "objects" not in state and (self._config.callbacks or self._config.algo.class_):
            yield "this older checkpoint has no state of your callbacks or algorithm"
        networks = _network_state(self._model)
        if of_networks := differing(state.get("networks", networks), networks):
            yield _starts_afresh(of_networks)


def unsaved_states(state: State) -> list[str]:
    """Say which `state_dict()`s a checkpoint could not hold, and why."""
    of_envs = (layer for env in state.get("env_states", {}).values() for layer in env.values())
    return problems([*state["model"].get("users", {}).values(), *of_envs])


def start_fresh_episodes(model: Any, seed: int) -> None:
    """Reset the training envs, and end their episodes in the replay buffer."""
    model.env.seed(seed)
    model._last_obs = model.env.reset()
    model._last_episode_starts = np.ones(model.n_envs, bool)
    if normalizer := model.get_vec_normalize_env():
        model._last_original_obs = normalizer.get_original_obs()
    if model.action_noise is not None:
        model.action_noise.reset()
    buffer: Any = getattr(model, "replay_buffer", None)
    if isinstance(buffer, DeviceBuffer):
        return  # it has no n-step returns, and reading its columns would copy them
    if isinstance(buffer, HerReplayBuffer):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            buffer.truncate_last_trajectory()
    elif getattr(buffer, "handle_timeout_termination", False):
        # The old episodes were cut short, and an n-step return must not run on into the new ones.
        cut = model.replay_buffer.dones[model.replay_buffer.pos - 1] == 0
        for column in (model.replay_buffer.dones, model.replay_buffer.timeouts):
            column[model.replay_buffer.pos - 1, cut] = 1


def _network_state(model: BaseAlgorithm) -> dict[str, int]:
    """A fingerprint of what the user's modules and optimisers hold outside their `state_dict`."""
    modules = dict(model.policy.named_modules(prefix="policy"))
    kept = model.policy.state_dict(keep_vars=True)
    held = set(map(id, [*modules.values(), *kept.values()]))
    optimizers = {
        f"{path}.{name}": value
        for path, module in modules.items()
        for name, value in vars(module).items()
        if isinstance(value, Optimizer)
    }
    found: dict[str, int] = {}
    for path, part in (modules | optimizers).items():
        if is_users(part):
            # A module's buffers are looked at, since those that are not persistent are not saved.
            seen = {"state", "_buffers"} if isinstance(part, nn.Module) else set()
            prints = fingerprint(part, set(_RESTORED) - seen, held)
            found |= {f"{name} (in {path})": checksum for name, checksum in prints.items()}
    return found


def _unsaved(model: BaseAlgorithm) -> Iterator[str]:
    """State that no checkpoint holds."""
    buffer = getattr(model, "replay_buffer", None)
    if buffer is not None and is_users(buffer):
        yield "of a replay buffer of your own, only the arrays are restored"
    if is_users(getattr(model, "rollout_buffer", None)):
        yield "a rollout buffer of your own starts afresh"
    if getattr(buffer, "copy_info_dict", False):
        yield "the infos in HER's buffer are not restored"


def _cpu_type() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())


def _starts_afresh(names: list[str]) -> str:
    distinct = list(dict.fromkeys(names))
    more = f" and {len(distinct) - 3} more" if len(distinct) > 3 else ""
    return f"no checkpoint holds {', '.join(distinct[:3])}{more}, which had changed in training"
