"""Divide a checkpoint among a run's ranks, of which there may now be another number.

A checkpoint is rank 0's. Under `ranks` it has each other rank's, less what they have in common.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..config.schema import Config
from ..state.resizing import Resizing
from ..stored.checkpoints import State, StoredArray
from ..trees import Array

OTHERS = "ranks"
RESHARED = "reshared"  # in the model's part, if the count of ranks has changed
_COMMON = ("interface", "cut_short", "metrics_size")
_COMMON_IN_MODEL = ("parameters", "options", "counters")


def own_part(state: State) -> State:
    """Return what a checkpoint is to hold of any rank but 0."""
    model = {key: part for key, part in state["model"].items() if key not in _COMMON_IN_MODEL}
    return {key: part for key, part in state.items() if key not in _COMMON} | {"model": model}


def by_rank(saved: State, config: Config) -> list[State]:
    """Return the checkpoint as each of the config's ranks is to restore it."""
    first = {key: part for key, part in saved.items() if key != OTHERS}
    states = [first]
    for own in saved.get(OTHERS, ()):
        states.append(first | own | {"model": first["model"] | own["model"]})
    count = config.device.ranks
    if count == len(states):
        return states
    total = len(first["model"]["observations"]["_last_episode_starts"]) * len(states)
    shares = (range(total * rank // count, total * (rank + 1) // count) for rank in range(count))
    return [_reshared(states, envs, total, config) for envs in shares]


def _reshared(states: Sequence[State], envs: range, total: int, config: Config) -> State:
    """Make the state of a rank with these envs. It starts from that which had the first of them."""
    share = total // len(states)
    source = states[envs.start // share]

    def resized(each: Sequence[State]) -> State:
        own = each[envs.start // share]
        return own and own | {"resizing": Resizing(each, share, envs)}

    if config.vecenv.batched:
        batches = [state["envs"][0]["state"] for state in states]
        own = {0: source["envs"][0] | {"state": resized(batches)}}
    else:
        own = {env - envs.start: states[env // share]["envs"][env % share] for env in envs}
    model = source["model"]
    variables = model["variables"].items()
    changes = {
        RESHARED: True,
        "observations": {},
        "sde": None,
        "variables": {name: each for name, each in variables if "lstm_states" not in name},
        "users": resized([state["model"]["users"] for state in states]),
        "replay": model["replay"] and _replay_of(states, envs, share),
    }
    reason = f"it had {len(states)} rank(s) and now has {config.device.ranks}"
    return source | {"envs": own, "model": model | changes, "cut_short": reason}


def _replay_of(states: Sequence[State], envs: range, share: int) -> State:
    """A callback that ends training on one rank leaves that rank's buffer a few steps short."""
    replays = [state["model"]["replay"] for state in states]
    shortest: State = min(replays, key=lambda replay: (replay["full"], replay["pos"]))
    arrays: State = {}
    for name, stored in shortest["arrays"].items():
        shape = stored.shape()
        axis = next((axis for axis in (1, 0) if shape[axis : axis + 1] == (share,)), None)
        pieces = [replay["arrays"][name] for replay in replays]
        arrays[name] = stored if axis is None else _OfSomeEnvs(pieces, shape, axis, envs)
    return shortest | {"arrays": arrays}


@dataclass(frozen=True)
class _OfSomeEnvs:
    """Some envs' part of an array that several ranks have saved. It is read as a `StoredArray`."""

    pieces: Sequence[StoredArray]
    piece_shape: tuple[int, ...]
    axis: int  # of the envs
    envs: range

    def shape(self) -> tuple[int, ...]:
        shape = list(self.piece_shape)
        shape[self.axis] = len(self.envs)
        return tuple(shape)

    def read(self) -> Array:
        share = self.piece_shape[self.axis]
        parts = []
        for rank in range(self.envs.start // share, self.envs[-1] // share + 1):
            wanted = [env % share for env in self.envs if env // share == rank]
            parts.append(self.pieces[rank].read()[: self.piece_shape[0]].take(wanted, self.axis))
        return np.concatenate(parts, self.axis)

    def read_into(self, target: Array) -> None:
        target[: self.shape()[0]] = self.read()
