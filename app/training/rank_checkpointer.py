"""Save a checkpoint that holds every rank's state. All ranks make each call, and rank 0 writes."""

import io
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..ranks.group import Ranks
from ..stored.checkpoints import Bulk, State, read_archive, write_archive
from ..trees import Array
from .checkpointer import Checkpointer, Copy
from .context import RunContext
from .rank_states import OTHERS, own_part


class RankCheckpointer(Checkpointer):
    """Only `save_last_update` and `rescue_model` are rank 0's alone, and ask no other rank."""

    def __init__(self, run: RunContext, *parts: Any) -> None:
        super().__init__(run, *parts)
        assert run.ranks is not None
        self._ranks = run.ranks

    @property
    def saves_alone(self) -> bool:
        """Whether a copy in memory is a whole checkpoint. It has no replay buffers."""
        return not self._has_replay

    def may_hold(self) -> bool:
        return self.saves_alone and super().may_hold()

    def save_last_update(self, *, updating: bool) -> bool:
        if self.saves_alone:
            return super().save_last_update(updating=updating)
        return self._updated_at == self._saved_steps

    def save_held(self) -> None:
        """After another rank has failed, save what all had when they last met."""
        held = self._held
        if self.saves_alone and held and held.timesteps > self._saved_steps:
            self._write(held)

    def _copy(self, cut_short: str | None) -> Copy:
        own = super()._copy(cut_short)
        if own.state is None:
            return own
        ranks = self._ranks
        archive = io.BytesIO()
        if ranks.number:
            write_archive(archive, own_part(own.state))
        sizes = ranks.share(archive.tell())
        if ranks.number:
            ranks.send(np.frombuffer(archive.getbuffer(), np.uint8))
            return own
        archives = (ranks.receive(rank, (sizes[rank],), np.uint8) for rank in range(1, ranks.count))
        others = [read_archive(io.BytesIO(each.data)) for each in archives]
        return replace(own, state=own.state | {OTHERS: others})

    def _write(self, written: Copy) -> None:
        if self._ranks.number == 0:
            super()._write(written)
        elif written.state is not None:
            self._exactness.name_gaps(written.state)
            if self._has_replay:
                replay = self._replay.state_dict()["replay"]
                self._ranks.share(_outline(replay))
                for bulk in replay["arrays"].values():
                    self._ranks.send(bulk.array)

    def _with_replay(self, state: State) -> State:
        """The others' buffers arrive an array at a time, as the file is written."""
        outlines = self._ranks.share(None) if self._has_replay else [None] * self._ranks.count
        others = []
        for rank, own in enumerate(state[OTHERS], 1):
            if replay := outlines[rank]:
                forms = replay["arrays"].items()
                replay["arrays"] = {
                    name: Bulk(_Incoming(self._ranks, rank, *form))  # type: ignore[arg-type]
                    for name, form in forms
                }
            others.append(own | {"model": own["model"] | {"replay": replay}})
        return super()._with_replay(state) | {OTHERS: others}


def _outline(replay: State) -> State:
    arrays = {name: bulk.array for name, bulk in replay["arrays"].items()}
    forms = {name: (array.shape, array.dtype.str) for name, array in arrays.items()}
    return {"pos": int(replay["pos"]), "full": bool(replay["full"]), "arrays": forms}


@dataclass(frozen=True)
class _Incoming:
    """An array that another rank sends once it is asked for."""

    ranks: Ranks
    rank: int
    shape: tuple[int, ...]
    dtype: str

    def __array__(self, *_: object, **__: object) -> Array:
        return self.ranks.receive(self.rank, self.shape, self.dtype)
