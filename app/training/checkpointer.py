"""Save and restore checkpoints. `Checkpointer.__init__` lists everything that one holds."""

import contextlib
import copy
import logging
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback

from ..devices.learner_setup import LearnerSetup
from ..envs.interface import TrainingInterface
from ..errors import BerthError, RequestError, describe
from ..sb3.algorithm import synchronise
from ..sb3.saving import policy_files
from ..stored.checkpoints import Checkpoints, State, kept_policy
from ..stored.run_status import model_timesteps
from .context import RunContext
from .exactness import EnvStates, Exactness
from .health import check_weights
from .model_state import Logs, Networks, Progress, ReplayBuffer, RngState, Wrappers, sb3_buffer
from .own_learn import LearnLocals
from .saved_check import check_saved_model
from .user_state import UsersObjects

log = logging.getLogger(__name__)

_AUTO_STEPS = 100_000
# Unless a number of steps was asked for, saving may take one part in this many of the time.
_BUDGET = 50
_HOLD_BUDGET = 100  # copies in memory may take one part in this many of the time
_ENDED_MID_STEP = "a callback ended the run in the middle of a step"
_STOPPED_MID_ROLLOUT = "the run was stopped in the middle of a long rollout"


@dataclass(frozen=True)
class Copy:
    """A checkpoint that is not written yet."""

    timesteps: int
    state: State | None  # None under `checkpoint.every=0`
    files: dict[str, bytes]  # the policy's


class Stateful(Protocol):
    """A part of a run whose state a checkpoint holds, as plain values and arrays."""

    def state_dict(self) -> State:
        """Return this part's keys of the checkpoint."""

    def load_state_dict(self, state: State) -> None:
        """Take this part's keys from the checkpoint, which has the other parts' too."""


