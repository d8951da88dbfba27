"""Save and restore checkpoints. `Checkpointer.__init__` lists everything that one holds."""

import contextlib
import logging
import time
from collections.abc import Iterator, Sequence
from typing import Protocol

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback

from ..algorithms.accelerated import synchronise
from ..algorithms.saving import policy_files
from ..devices.learner_setup import LearnerSetup
from ..errors import BerthError, RequestError, describe
from ..runs.checkpoints import Checkpoints, State
from ..runs.run_status import model_timesteps
from .exactness import EnvEpisodes, Exactness, unsaved_states
from .health import check_weights
from .model_state import Logs, Networks, Progress, ReplayBuffer, RngState, Wrappers
from .run import RunContext
from .user_state import UsersObjects

log = logging.getLogger(__name__)

_AUTO_STEPS = 100_000
# Unless a number of steps was asked for, saving may take one part in this many of the time.
_BUDGET = 50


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
        callbacks: Sequence[BaseCallback],
        others: Sequence[Stateful],
    ) -> None:
        """`others` are the periodic evaluation and the metrics file."""
        self._config, self._folder, self._model = run.config, run.folder, model
        self._rng = RngState(model)
        self._episodes = EnvEpisodes(run.config, run.pool)
        users = UsersObjects(run.config, model, callbacks)
        kinds = (Networks, Progress, Wrappers, Logs, ReplayBuffer)
        self._model_parts: list[Stateful] = [users, *(kind(model) for kind in kinds), self._rng]
        self._others = others
        self._exactness = Exactness(run, setup, model, self._episodes, users)
        self._warned: set[str] = set()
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
        start, steps = time.monotonic(), self._model.num_timesteps
        synchronise(self._model)
        check_weights(self._model)
        if self._config.checkpoint.every != 0:
            self._rng.noise_drawn &= not last
            state = {"model": _state_of(self._model_parts), "mid_step": mid_step}
            state |= _state_of([self._episodes, *self._others, self._exactness])
            for problem in set(unsaved_states(state)) - self._warned:
                self._warned.add(problem)
                log.warning("%s. Checkpoints leave it out, so a resume will not be exact.", problem)
            Checkpoints(self._folder.path).save(steps, state, self._config.checkpoint.keep)
        if steps >= self._model_steps:
            self._folder.write_files(policy_files(self._model))
        self._folder.update(timesteps=steps, saved_timesteps=steps)
        self._saved_steps, self._saved_at = steps, time.monotonic()
        self._cost = self._saved_at - start
        log.debug("Saved at %s steps in %.3f s", f"{steps:,}", self._cost)

    @contextlib.contextmanager
    def restoring(self, state: State | None) -> Iterator[None]:
        """Put every part back as it was in a checkpoint, around the start of the callbacks.

        They start on the restored run. What they then set up as if it were new is restored again.
        """
        if state is None:
            yield
            return
        self._episodes.load_state_dict(state)  # first, since envs may draw random numbers
        self._restore_model(state)
        for part in self._others:
            part.load_state_dict(state)
        yield
        if self._config.callbacks:
            self._episodes.load_env_states(state)
            self._restore_model(state)
        self._exactness.load_state_dict(state)
        self._saved_steps = self._model.num_timesteps
        self._folder.update(timesteps=self._saved_steps, saved_timesteps=self._saved_steps)

    def _restore_model(self, state: State) -> None:
        try:
            for part in self._model_parts:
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
                folder.write_files(policy_files(model))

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
