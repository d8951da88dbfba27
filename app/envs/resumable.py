"""Save one env for a checkpoint, and bring a fresh one back to where that left it."""

import contextlib
from copy import deepcopy
from dataclasses import replace

import numpy as np

from ..config.suites import is_atari, is_standard, suite_of
from ..state.graph import View
from ..state.keeper import Keeper, Neighbours, differing
from ..state.rebuild import is_same
from ..state.wrappers import layers_of
from ..stored.checkpoints import State
from ..trees import Tree, tree_map
from .api import Env, FirstResults
from .episode_replay import EpisodeRecorder
from .make import EpisodeMeter, GroupSpec
from .state import view_of

_TO_REPLAY = "checkpoint.replay=true would replay the episode's actions into it"
_ENGINES = ("Box2D", "mujoco", "ale_py")


class ResumableEnv:
    """An env is restored from its attributes. Where those are not all, its episode is replayed."""

    def __init__(
        self, index: int, env: Env, meter: EpisodeMeter, spec: GroupSpec, others: Neighbours | None
    ) -> None:
        self._index = index
        self._meter = meter
        self._spec = spec
        self._standard = is_standard(spec.env)
        self._in_suite = bool(suite_of(spec.env.id))
        view = view_of([layer for layer in layers_of(env) if type(layer) is not FirstResults])
        if not spec.in_worker:  # the learner samples this very space, and saves its generator
            view = replace(view, skipped={**view.skipped, id(env.action_space): {"_np_random"}})
        self._bare = type(env.unwrapped).__name__
        reached = spec.reached or not self._standard
        self._keeper = None
        if spec.checkpointed and (reached or spec.env.wrappers or not self._may_replay()):
            self._keeper = Keeper(f"env {index}", lambda: view, others)
        limit = spec.replay_steps if spec.checkpointed else 0
        self.recorder = EpisodeRecorder(env, limit, view if self._keeper else None)
        # Beneath the user's wrappers, whose steps must not be repeated.
        self._inner = None
        if limit and self._in_suite and not self._standard:
            layers = layers_of(meter)
            beneath = {name: layer for name, layer in view.roots.items() if layer in layers}
            self._inner = EpisodeRecorder(meter, limit, View(beneath, skipped=view.skipped))
            meter.recorder = self._inner
        self.recorders = [each for each in (self.recorder, self._inner) if each]

    def save(self) -> State:
        """Return all that a resume needs of the env."""
        state = self._keeper.save() if self._keeper else None
        saved: State = {"state": state, "episode": self.recorder.save(), "end": self._position()}
        saved["inner episode"] = self._inner.save() if self._inner else False
        if state is None:  # nothing else will put the return right
            saved["end"] |= self._return()
        return saved | {"gaps": self._gaps(state)}

    def resume(self, saved: State) -> str | None:
        """Restore the env. Return why it is not back in its episode, if it is not."""
        self.restore(saved)
        state = saved["state"]
        asked = self._spec.replay and not self._standard  # it may have state that none can see
        if not asked and self._is_back(state):
            return None
        reason = self._replay(saved)
        self.restore(saved)
        return None if reason and asked and self._is_back(state) else reason

    def restore(self, saved: State) -> None:
        """Put back the attributes of the env and its wrappers."""
        if self._keeper and saved["state"]:
            self._keeper.restore(saved["state"])

    def _may_replay(self) -> bool:
        return bool(self._spec.replay_steps) and self._spec.replay is not False

    def _is_back(self, state: State | None) -> bool:
        """Say whether the attributes are restored, and are all that the next steps depend on."""
        if not (self._keeper and state and state["checksums"]):
            return False
        if state["unknown"] or state["outside"] or set(state["unsaved"]) - set(state["checksums"]):
            return False
        if set(differing(state, self._keeper.save())).intersection(state["changed"]):
            return False
        for recorder in self.recorders:
            recorder.forget()
        return True

    def _gaps(self, state: State | None) -> State:
        """Name what a checkpoint lacks. A replay makes good what a standard suite's engine has."""
        if state is None:
            return {"unsaved": [], "unknown": [], "covered": []}

        def is_engine(label: str) -> bool:
            edited_model = label == f"{self._bare}.model"  # MuJoCo's, which no step changes
            return self._in_suite and label.startswith(f"{self._bare}.") and not edited_model

        outside = [f"whatever is kept in {place}" for place in state["outside"]]
        if self._in_suite:
            outside = [place for place in outside if not place.endswith(_ENGINES)]
        unsaved = [label for label in state["unsaved"] if not is_engine(label)]
        unknown = [label for label in state["unknown"] if not is_engine(label)]
        covered = [label for label in state["checksums"] if is_engine(label)]
        if self._spec.replay:  # it may make good any of them, and the checksums will tell
            unsaved = [label for label in unsaved if label not in state["checksums"]]
        return {"unsaved": unsaved, "unknown": unknown + outside, "covered": covered}

    def _replay(self, saved: State) -> str | None:
        spec = self._spec
        if is_atari(spec.env.id):
            return "the Atari emulator keeps random state of its own"
        if not self._may_replay():
            setting = "replay is false" if spec.replay_steps else "replay_steps is 0"
            return f"checkpoint.{setting}"
        if spec.replay or self._standard:
            recorder = self.recorder
            episode = saved["episode"]
        elif self._inner and saved["inner episode"] is not False:
            recorder = self._inner
            episode = saved["inner episode"]
        else:
            return f"not all of env {self._index}'s state could be restored ({_TO_REPLAY})"
        if episode is None:
            return (
                f"env {self._index}'s episode was longer than checkpoint.replay_steps, or began "
                "with options that cannot be saved"
            )
        self.recorder.forget()
        with contextlib.suppress(Exception):  # an env that fails here has gone another way
            arrived = recorder.replay(episode, records_itself=recorder is self._inner)
            if arrived and _is_at(saved["end"], self._position() | self._return()):
                return None
        return f"env {self._index} did not repeat its episode"

    def _return(self) -> State:
        return {"return": self._meter.episode_so_far()["r"]}

    def _position(self) -> State:
        """Return how the bare env stands, to check a replay against."""
        return {
            "length": self._meter.episode_so_far()["l"],
            "observation": _numbers(self._meter.latest),
            "random": deepcopy(self.recorder.generator_state()),
        }


def _is_at(saved: State, now: State) -> bool:
    return all(is_same(_listed(saved[part]), _listed(now[part])) for part in saved)


def _listed(value: Tree) -> Tree:
    return tree_map(lambda part: part.tolist() if isinstance(part, np.ndarray) else part, value)


def _numbers(observation: Tree) -> np.ndarray:
    if isinstance(observation, dict | tuple):
        parts = observation.values() if isinstance(observation, dict) else observation
        return np.concatenate([np.zeros(0), *map(_numbers, parts)])
    with contextlib.suppress(TypeError, ValueError):
        return np.array(observation, float).ravel()
    return np.zeros(0)