class Checkpointer:
    """Decides when a checkpoint is due, and saves and restores every stateful part of a run."""

    def __init__(
        self,
        run: RunContext,
        setup: LearnerSetup,
        model: BaseAlgorithm,
        interface: TrainingInterface,
        callbacks: Sequence[BaseCallback],
        evaluation_envs: Stateful,
        others: Sequence[Stateful],
    ) -> None:
        """`others` are the periodic evaluation and the metrics file."""
        self._config, self._folder, self._model = run.config, run.folder, model
        self._stored_config = run.stored
        self._interface = interface
        self._evaluation_envs = evaluation_envs
        self._rng = RngState(model)
        self._envs = EnvStates(run.pool)
        saved = run.checkpoint["model"] if run.checkpoint else None
        self._users = UsersObjects(model, callbacks, run.pool.neighbours(), saved)
        self._learned: list[Stateful] = [kind(model) for kind in (Networks, Progress, Wrappers)]
        self._replay = ReplayBuffer(model)
        self._model_parts: list[Stateful] = [self._users, *self._learned, Logs(model), self._rng]
        self._others = others
        self.learn_locals = LearnLocals(model, run.config.total_timesteps)
        self._exactness = Exactness(run, setup, model)
        self._has_replay = sb3_buffer(model, "replay_buffer") is not None
        self._held: Copy | None = None
        self._updated_at = 0  # the timesteps of the last finished update
        self._hold_after = 0.0
        self._saved_steps, self._saved_at, self._cost = 0, time.monotonic(), 0.0
        # A resume may start from before this: after an env's failure, or a damaged checkpoint.
        self._model_steps = model_timesteps(run.folder.path)

    def due(self) -> bool:
        """Say whether enough steps or seconds have passed since the last checkpoint."""
        every, waited = self._config.checkpoint.every, time.monotonic() - self._saved_at
        if every == 0 or (steps := self._model.num_timesteps) == self._saved_steps:
            return False
        by_steps = steps // (every or _AUTO_STEPS) > self._saved_steps // (every or _AUTO_STEPS)
        if by_steps and every is not None:
            return True
        by_time = waited >= self._config.checkpoint.seconds
        return (by_steps or by_time) and waited >= _BUDGET * self._cost

    def save(self, *, last: bool = False, mid_step: bool = False) -> None:
        """Write a checkpoint, and the policy as SB3's files. Call it only between updates.

        A callback that ends training leaves it `mid_step`: the envs have moved, and SB3 has not.
        """
        start = time.monotonic()
        self._rng.noise_drawn &= not last
        self._held = self._copy(_ENDED_MID_STEP if mid_step else None)
        self._write(self._held)
        self._cost = self._saved_at - start
        log.debug("Saved at %s steps in %.3f s", f"{self._saved_steps:,}", self._cost)

    def check_model_file(self) -> None:
        """Raise unless a model.zip that was written now could be loaded, and would act rightly."""
        check_saved_model(self._model, self._interface.now(ask_envs=False))

    def on_update(self) -> None:
        """Note that an update has finished."""
        self._updated_at = self._model.num_timesteps

    def may_hold(self) -> bool:
        """Say whether `hold` would be cheap enough, and of use."""
        if time.monotonic() < self._hold_after:
            return False
        return not (self._held and self._held.timesteps == self._updated_at)

    def hold(self) -> None:
        """Between updates, keep a checkpoint in memory for `save_last_update`."""
        start = time.monotonic()
        self._held = self._copy(None)
        self._hold_after = start + (time.monotonic() - start) * _HOLD_BUDGET

    def save_last_update(self, *, updating: bool) -> bool:
        """Save the last finished update, though training has gone on. Any thread may call it.

        It calls no env. While the networks are `updating` it may be unable to, and returns False.
        """
        held = self._held
        is_current = held is not None and held.timesteps == self._updated_at
        if self._updated_at == self._saved_steps:
            return True
        if held and is_current and not self._has_replay:
            self._write(held)
            return True
        if held is None or updating:
            if held and held.timesteps > self._saved_steps and not self._has_replay:
                self._write(held)  # in case the update does not end in time
            return False
        latest = self._brought_up_to_date(held)
        while latest.timesteps != self._model.num_timesteps:  # a step has ended meanwhile
            latest = self._brought_up_to_date(held)
        self._write(latest)
        return True

    def _brought_up_to_date(self, held: Copy) -> Copy:
        """Put what has been learned since into an earlier copy, whose episodes are then void."""
        model = self._model
        synchronise(model)
        # A rollout is dropped, where a replay buffer keeps its steps.
        steps = model.num_timesteps if self._has_replay else self._updated_at
        model.num_timesteps = steps
        interface = self._interface.now(ask_envs=False)
        state = None
        if held.state is not None:
            parts = held.state["model"] | _state_of([self._users, *self._learned])
            state = held.state | {"model": parts, "cut_short": _STOPPED_MID_ROLLOUT}
            state |= _state_of(self._others) | {"interface": interface.to_store()}
        return Copy(steps, state, policy_files(model, interface))

    def _copy(self, cut_short: str | None) -> Copy:
        """The replay buffer is too large to copy, so `_write` adds it."""
        synchronise(self._model)
        check_weights(self._model)
        interface = self._interface.now()
        state = None
        if self._config.checkpoint.every != 0:
            self._users.claim()
            state = _state_of([self._envs, self._evaluation_envs, *self._others])
            state |= self._exactness.state_dict()
            state |= self.learn_locals.state_dict()
            users, *others = self._model_parts
            state["model"] = users.state_dict() | copy.deepcopy(_state_of(others))
            state["cut_short"] = cut_short
            state["interface"] = interface.to_store()
        return Copy(self._model.num_timesteps, state, policy_files(self._model, interface))

    def _write(self, written: Copy) -> None:
        steps, settings = written.timesteps, self._config.checkpoint
        if settings.every and steps // settings.every > self._saved_steps // settings.every:
            self._folder.write_files(written.files, kept_policy(steps))
        if written.state is not None:
            self._exactness.name_gaps(written.state)
            state = self._with_replay(written.state)
            checkpoints = Checkpoints(self._folder.path)
            if checkpoints.read_config() is None:  # the folder has gone to another file system
                checkpoints.write_config(self._stored_config)
            checkpoints.save(steps, state, settings.keep)
        if steps >= self._model_steps:
            self._folder.write_files(written.files)
        self._folder.note_code(timesteps=steps, saved_timesteps=steps)
        self._saved_steps, self._saved_at = steps, time.monotonic()

    def _with_replay(self, state: State) -> State:
        return state | {"model": state["model"] | self._replay.state_dict()}

    @contextlib.contextmanager
    def restoring(self, state: State | None, *, late: bool) -> Iterator[None]:
        """Put every part back as it was in a checkpoint, around the start of the callbacks.

        They start on the restored run. What they then set up as if it were new is restored again.
        A `late` block lasts until the first rollout, and `learn` may reset the envs in it.
        """
        if state is None:
            yield
            self._users.started(None)
            return
        self._users.claim()
        self._restore_envs(state, replays=not late)  # first, since envs may draw random numbers
        self._restore_model(state)
        for part in self._others:
            part.load_state_dict(state)
        yield
        self._users.started(state["model"])
        self._evaluation_envs.load_state_dict(state)
        if late or self._config.callbacks:
            self._users.claim()
            self._restore_envs(state, replays=late)
            self._restore_model(state)
        self._users.claim()
        now = self._envs.state_dict() | {"model": self._users.state_dict()}
        now |= self.learn_locals.state_dict()
        self._exactness.conclude(state, now, self._envs.reason)
        self._saved_steps = self._model.num_timesteps
        self._folder.update(timesteps=self._saved_steps, saved_timesteps=self._saved_steps)

    def _restore_envs(self, state: State, *, replays: bool) -> None:
        if replays:
            self._envs.load_state_dict(state)
        else:
            self._envs.load_again(state)

    def _restore_model(self, state: State) -> None:
        try:
            for part in (*self._model_parts, self._replay):
                part.load_state_dict(state["model"])
        except (RuntimeError, ValueError, KeyError) as error:
            raise RequestError(
                f"The checkpoint does not fit the model that the config now builds "
                f"({describe(error)}). Put the env and the networks back as they were."
            ) from None

    def rescue_model(self) -> None:
        """After an env's failure, save the policy if it is sound and later than the saved one."""
        folder, model = self._folder, self._model
        saved = max(folder.record.saved_timesteps, model_timesteps(folder.path))
        if model._n_updates and model.num_timesteps > saved and not folder.extends_finished_run:
            with contextlib.suppress(BerthError):
                check_weights(model)
                folder.write_files(policy_files(model, self._interface.now(ask_envs=False)))

    def on_rollout_start(self, *, already_drawn: bool = False) -> None:
        """Restore gSDE's noise if it is still to be restored.

        `already_drawn` says that checkpoints are saved here, after SB3 has drawn that noise.
        """
        self._rng.restore_noise()
        self._rng.noise_drawn = already_drawn

    def on_rollout_end(self) -> None:
        """Keep the RNG state of an algorithm that draws its candidates before each rollout."""
        if self._config.algo.population_based:
            self._rng.keep_for_checkpoint()


def _state_of(parts: Sequence[Stateful]) -> State:
    return {key: value for part in parts for key, value in part.state_dict().items()}
