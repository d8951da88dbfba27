"""Call callbacks while the data is on the device.

One that looks at `locals`, the normaliser or the model's latest observations finds what SB3 would
give it, and its edits count. One that does not look costs no copy.
"""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..engine.callbacks import LazyLocals
from ..envs.arrays import copy_of, write_row
from ..envs.infos import split_by_env
from ..envs.vector import on_host
from ..jit.transfer import Value, to_host, to_numpy_copy, tree_map
from .device_steps import DeviceSteps, Transition

_OF_THE_STEP = ("new_obs", "rewards", "dones", "infos")
_LAST, _CUT = "terminal_observation", "TimeLimit.truncated"
# The attributes that fall behind while the device leads, and the ways to read them all.
_OF_THE_MODEL = (
    *("_last_obs", "_last_original_obs", "_last_episode_starts"),
    *("ep_info_buffer", "ep_success_buffer", "save", "__reduce_ex__"),
)
_OF_THE_NORMALIZER = ("obs_rms", "ret_rms", "returns", "old_obs", "old_reward", "__reduce_ex__")


class _Watch:
    """Notices the first use of some objects' attributes, by lending each object another class."""

    def __init__(self, watched: Sequence[tuple[object, Sequence[str]]]) -> None:
        self._classes = []
        self._on_use: Callable[[], None]
        for thing, names in watched:
            plain, members = type(thing), {name: self._noticing(name) for name in names}
            self._classes.append((thing, plain, type(plain.__name__, (plain,), members)))

    @contextlib.contextmanager
    def calling(self, on_use: Callable[[], None]) -> Iterator[None]:
        """Call `on_use` before the first use within the block, if there is one."""
        self._on_use = on_use
        for thing, _, watching in self._classes:
            thing.__class__ = watching
        try:
            yield
        finally:
            self._end()

    def _end(self) -> None:
        for thing, plain, _ in self._classes:
            thing.__class__ = plain

    def _noticing(self, name: str) -> property:
        def noticed(thing: object) -> object:
            self._end()
            self._on_use()
            return thing

        return property(
            lambda thing: getattr(noticed(thing), name),
            lambda thing, value: setattr(noticed(thing), name, value),
        )


class DeviceCallbacks:
    """Stands between a collector on the device and the callbacks."""

    def __init__(self, model: Any, steps: DeviceSteps) -> None:
        self._model, self._steps = model, steps
        self._normalizer = model.get_vec_normalize_env()
        others = [(self._normalizer, _OF_THE_NORMALIZER)] if self._normalizer else []
        self._watch = _Watch([(model, _OF_THE_MODEL), *others])

    def between_steps(self, method: Callable[[], None]) -> None:
        """Call `on_rollout_start` or `on_rollout_end`."""
        with self._watch.calling(self._steps.synchronise):
            method()

    def on_step(
        self, callback: BaseCallback, transition: Transition, arrays: dict[str, Tensor], **rest: Any
    ) -> tuple[Transition, dict[str, Tensor]] | None:
        """Return the step and the `arrays` as the callback leaves them, or None to stop."""
        shown: dict[str, Any] = {}
        lasts: list[Value] = []
        during = True  # for it may also read its locals later, as at the end of the rollout

        def show() -> dict[str, Any]:
            shown.update(self._as_sb3s(transition, during))
            shown.update({name: to_numpy_copy(tensor) for name, tensor in arrays.items()})
            lasts.extend(copy.deepcopy(info.get(_LAST)) for info in shown["infos"])
            return shown

        names = callback.locals
        assert isinstance(names, LazyLocals)
        names.update(rest, env=self._model.env, callback=callback)
        names.offer((*_OF_THE_STEP, *arrays), show)
        with self._watch.calling(names.fill):
            goes_on = callback.on_step()
        during = False
        if not shown:
            return (transition, arrays) if goes_on else None
        self._steps.take_over()
        if not goes_on:
            return None
        self._model._update_info_buffer(shown["infos"], shown["dones"])
        edited = {name: self._steps.uploaded(shown[name]) for name in arrays}
        return self._edited(transition, shown, lasts), edited

    def _as_sb3s(self, transition: Transition, during: bool) -> dict[str, Any]:
        """Return a step as SB3's `VecEnv` would have, under the names of SB3's locals."""
        steps, raw, dones = self._steps, transition.raw, to_numpy_copy(transition.dones)
        steps.synchronise(transition if during else None)
        infos = split_by_env(on_host(steps.plain_info(raw.info)), len(dones))
        last = steps.normalizer.observations(raw.before if raw.last is None else raw.last)
        last, episodes = tree_map(to_host, last), steps.latest_episodes()
        for index, cut in enumerate(to_host(transition.timeouts).tolist()):
            for key in ("final_obs", "episode"):
                infos[index].pop(key, None)
            final = infos[index].pop("final_info", None)
            if dones[index]:
                infos[index] = dict(final if isinstance(final, dict) and final else infos[index])
                infos[index] |= {_LAST: copy_of(last, index), "episode": episodes[index]}
            infos[index][_CUT] = cut
        seen, rewards = (
            tree_map(to_numpy_copy, transition.observations),
            to_numpy_copy(transition.rewards),
        )
        return {"new_obs": seen, "rewards": rewards, "dones": dones, "infos": infos}

    def _edited(self, transition: Transition, shown: dict[str, Any], lasts: Any) -> Transition:
        upload, infos, raw = self._steps.uploaded, shown["infos"], transition.raw
        cuts = [bool(info.get(_CUT)) and info.get(_LAST) is not None for info in infos]
        if not all(map(_same, lasts, (info.get(_LAST) for info in infos))):
            last = copy_of(shown["new_obs"])
            for index in (i for i, info in enumerate(infos) if info.get(_LAST) is not None):
                write_row(last, index, infos[index][_LAST])
            last = self._normalizer.unnormalize_obs(last) if self._normalizer else last
            raw = raw._replace(last=upload(tree_map(np.float32, last)))
        seen, rewards, dones = (upload(shown[name]) for name in ("new_obs", "rewards", "dones"))
        return Transition(raw, seen, rewards, dones, upload(np.array(cuts)) & dones)


def _same(first: Value | None, second: Value | None) -> bool:
    return first is second or all(map(np.array_equal, tree_leaves(first), tree_leaves(second)))
