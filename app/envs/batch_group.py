"""What an `EnvGroup` does whose envs are one batch, whichever library that is from."""

import logging
import time
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from ..errors import BerthError
from ..state.keeper import Keeper
from ..stored.checkpoints import State
from .arrays import BadValue, StepArrays, check_finite
from .failures import Phase, explain_failure
from .make import GroupSpec
from .state import view_of_batch

log = logging.getLogger(__name__)

# The attributes by which the learner asks a batch about itself.
SIMULATES = "berth_simulates"
ALL_MASKS = "berth_all_action_masks"
SPENDS_RESET_STEPS = "berth_spends_reset_steps"


class BatchGroup:
    """It counts episodes, checks results, and has its part of a checkpoint all under index 0."""

    def __init__(self, spec: GroupSpec, n_envs: int) -> None:
        self.returns = np.zeros(n_envs)  # of the current episodes
        self.lengths = np.zeros(n_envs, int)
        self._spec = spec
        self._indices = range(n_envs)
        self._steps = 0
        self._started = time.time()
        self._keeper: Keeper | None = None

    def attach(self, arrays: StepArrays) -> None:
        """Set the arrays that results are written into."""
        self._arrays = arrays
        self._probes = arrays.finite_probes(slice(None))

    def episode_so_far(self, index: int) -> dict[str, float]:
        """Return an env's current return, length and time, under the keys of SB3's `Monitor`."""
        total = round(float(self.returns[index]), 6)
        elapsed = round(time.time() - self._started, 6)
        return {"r": total, "l": int(self.lengths[index]), "t": elapsed}

    def failure(self, error: Exception, index: int, phase: Phase) -> BerthError:
        """Return the error to show the user for an exception from env `index`."""
        step = int(self.lengths[index])
        return explain_failure(error, self._spec, index, phase, step, first=not self._steps)

    def save(self, indices: Iterable[int]) -> dict[int, State]:
        """Return the state that outlasts the envs' episodes."""
        state = self._keeper.save() if self._keeper else None
        unsaved = state["unsaved"] if state else []
        gaps = {"unsaved": unsaved, "unknown": [], "covered": []}
        return {0: {"state": state, "gaps": gaps, "generators": None}}

    def resume(self, saved: Mapping[int, State]) -> dict[int, str | None]:
        """Restore that state. One env of a batch cannot be replayed alone."""
        self.restore(saved)
        return {0: f"vecenv={self._spec.vecenv} cannot replay single envs"}

    def restore(self, saved: Mapping[int, State]) -> dict[int, None]:
        """Put back what `save` returned."""
        if self._keeper and saved[0]["state"]:
            self._keeper.restore(saved[0]["state"])
        return {0: None}

    def close(self) -> None:
        """Close the batch. A failure is logged, so that it does not spoil a finished run."""
        try:
            self._close()
        except Exception as error:
            log.warning("%s", self.failure(error, 0, Phase.CLOSE))

    def _close(self) -> None:
        raise NotImplementedError

    def _keep(self, layers: Sequence[object]) -> None:
        self._keeper = Keeper("the envs", view_of_batch(layers))

    def _check_finite(self) -> None:
        arrays = self._arrays
        if any(dot(zeros) for dot, zeros in self._probes) or not np.isfinite(arrays.rewards).all():
            for index in self._indices:
                try:
                    check_finite(arrays.observations, index, "an observation")
                    check_finite(arrays.rewards, index, "a reward")
                except BadValue as error:
                    raise self.failure(error, index, Phase.STEP) from None
