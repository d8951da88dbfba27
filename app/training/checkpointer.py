"""When to take a checkpoint, and how to go on from one."""

import logging
import math
import platform
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from torch import nn
from torch.optim import Optimizer

from ..algorithms.saving import policy_files
from ..config.schema import Config
from ..config.suites import is_atari
from ..devices.device_plan import Plan
from ..engine.rng import get_rng_state
from ..envs.protocols import Pool
from ..envs.seeds import SeedFor, derive_seed
from ..errors import RequestError, describe
from ..runs.checkpoints import Checkpoints, State
from ..runs.fingerprint import differing, fingerprint, is_users
from ..runs.folder import RunFolder
from ..runs.metrics import sync_metrics
from ..runs.run_status import model_timesteps
from . import state
from .health import check_weights

log = logging.getLogger(__name__)

_AUTO_STEPS = 100_000
# Unless a number of steps was asked for, saving may take one part in this many of the time.
_BUDGET = 50
_MODULE_INTERNALS = frozenset(vars(nn.Module()))
# What SB3's policies and torch's optimisers hold, and a resume rebuilds or restores.
_RESTORED = (
    *_MODULE_INTERNALS,
    *("action_dist", "action_space", "observation_space", "optimizer"),
    *("_flat_weights", "param_groups", "state"),
)


class Checkpointer:
    def __init__(self, config: Config, plan: Plan, folder: RunFolder, pool: Pool) -> None:
        self._config, self._folder, self._pool = config, folder, pool
        self._store = Checkpoints(folder.path)
        self._conditions = conditions(plan, folder)
        self._saved_steps, self._saved_at, self._cost = 0, time.monotonic(), 0.0
        self._earlier: State = {}
        # A resume may start from before this: after an env's failure, or a damaged checkpoint.
        self._model_steps = model_timesteps(folder.path)

    def note_streams(self, model: BaseAlgorithm) -> None:
        """ARS draws its candidates before it announces a rollout, so a resume needs these."""
        if self._config.algo.population_based:
            self._earlier = {"streams": get_rng_state(model.device)}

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

    def save(
        self,
        model: BaseAlgorithm,
        evaluated_at: int,
        *,
        rollout_begun: bool,
        mid_step: bool = False,
    ) -> None:
        """A checkpoint, and the policy as SB3's files.

        A callback that ends training leaves it `mid_step`: the envs have moved, and SB3 has not.
        """
        start, steps, record = time.monotonic(), model.num_timesteps, self._folder.record
        check_weights(model)
        if self._config.checkpoint.every != 0:
            everything = {
                "model": state.capture_state(model, rollout_begun) | self._earlier,
                "envs": list(
                    self._pool.each("save", dict.fromkeys(range(self._pool.n_envs))).values()
                ),
                "networks": network_state(model),
                "mid_step": mid_step,
                "conditions": self._conditions,
                "evaluated_at": evaluated_at,
                "eval_return": record.eval_return,
                "best_return": record.best_return,
                "metrics_size": sync_metrics(self._folder.path),
            }
            self._store.save(steps, everything, self._config.checkpoint.keep)
        if steps >= self._model_steps:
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
        lost, of_wrappers, of_envs = self._replay(saved)
        doubts += [_starts_afresh(of_wrappers)] if of_wrappers else []
        try:
            state.restore_state(model, saved["model"])
        except (RuntimeError, ValueError, KeyError) as error:
            raise RequestError(
                f"The checkpoint does not fit the model that the config now builds "
                f"({describe(error)}). Put the env and the networks back as they were."
            ) from None
        steps = self._saved_steps = model.num_timesteps
        networks = network_state(model)
        if lost:
            doubts.append(f"{lost}, so the envs start fresh episodes")
            state.start_fresh_episodes(model, derive_seed(self._config.seed, SeedFor.RESUME, steps))
        if model.device.type != "cpu":
            doubts.append("a GPU's arithmetic need not repeat")
        doubts += unsaved(self._config, model)
        if lost_state := differing(saved.get("networks", networks), networks):
            doubts.append(_starts_afresh(lost_state))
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
            exact=False if doubts or record.exact is False else None if of_envs else record.exact,
        )
        if doubts:
            log.info("Resuming from %s steps.", f"{steps:,}")
            log.warning("This resume is not exact: %s.", "; ".join(doubts))
        elif of_envs:
            log.info("Resuming exactly from %s steps only if this does not matter:", f"{steps:,}")
            log.warning("Berth cannot tell whether it is exact: %s.", _starts_afresh(of_envs))
        else:
            log.info("Resuming exactly from %s steps.", f"{steps:,}")

    def _replay(self, saved: State) -> tuple[str | None, list[str], list[str]]:
        """Put the envs back where they were.

        Returns why that cannot be done, or else the state that their wrappers, and they, have lost.
        """
        episodes = saved["envs"]
        if obstacle := self._against_replay(saved):
            return obstacle, [], []
        arrived = self._pool.each("replay", dict(enumerate(episodes)))
        if strayed := [index for index, same in arrived.items() if not same]:
            return f"env {strayed[0]} did not repeat its episode", [], []
        now = self._pool.each("fingerprints", dict.fromkeys(arrived))
        of_wrappers, of_envs = (
            [name for i in now for name in differing(episodes[i].get(part, {}), now[i][part])]
            if part in episodes[0]
            else []
            for part in ("wrappers", "env")
        )
        return None, of_wrappers, of_envs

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


def _starts_afresh(names: list[str]) -> str:
    distinct = list(dict.fromkeys(names))
    more = f" and {len(distinct) - 3} more" if len(distinct) > 3 else ""
    return f"no checkpoint holds {', '.join(distinct[:3])}{more}, which had changed in training"


def network_state(model: Any) -> dict[str, int]:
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
            skip = set(_RESTORED) - (
                {"state", "_buffers"} if isinstance(part, nn.Module) else set()
            )
            prints = fingerprint(part, skip, held)
            found |= {f"{name} (in {path})": checksum for name, checksum in prints.items()}
    return found


def unsaved(config: Config, model: Any) -> Iterator[str]:
    """State that no checkpoint holds."""
    buffer = getattr(model, "replay_buffer", None)
    if buffer is not None and is_users(buffer):
        yield "of a replay buffer of your own, only the arrays are restored"
    if is_users(getattr(model, "rollout_buffer", None)):
        yield "a rollout buffer of your own starts afresh"
    if getattr(buffer, "copy_info_dict", False):
        yield "the infos in HER's buffer are not restored"
    if config.algo.class_:
        yield "of an algorithm of your own, only the networks, optimisers and counters are restored"
    if config.callbacks:
        yield "your callbacks start afresh"


def conditions(plan: Plan, folder: RunFolder) -> dict[str, Any]:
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
