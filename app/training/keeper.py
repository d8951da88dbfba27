"""When to take a checkpoint, and how to go on from one."""

import logging
import math
import platform
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm

from app.algorithms.randomness import get_streams
from app.algorithms.saving import policy_files
from app.config.algos import Ars
from app.config.schema import Config
from app.config.suites import is_atari
from app.devices.plan import Plan
from app.envs.pool import Pool
from app.envs.seeds import Stream, derive_seed
from app.errors import RequestError, describe
from app.runs.checkpoints import Checkpoints, State
from app.runs.folder import RunFolder
from app.runs.metrics import sync_metrics
from app.training import state
from app.training.health import check_weights

log = logging.getLogger(__name__)

_AUTO_STEPS = 100_000
# Unless a number of steps was asked for, saving may take one part in this many of the time.
_BUDGET = 50


class Keeper:
    def __init__(self, config: Config, plan: Plan, folder: RunFolder, pool: Pool) -> None:
        self._config, self._folder, self._pool = config, folder, pool
        self._store = Checkpoints(folder.path)
        self._conditions = _conditions(plan, folder)
        self._saved_steps, self._saved_at, self._cost = 0, time.monotonic(), 0.0
        self._earlier: State = {}

    def note_streams(self, model: BaseAlgorithm) -> None:
        """ARS draws its candidates before it announces a rollout, so a resume needs these."""
        if isinstance(self._config.algo, Ars):
            self._earlier = {"streams": get_streams(model.device)}

    def due(self, timesteps: int) -> bool:
        every, waited = self._config.checkpoint.every, time.monotonic() - self._saved_at
        if every == 0 or timesteps == self._saved_steps:
            return False
        by_steps = timesteps // (every or _AUTO_STEPS) > self._saved_steps // (every or _AUTO_STEPS)
        if by_steps and every is not None:
            return True
        return waited >= _BUDGET * self._cost and (
            by_steps or waited >= self._config.checkpoint.seconds
        )

    def save(self, model: BaseAlgorithm, evaluated_at: int, *, rollout_begun: bool) -> None:
        """A checkpoint, and the policy as SB3's files."""
        start, steps, record = time.monotonic(), model.num_timesteps, self._folder.record
        check_weights(model)
        if self._config.checkpoint.every != 0:
            everything = {
                "model": state.capture(model, rollout_begun) | self._earlier,
                "envs": list(
                    self._pool.each("save", dict.fromkeys(range(self._pool.n_envs))).values()
                ),
                "conditions": self._conditions,
                "evaluated_at": evaluated_at,
                "eval_return": record.eval_return,
                "best_return": record.best_return,
                "metrics_size": sync_metrics(self._folder.path),
            }
            self._store.save(steps, everything, self._config.checkpoint.keep)
        self._folder.write_files(policy_files(model))
        self._folder.update(timesteps=steps, saved_timesteps=steps)
        self._saved_steps, self._saved_at = steps, time.monotonic()
        self._cost = self._saved_at - start
        log.debug("Saved at %s steps in %.3f s", f"{steps:,}", self._cost)

    def restore(self, model: BaseAlgorithm, saved: State) -> None:
        doubts = [
            f"{name} was {value}, and is now {self._conditions.get(name)}"
            for name, value in saved["conditions"].items()
            if self._conditions.get(name) != value
        ]
        lost = self._replay(saved["envs"])
        try:
            state.restore(model, saved["model"])
        except (RuntimeError, ValueError, KeyError) as error:
            raise RequestError(
                f"The checkpoint does not fit the model that the config now builds "
                f"({describe(error)}). Put the env and the networks back as they were."
            ) from None
        steps = self._saved_steps = model.num_timesteps
        if lost:
            doubts.append(f"{lost}, so the envs start fresh episodes")
            state.start_fresh_episodes(model, derive_seed(self._config.seed, Stream.RESUME, steps))
        if model.device.type != "cpu":
            doubts.append("a GPU's arithmetic need not repeat")
        doubts += _unsaved(self._config, model)
        # best/ may be newer than the checkpoint, and must not give way to a worse policy.
        record = self._folder.record
        best = max(
            (record.best_return, saved["best_return"]), key=lambda x: -math.inf if x is None else x
        )
        self._folder.update(
            timesteps=steps,
            saved_timesteps=steps,
            eval_return=saved["eval_return"],
            best_return=best,
            exact=record.exact and not doubts,
        )
        log.info("Resuming%s from %s steps.", "" if doubts else " exactly", f"{steps:,}")
        if doubts:
            log.warning("This resume is not exact: %s.", "; ".join(doubts))

    def _replay(self, trails: list[Any]) -> str | None:
        """Put the envs back where they were, or say why that cannot be done."""
        if self._config.vecenv.batched:
            return f"vecenv={self._config.vecenv.name} cannot replay single envs"
        if self._config.checkpoint.replay_steps == 0:
            return "checkpoint.replay_steps is 0"
        if is_atari(self._config.env.id):
            return "the Atari emulator keeps random state of its own"
        if None in trails:
            return f"env {trails.index(None)}'s episode was longer than checkpoint.replay_steps"
        arrived = self._pool.each("replay", dict(enumerate(trails)))
        strayed = [index for index, same in arrived.items() if not same]
        return f"env {strayed[0]} did not repeat its episode" if strayed else None


def _unsaved(config: Config, model: Any) -> Iterator[str]:
    """State that a checkpoint may have missed."""
    buffer = getattr(model, "replay_buffer", None)
    if buffer is not None and not type(buffer).__module__.startswith("stable_baselines3."):
        yield "of a replay buffer of your own, only the arrays are restored"
    if getattr(buffer, "copy_info_dict", False):
        yield "the infos in HER's buffer are not restored"
    if config.algo.class_:
        yield "of an algorithm of your own, only the networks, optimisers and counters are restored"
    if config.callbacks:
        yield "your callbacks start afresh"


def _conditions(plan: Plan, folder: RunFolder) -> dict[str, Any]:
    """What the last bits of a result depend on, beyond the config."""
    backend, on_cpu = plan.choices.get("backend"), plan.learner.device == "cpu"
    return {
        "the learner's device": "the CPU" if on_cpu else "a GPU",
        "device.threads": plan.learner.threads if on_cpu else None,
        "the engine": backend.value if backend else "sb3",
        "the CPU": _cpu_type(),
        **folder.record.versions,
    }


def _cpu_type() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())
