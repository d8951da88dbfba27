"""Bring the envs back to where a checkpoint left them, and say whether the resume is exact."""

import itertools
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

from ..config.suites import is_standard
from ..devices.learner_setup import LearnerSetup
from ..envs.protocols import Pool
from ..envs.seeds import SeedFor, derive_seed, seed_globals
from ..jit.changes import TOO_OFTEN
from ..sb3.algorithm import engine_of
from ..sb3.buffers import is_on_device
from ..state.keeper import differing, names_of
from ..stored.checkpoints import State
from .context import RunContext
from .model_state import sb3_buffer
from .rank_states import RESHARED
from .repeating import differing_conditions, warn_of_differences
from .stages import Start

log = logging.getLogger(__name__)

_KEEP_ON_SELF = (
    "A resume calls `learn` afresh, so keep on `self` all that outlives a rollout, and loop with "
    "`while self.num_timesteps < total_timesteps`."
)


class EnvStates:
    """Each env's part of a checkpoint."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self.reason: str | None = None  # why the envs are not back in their episodes

    def state_dict(self) -> State:
        return {"envs": self._pool.each("save", dict.fromkeys(range(self._pool.n_envs)))}

    def load_state_dict(self, state: State) -> None:
        if state["cut_short"]:
            self.reason = state["cut_short"]
            self.load_again(state)
        else:
            reasons = self._pool.each("resume", state["envs"])
            self.reason = next(filter(None, reasons.values()), None)

    def load_again(self, state: State) -> None:
        """Restore the envs' attributes, and replay nothing."""
        self._pool.each("restore", state["envs"])


class BuildThreads:
    """The threads with which the model is made, on which the last bits of its first weights depend.

    A checkpoint leaves out the networks that training never changes, so a resume makes them alike.
    """

    def __init__(self, setup: LearnerSetup, run: RunContext) -> None:
        self.count: int = setup.threads or 1
        if earlier := run.checkpoint or run.folder.record.rerun_of:
            self.count = earlier.get("build_threads") or self.count
        run.folder.record = replace(run.folder.record, build_threads=self.count)

    def state_dict(self) -> State:
        return {"build_threads": self.count}

    def load_state_dict(self, state: State) -> None:
        """The model has been made by now."""


class EngineState:
    """How far the engine has fallen back. A resume of the same code goes on from there."""

    def __init__(self, run: RunContext, model: BaseAlgorithm) -> None:
        self._engine = engine_of(model)
        self._is_same_code = not run.code.changed
        self._start = str(self._engine and self._engine.backend)
        self._folder = run.folder
        self._causes: list[str] | None = None  # those of the checkpoint that it was resumed from

    def state_dict(self) -> State:
        self._doubt_new_fallbacks()
        return {"engine": self._engine and self._engine.state_dict() | {"start": self._start}}

    def load_state_dict(self, state: State) -> None:
        saved = state.get("engine")  # an older checkpoint does not say
        if self._engine and saved and saved["start"] == self._start and self._is_same_code:
            self._engine.load_state_dict(saved)
            self._causes = list(saved["causes"].values())

    def _doubt_new_fallbacks(self) -> None:
        """A whole run, which would have seen more changes, may have given up at another step."""
        record = self._folder.record
        if not (self._engine and record.exact and self._causes is not None):
            return
        causes = (change.cause for change in self._engine.changes)
        if any(TOO_OFTEN in cause and cause not in self._causes for cause in causes):
            self._folder.record = replace(record, exact=None)
            log.warning("Since the engine has stopped recording, the resume may not be exact.")


