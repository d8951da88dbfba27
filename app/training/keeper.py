"""When to take a checkpoint, and how to go on from one."""

import logging
import math
import time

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
from app.runs.fingerprint import differing
from app.runs.folder import RunFolder
from app.runs.metrics import sync_metrics
from app.runs.standing import model_timesteps
from app.training import state
from app.training.exactness import conditions, network_state, unsaved
from app.training.health import check_weights

log = logging.getLogger(__name__)

_AUTO_STEPS = 100_000
# Unless a number of steps was asked for, saving may take one part in this many of the time.
_BUDGET = 50


class Keeper:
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
                "model": state.capture(model, rollout_begun) | self._earlier,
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
            state.restore(model, saved["model"])
        except (RuntimeError, ValueError, KeyError) as error:
            raise RequestError(
                f"The checkpoint does not fit the model that the config now builds "
                f"({describe(error)}). Put the env and the networks back as they were."
            ) from None
        steps = self._saved_steps = model.num_timesteps
        networks = network_state(model)
        if lost:
            doubts.append(f"{lost}, so the envs start fresh episodes")
            state.start_fresh_episodes(model, derive_seed(self._config.seed, Stream.RESUME, steps))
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
        trails = saved["envs"]
        if obstacle := self._against_replay(saved):
            return obstacle, [], []
        arrived = self._pool.each("replay", dict(enumerate(trails)))
        if strayed := [index for index, same in arrived.items() if not same]:
            return f"env {strayed[0]} did not repeat its episode", [], []
        now = self._pool.each("fingerprints", dict.fromkeys(arrived))
        of_wrappers, of_envs = (
            [name for i in now for name in differing(trails[i].get(part, {}), now[i][part])]
            if part in trails[0]
            else []
            for part in ("wrappers", "env")
        )
        return None, of_wrappers, of_envs

    def _against_replay(self, saved: State) -> str | None:
        trails = saved["envs"]
        if self._config.vecenv.batched:
            return f"vecenv={self._config.vecenv.name} cannot replay single envs"
        if self._config.checkpoint.replay_steps == 0:
            return "checkpoint.replay_steps is 0"
        if is_atari(self._config.env.id):
            return "the Atari emulator keeps random state of its own"
        if saved.get("mid_step"):
            return "a callback ended the run in the middle of a step"
        if None in trails:
            return (
                f"env {trails.index(None)}'s episode was longer than checkpoint.replay_steps, or "
                "began with options that cannot be saved"
            )
        return None


def _starts_afresh(names: list[str]) -> str:
    distinct = list(dict.fromkeys(names))
    more = f" and {len(distinct) - 3} more" if len(distinct) > 3 else ""
    return f"no checkpoint holds {', '.join(distinct[:3])}{more}, which had changed in training"
