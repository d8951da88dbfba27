"""See to it that the user's callbacks and algorithm take up the values that a fork has changed."""

import ast
import contextlib
import inspect
import itertools
import logging
import re
import textwrap
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback

from ..config.fields import call
from ..sb3.reach import children
from ..state.keeper import Saved, names_of
from ..state.renewal import is_number, own_code_from
from ..state.users_code import is_library, methods_of

log = logging.getLogger(__name__)

Changes = Mapping[str, tuple[Any, Any]]  # the old and the new value, by dotted key

_IS_UNSET = re.compile(
    r"self\.(\w+) is None|not hasattr\(self, '(\w+)'\)|getattr\(self, '(\w+)', None\) is None"
)
_STARTING = ("_init_callback", "_on_training_start", "init_callback", "on_training_start")


def all_callbacks(callbacks: Sequence[BaseCallback]) -> Iterator[BaseCallback]:
    """Yield each callback, and then those that it holds."""
    for callback in callbacks:
        yield callback
        yield from all_callbacks(children(callback))


class CallbackNames:
    """Each callback's name in a checkpoint, which it keeps when others are added or removed."""

    def __init__(self, callbacks: Sequence[BaseCallback], saved: Mapping[str, Any]) -> None:
        """`saved` is the model's part of the checkpoint that the run goes on from, if any."""
        self.given_others: list[str] = []  # those of the same class as before, with other arguments
        self.added: list[str] = []
        self._callbacks = callbacks
        sizes = [len(list(all_callbacks([each]))) for each in callbacks]
        numbers = itertools.count()
        self.names = [[f"callback {next(numbers)}" for _ in range(size)] for size in sizes]
        earlier = saved.get("callback_names")
        if "callbacks" in saved.get("changed", ()):
            old, new = saved["changed"]["callbacks"]
            self._match(old, new, earlier)
        elif earlier and list(map(len, earlier)) == sizes:
            self.names = earlier

    def by_name(self) -> dict[str, BaseCallback]:
        """Return the callbacks, with any that they have come to hold since they were made."""
        named: dict[str, BaseCallback] = {}
        for callback, names in zip(self._callbacks, self.names, strict=True):
            later = (f"{names[0]}.{number}" for number in itertools.count())
            named |= dict(
                zip(itertools.chain(names, later), all_callbacks([callback]), strict=False)
            )
        return named

    def _match(self, old: list[Any], new: list[Any], earlier: list[list[str]] | None) -> None:
        """Pair the new entries with the old: first those that are the same, and then by class."""
        ours = len(self.names) - len(new)  # any of Berth's own come first
        earlier = earlier or [[f"callback {number}"] for number in range(ours + len(old))]
        unpaired = dict(enumerate(map(call, old), len(earlier) - len(old)))
        wanted = dict(enumerate(map(call, new), ours))
        for length in (2, 1):  # of (class, arguments)
            for place, entry in list(wanted.items()):
                alike = (n for n, other in unpaired.items() if other[:length] == entry[:length])
                before = next((n for n in alike if len(earlier[n]) == len(self.names[place])), None)
                if before is not None:
                    del unpaired[before], wanted[place]
                    self.names[place] = earlier[before]
                    self.given_others += earlier[before] if length == 1 else []
        taken = {name for names in earlier for name in names}
        unused = (name for n in itertools.count() if (name := f"callback {n}") not in taken)
        for place in wanted:
            self.names[place] = [next(unused) for _ in self.names[place]]
            self.added += self.names[place]


def changed_attributes(changes: Changes) -> set[str]:
    """Name the attributes of the model that hold changed values."""
    names = {key.rpartition(".")[2] for key in changes if key.startswith("algo.")}
    return names | {"lr_schedule"} if "learning_rate" in names else names


def worked_out_at_start(
    callback: BaseCallback,
    changes: Changes,
    unchanged: Collection[str],
    progress: Collection[float],
) -> list[str]:
    """Name what a callback has just worked out from changed values, and training never changes.

    `unchanged` are the labels of such attributes. `progress` are the model's numbers that training
    has changed: a copy of one of those is no new value, but a mark of where the run now is.
    """
    code = own_code_from(type(callback), _STARTING)
    if changed_attributes(changes).isdisjoint(name for names in code for name in names.attributes):
        return []
    values, label = vars(callback), type(callback).__name__
    stored = {name for names in code for name in names.stored if name in values}
    constant = (name for name in stored if f"{label}.{name}" in unchanged)
    return [name for name in constant if not (is_number(values[name]) and values[name] in progress)]


def caches_of(kind: type, changes: Changes) -> set[str]:
    """Name the attributes that a class sets only once, when first needed, from a changed value."""
    changed = changed_attributes(changes)
    nodes = [node for tree in _own_methods(kind) for node in ast.walk(tree)] if changed else []
    attributes = (node for node in nodes if isinstance(node, ast.Attribute))
    stores = Counter(node.attr for node in attributes if isinstance(node.ctx, ast.Store))
    caches = set()
    for branch in (node for node in nodes if isinstance(node, ast.If)):
        unset = _IS_UNSET.fullmatch(ast.unparse(branch.test))
        body = (node for statement in branch.body for node in ast.walk(statement))
        named = {node.attr for node in body if isinstance(node, ast.Attribute)}
        if unset and not changed.isdisjoint(named):
            caches |= {name for name in named.intersection(unset.groups()) if stores[name] == 1}
    return caches


def _own_methods(kind: type) -> Iterator[ast.AST]:
    bases = (base for base in kind.__mro__ if not is_library(base.__module__))
    for method in (each for base in bases for each in methods_of(base)):
        if method.__name__ != "__init__":
            with contextlib.suppress(OSError, SyntaxError):  # it has no source to be read
                yield ast.parse(textwrap.dedent(inspect.getsource(method)))


def warn_of_stale_values(roots: Mapping[str, object], saved: Saved, changes: Changes) -> None:
    """Name the numbers that code which reads a changed value has first set during training."""
    changed, doubtful = changed_attributes(changes), []
    for key, root in roots.items():
        change = saved["nodes"].get(key)
        kind = type(root)
        if change is None:
            continue
        methods = own_code_from(kind, set(dir(kind)) - set(_STARTING))
        readers = (names for names in methods if not changed.isdisjoint(names.attributes))
        stored = {name for names in readers for name in names.stored} - changed
        stored -= caches_of(kind, changes)
        later = stored.intersection(change["attributes"]).difference(change.get("first", ()))
        numbers = (name for name in later if isinstance(change["attributes"][name], float))
        doubtful += [f"{kind.__name__}.{name}" for name in sorted(numbers)]
    if doubtful:
        log.warning(
            "%s was set in training, by code that reads %s, and is restored as it was. If it "
            "should follow the new value, work it out in the constructor or at each use.",
            names_of(doubtful),
            " or ".join(sorted(changed - {"lr_schedule"})),
        )