class Exactness:
    """Compares a restored run with its checkpoint, and says whether the resume is exact."""

    def __init__(self, run: RunContext, setup: LearnerSetup, model: BaseAlgorithm) -> None:
        self._config, self._folder, self._model = run.config, run.folder, model
        # What the last bits of a result depend on, beyond the config.
        self._conditions = {
            "the learner's device": "a GPU" if setup.on_gpu else "the CPU",
            "device.threads": None if setup.on_gpu else setup.threads,
            "the engine": getattr(getattr(engine_of(model), "backend", None), "name", "sb3"),
            "the CPU": cpu_type(),
            **run.folder.record.versions,
        }
        self._named: set[str] = set()
        self._changed_files = run.code.changed
        self._start = run.start
        self._ranks = run.ranks
        run.folder.record = replace(run.folder.record, conditions=self._conditions)
        if run.start.is_fork or not run.checkpoint:
            warn_of_differences(run.folder)

    def state_dict(self) -> State:
        where = {"started_at": self._start.timesteps, "folder": str(self._folder.path)}
        return {"conditions": self._conditions, **where}

    def name_gaps(self, state: State) -> None:
        """Warn, once for each, of what a checkpoint that is being written cannot hold."""
        gaps = [*_gaps(state, "unsaved"), *_gaps(state, "unknown"), *_unsaved(self._model)]
        if new := [gap for gap in gaps if gap not in self._named]:
            self._named.update(new)
            log.warning(
                "Checkpoints cannot hold %s, so a resume may not be exact. To save such state, "
                "give its owner state_dict() and load_state_dict(state). If an env may safely "
                "take its actions again, checkpoint.replay=true brings it back that way.",
                names_of(new),
            )
        hidden = [label for label, found in state.get("learn", {}).items() if found is None]
        if new := [label for label in hidden if label not in self._named]:
            self._named.update(new)
            log.warning("Checkpoints cannot hold %s. %s", names_of(new), _KEEP_ON_SELF)

    def conclude(self, saved: State, now: State, reason: str | None) -> None:
        """Judge a resume by `now`, the state that a checkpoint would hold after it.

        It starts fresh episodes if there is a `reason` against going on with the saved ones.
        """
        start = self._start
        lost, unsure = self._differences(saved, now, reason)
        in_learn = _differing_in_learn(saved, now)
        unsure += in_learn
        is_asked_for = reason == start.reason_for_new_episodes
        doubts = list(self._doubts(saved, now, None if is_asked_for else reason))
        if lost:
            doubts.append(f"no checkpoint holds {names_of(lost)}, which had changed in training")
        if self._ranks:
            doubts = _of_all(self._ranks.share(doubts))
            unsure = _of_all(self._ranks.share(unsure))
        steps, record = self._model.num_timesteps, self._folder.record
        if reason:
            seed = derive_seed(self._config.seed, SeedFor.RESUME, steps)
            if "seed" in start.changes or RESHARED in saved["model"]:
                self._model.set_random_seed(seed)
                seed_rank(self._model, seed, self._ranks.number if self._ranks else 0)
            start_fresh_episodes(self._model, seed)
        if start.is_fork or start.changes:
            log.info("%s", _going_on(start))
        else:
            exactly = "" if doubts or unsure else " exactly"
            log.info("Resuming%s from %s steps.", exactly, f"{steps:,}")
        if doubts:
            self._folder.record = replace(record, exact=False)
            log.warning("This resume is not exact: %s.", "; ".join(doubts))
        elif unsure:
            self._folder.record = replace(record, exact=record.exact and None)
            log.warning(
                "Berth cannot tell whether this resume is exact: %s may differ from then.",
                names_of(unsure),
            )
        if in_learn:
            log.info("%s", _KEEP_ON_SELF)

    def _differences(
        self, saved: State, now: State, reason: str | None
    ) -> tuple[list[str], list[str]]:
        """Name what training had changed and is lost, and what else may not be as it was."""
        users = saved["model"]["users"]
        pairs = [(users, now["model"]["users"], ())]
        for index, env in saved["envs"].items():
            if not reason and env["state"] and now["envs"][index]["state"]:
                pairs.append((env["state"], now["envs"][index]["state"], env["gaps"]["covered"]))
        lost: list[str] = []
        unsure = _gaps(saved, "unknown")
        # New values and another folder show in the checksums of all that holds them.
        is_reshared = RESHARED in saved["model"]
        is_comparable = not (self._start.is_fork or self._start.changes or is_reshared)
        for before, after, covered in pairs:
            if not is_comparable:
                lost += [label for label in before["unsaved"] if label not in covered]
                continue
            for label in differing(before, after):
                if label not in covered:
                    (lost if label in before["changed"] else unsure).append(label)
            lost += [label for label in before["unsaved"] if label not in before["checksums"]]
        config = self._config
        has_own_code = config.callbacks or config.algo.class_ or not is_standard(config.env)
        if has_own_code and not users["checksums"]:
            unsure.append("the attributes of your own objects")
        return lost, unsure

    def _doubts(self, saved: State, now: State, reason: str | None) -> Iterator[str]:
        yield from differing_conditions(saved["conditions"], self._conditions)
        if self._changed_files:
            yield f"{names_of(self._changed_files)} has changed"
        if reason:
            gaps = [*_gaps(saved, "unsaved"), *_gaps(saved, "unknown")]
            lacking = f" (no checkpoint holds {names_of(gaps)})" if gaps else ""
            yield f"{reason}, so the envs start fresh episodes{lacking}"
        if RESHARED in saved["model"] and self._config.callbacks:
            yield "each callback goes on from the copy that had the first of its envs"
        if self._model.device.type != "cpu":
            yield "a GPU's arithmetic need not repeat"
        if unsaved := list(_unsaved(self._model)):
            yield f"no checkpoint holds {names_of(unsaved)}"
        before, after = saved["envs"][0], now["envs"][0]
        moved = bool(before["generators"]) != bool(after["generators"])
        if moved and before["state"] and before["state"]["draws"]:
            yield "the envs draw from the global generators, and are now in another process"


