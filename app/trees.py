"""Map over arrays that are nested in dicts and tuples, as observations are."""

from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]
# An array of NumPy's or torch's, or dicts and tuples of them. Code that takes one works on any.
Tree = Any


def tree_map(function: Callable[..., object], tree: Tree, *others: Tree) -> Tree:
    """Call `function` on each array, and on those that `others` have in the same place."""
    if isinstance(tree, dict):
        return {
            key: tree_map(function, part, *[other[key] for other in others])
            for key, part in tree.items()
        }
    if type(tree) is tuple:
        return tuple(tree_map(function, *parts) for parts in zip(tree, *others, strict=True))
    return function(tree, *others)


def tree_leaves(tree: Tree) -> list[Tree]:
    """List the arrays."""
    if isinstance(tree, dict):
        tree = tuple(tree.values())
    if type(tree) is tuple:
        return [leaf for part in tree for leaf in tree_leaves(part)]
    return [tree]
