"""Fit what several ranks' `Keeper`s have saved to one that has another share of the envs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from .graph import Node
from .renewal import Saved, links_in


@dataclass(frozen=True)
class Resizing:
    """An array with a row for each env gets its new envs' rows. Such a list starts anew.

    Those have as many rows as a rank had envs, where the objects as they are now have as many as
    this one has.
    """

    each: Sequence[Saved]  # by the rank that saved it
    share: int  # how many envs each had
    envs: range  # this one's, among them all

    def applied_to(self, saved: Saved, made: Mapping[str, Node], state_dicts: Saved) -> Saved:
        """`made` has the objects as they have now been made, and `state_dicts` are theirs now."""
        now = {key: vars(node) for key, node in made.items()}
        nodes = self._fitted(saved["nodes"], [each["nodes"] for each in self.each], now)
        copies = {
            root: self._fitted(
                copy,
                [each["state_dicts"].get(root, {}) for each in self.each],
                state_dicts.get(root, {}),
            )
            for root, copy in saved["state_dicts"].items()
        }
        return saved | {"nodes": nodes, "state_dicts": copies}

    def _fitted(self, nodes: Saved, of_each: Sequence[Saved], now: Saved) -> Saved:
        counterparts = {key: now.get(key) for key in nodes}
        for key in nodes.keys() & now.keys():
            for name, value in nodes[key]["attributes"].items():
                links = zip(
                    links_in(value), links_in(now[key]["attributes"].get(name)), strict=False
                )
                counterparts.update((own, now.get(other)) for own, other in links)
        fitted = {}
        for key, node in nodes.items():
            if not self._is_of_envs(node, counterparts[key]):
                fitted[key] = node
            elif joined := self._joined(node, [each.get(key) for each in of_each]):
                fitted[key] = joined
        return fitted

    def _is_of_envs(self, node: Saved, counterpart: Saved | None) -> bool:
        """With no counterpart, as for what a first reset makes, the count of rows must decide."""
        if _rows_of(node) != self.share:
            return False
        return _rows_of(counterpart) == len(self.envs) if counterpart else node["kind"] != "list"

    def _joined(self, node: Saved, of_each: Sequence[Saved | None]) -> Saved | None:
        rows = []
        for other in of_each:
            is_alike = other and all(
                other[part] == node[part] for part in ("kind", "label", "form")
            )
            if not (other and is_alike) or other["data"] is None:
                return None
            rows.append(other["data"].reshape(self.share, -1))
        (_, *row), *rest = node["form"]
        form = (len(self.envs), *row), *rest
        data = np.concatenate(rows)[self.envs.start : self.envs.stop].ravel()
        return node | {"form": form, "data": data, "checksum": -1}


def _rows_of(node: Saved) -> int | None:
    if node["kind"] in ("array", "tensor"):
        return next(iter(node["form"][0]), None)
    return len(node["items"]) if node["kind"] == "list" else None