def _of_all(lists: list[list[str]]) -> list[str]:
    return list(dict.fromkeys(itertools.chain(*lists)))


def seed_rank(model: BaseAlgorithm, seed: int, rank: int) -> None:
    """Give any rank but 0 generators of its own, so that no two explore or sample alike."""
    if rank:
        own = derive_seed(seed, SeedFor.RANK, rank)
        seed_globals(own)
        model.action_space.seed(own)


def _going_on(start: Start) -> str:
    text = f"Going on from {start.timesteps:,} steps"
    if start.changes:
        text += f" with {', '.join(f'{key}={new}' for key, (_, new) in start.changes.items())}"
    if start.reason_for_new_episodes:
        text += ", and with new episodes"
    return f"{text}."


def _differing_in_learn(saved: State, now: State) -> list[str]:
    """Name what the user's `learn` holds itself, and cannot be shown to hold as it did."""
    after = now["learn"]
    before = saved.get("learn", dict.fromkeys(after))  # an older checkpoint does not say
    labels = before | after
    return [k for k in labels if after.get(k) is None or before.get(k) != after[k]]


def _gaps(state: State, kind: str) -> list[str]:
    """List the "unsaved" or the "unknown" parts of the learner's objects and of the envs."""
    of_envs = (label for env in state["envs"].values() for label in env["gaps"][kind])
    users = state["model"]["users"]
    outside = [f"whatever is kept in {place}" for place in users["outside"] if kind == "unknown"]
    return list(dict.fromkeys([*users[kind], *outside, *of_envs]))


def start_fresh_episodes(model: Any, seed: int) -> None:
    """Reset the training envs, and end their episodes in the replay buffer."""
    model.env.seed(seed)
    model._last_obs = model.env.reset()
    model._last_episode_starts = np.ones(model.n_envs, bool)
    if normalizer := model.get_vec_normalize_env():
        model._last_original_obs = normalizer.get_original_obs()
    if model.action_noise is not None:
        model.action_noise.reset()
    buffer = sb3_buffer(model, "replay_buffer")
    if is_on_device(buffer):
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


def _unsaved(model: BaseAlgorithm) -> Iterator[str]:
    """State of SB3's own that no checkpoint holds."""
    if getattr(getattr(model, "replay_buffer", None), "copy_info_dict", False):
        yield "the infos in HER's buffer"


def cpu_type() -> str:
    """Name this machine's kind of CPU."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())
