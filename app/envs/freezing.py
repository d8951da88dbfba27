"""Load statistics into an env's wrappers, and hold them still."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..state.keeper import value_of
from ..state.users_code import is_transparent
from .layers import STEPPING, UPDATES, named_wrappers
from .moments import Statistics, moments_of


def load_statistics(env: object, statistics: Statistics, frozen: bool) -> None:
    """Give an env's wrappers the statistics of their namesakes, to keep or to go on from."""
    for name, wrapper in named_wrappers(env).items():
        if name not in statistics:
            continue
        saved = statistics[name]
        values = {attribute: value_of(each) for attribute, each in saved["attributes"].items()}
        vars(wrapper).update(values)
        for path, running in moments_of(wrapper).items():
            vars(running).update(copy.deepcopy(saved["moments"].get("/".join(path), {})))
        if frozen:
            _freeze(wrapper, saved["frozen"])


def _freeze(wrapper: object, names: Sequence[str]) -> None:
    if hasattr(type(wrapper), UPDATES):
        setattr(wrapper, UPDATES, False)
    for path, running in moments_of(wrapper).items():
        if path[0] in names:
            vars(running)["update"] = _learn_nothing
    if names and _may_learn_unasked(wrapper):
        values = copy.deepcopy({name: vars(wrapper)[name] for name in names})
        for method in filter(lambda name: hasattr(type(wrapper), name), STEPPING):
            setattr(wrapper, method, Pinned(wrapper, method, values))


def _may_learn_unasked(wrapper: object) -> bool:
    is_stock = is_transparent(wrapper)
    return not (is_stock and hasattr(type(wrapper), UPDATES))


def thaw(env: object, statistics: Statistics) -> None:
    """Let wrappers that `load_statistics` froze learn again."""
    for wrapper in _having(env, statistics):
        if hasattr(type(wrapper), UPDATES):
            setattr(wrapper, UPDATES, True)
        for running in moments_of(wrapper).values():
            vars(running).pop("update", None)
        for method in STEPPING:
            vars(wrapper).pop(method, None)


def _having(env: object, statistics: Statistics) -> Iterator[object]:
    return (wrapper for name, wrapper in named_wrappers(env).items() if name in statistics)


def _learn_nothing(*_: object, **__: object) -> None:
    """Takes the place of a `RunningMeanStd`'s `update`."""


@dataclass
class Pinned:
    """A wrapper's method, after which its statistics are put back as they were."""

    wrapper: object
    method: str
    values: dict[str, object]

    def __call__(self, *arguments: object, **named: object) -> object:
        """Call the method."""
        try:
            return getattr(type(self.wrapper), self.method)(self.wrapper, *arguments, **named)
        finally:
            vars(self.wrapper).update(copy.deepcopy(self.values))
