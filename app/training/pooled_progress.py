"""Make common to all ranks what each has gathered in a rollout: episodes, metrics and moments."""

from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np
import torch

from ..envs.moments import moments_of
from ..envs.protocols import Pool
from ..ranks.group import Ranks
from ..sb3.saving import plain_metrics
from ..state.wrappers import layers_of
from ..stored.checkpoints import State
from ..trees import Array

_BUFFERS = ("ep_info_buffer", "ep_success_buffer")
_AVERAGED = ("train/", "rollout/extra_reward")


class _Recent(deque[Any]):
    """SB3's recent episodes, which also lists those that have been added since the ranks met."""

    def __init__(self, entries: Iterable[Any], most: int | None, clock: Callable[[], int]) -> None:
        super().__init__(entries, most)
        self.added: deque[tuple[int, Any]] = deque(maxlen=most)  # each with its timestep
        self._clock = clock

    def append(self, entry: Any) -> None:
        self.added.append((self._clock(), entry))
        super().append(entry)

    def extend(self, entries: Iterable[Any]) -> None:
        for entry in entries:
            self.append(entry)

    def replace_added(self, of_each_rank: Sequence[Sequence[tuple[int, Any]]]) -> None:
        """Put every rank's in the place of its own. Of one timestep's, the ranks take turns."""
        for _ in range(min(len(self.added), len(self))):
            self.pop()
        self.added.clear()
        placed = [
            (timestep, place - len(added), rank, entry)
            for rank, added in enumerate(of_each_rank)
            for place, (timestep, entry) in enumerate(added)
        ]
        super().extend(entry for *_, entry in sorted(placed))

    def copy(self) -> deque[Any]:  # type: ignore[override]
        return deque(self, self.maxlen)

    __copy__ = copy  # type: ignore[assignment]

    def __reduce__(self) -> Any:
        return deque, (list(self), self.maxlen)


class PooledLogs:
    """Gives every rank all the ranks' episodes, and the means of their updates' metrics."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._episodes = model._episode_num
        self._buffers()

    def note(self, more: Iterable[str]) -> State:
        """Return what this rank has to add. `more` are further metrics that are to be averaged."""
        episodes, successes = (buffer.added for buffer in self._buffers())
        logged = self._model.logger.name_to_value
        names = [*(name for name in logged if str(name).startswith(_AVERAGED)), *more]
        return {
            "episodes": [(at, plain_metrics(e)) for at, e in episodes if isinstance(e, Mapping)],
            "successes": [(at, float(success)) for at, success in successes],
            "ended": self._model._episode_num - self._episodes,
            "metrics": plain_metrics({name: logged[name] for name in names}),
        }

    def merge(self, notes: Sequence[State]) -> range:
        """Take in every rank's note. Return the numbers of the off-policy episodes that ended."""
        model = self._model
        for buffer, key in zip(self._buffers(), ("episodes", "successes"), strict=True):
            buffer.replace_added([note[key] for note in notes])
        for name in dict.fromkeys(name for note in notes for name in note["metrics"]):
            values = [note["metrics"][name] for note in notes if name in note["metrics"]]
            if len(set(values)) > 1 or len(values) < len(notes):
                model.logger.record(name, fmean(values))
        before = self._episodes
        self._episodes = model._episode_num = before + sum(note["ended"] for note in notes)
        return range(before + 1, self._episodes + 1)

    def _buffers(self) -> list[_Recent]:
        model = self._model
        for name in _BUFFERS:
            if not isinstance(buffer := getattr(model, name), _Recent):
                setattr(model, name, _Recent(buffer, buffer.maxlen, lambda: model.num_timesteps))
        return [getattr(model, name) for name in _BUFFERS]


class PooledMoments:
    """Keeps alike the running moments of the wrappers that see all of a rank's envs.

    It pools what each rank has added since the last time, since they have the rest in common.
    """

    def __init__(self, model: Any, pool: Pool, ranks: Ranks) -> None:
        batch = pool.batch()
        self._layers = [*layers_of(model.env, "venv"), *(layers_of(batch.vector) if batch else ())]
        self._ranks = ranks
        self._common = self._read()

    def pool(self) -> None:
        """Give every rank the moments of all that the ranks have seen. It takes one collective."""
        now = self._read()
        if not now:
            return
        bases = [self._base_of(key, moments) for key, moments in now.items()]
        changes = [_change(*pair) for pair in zip(bases, now.values(), strict=True)]
        total = torch.from_numpy(np.concatenate([change.ravel() for change in changes]))
        self._ranks.add_up(total)
        sums = np.split(total.numpy(), np.cumsum([change.size for change in changes])[:-1])
        for running, base, change in zip(self._find().values(), bases, sums, strict=True):
            _write(running, _changed(base, change.reshape(base.shape)))
        self._common = self._read()

    def take_rank_0s(self) -> None:
        """Make them alike without pooling, as after a restore."""
        for running, own in zip(self._find().values(), self._read().values(), strict=True):
            _write(running, self._ranks.from_rank_0(torch.from_numpy(own)).numpy())
        self._common = self._read()

    def _base_of(self, key: object, now: Array) -> Array:
        """A callback may have started the moments anew."""
        base = self._common.get(key)
        if base is None or base.shape != now.shape or base[0, 0] > now[0, 0]:
            return np.zeros_like(now)
        return base

    def _find(self) -> dict[object, Any]:
        return {
            (place, path): running
            for place, layer in enumerate(self._layers)
            for path, running in moments_of(layer).items()
            if isinstance(running.mean, np.ndarray | np.floating)
        }

    def _read(self) -> dict[object, Array]:
        """Return each one's count, mean and variance as the rows of an array."""
        return {
            key: np.array(np.broadcast_arrays(*map(np.ravel, (r.count, r.mean, r.var))), float)
            for key, r in self._find().items()
        }


def _change(base: Array, now: Array) -> Array:
    """Return the count of the new samples, and their sums and squares about the earlier mean."""
    shift = now[1] - base[1]
    squares = now[0] * (now[2] + shift**2) - base[0] * base[2]
    return np.array([now[0] - base[0], now[0] * shift, squares])


def _changed(base: Array, change: Array) -> Array:
    if not change[0, 0]:
        return base
    count = base[0] + change[0]
    shift = change[1] / count
    variance = (base[0] * base[2] + change[2]) / count - shift**2
    return np.array([count, base[1] + shift, variance.clip(0)])


def _write(running: Any, moments: Array) -> None:
    if moments[0, 0]:
        running.count = float(moments[0, 0])
        running.mean = moments[1].reshape(running.mean.shape).astype(running.mean.dtype)
        running.var = moments[2].reshape(running.mean.shape).astype(running.mean.dtype)
