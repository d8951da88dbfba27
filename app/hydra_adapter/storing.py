"""Resolve a composed config into the form that is stored, with no secret's text in it."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.resolvers import oc

from ..config.schema import Values
from ..config.variables import stays_unresolved, with_references
from .compose import resolved


def to_store(node: DictConfig, keys: Iterable[str] | None = None) -> Values:
    """Do as `resolved` does, but leave as references the variables that are not to be stored."""
    values = resolved(node, keys)
    return {key: _referring(node, key, key, value) for key, value in values.items()}


def _referring(parent: Any, name: Any, key: str, value: Any) -> Any:
    """Resolve each interpolation under a key once more, to learn which variables it reads."""
    node = parent._get_node(name)
    if "${" not in str(node._value()):
        return value
    if node._is_interpolation() and stays_unresolved(key):
        with _noting_variables() as read:
            as_resolved = parent[name]
            if OmegaConf.is_config(as_resolved):
                OmegaConf.to_container(as_resolved, resolve=True)
        return with_references(value, read)
    if node._is_interpolation() and not isinstance(value, dict):
        return value
    if isinstance(value, dict) and OmegaConf.is_config(inner := parent[name]):
        return {k: _referring(inner, k, f"{key}.{k}", part) for k, part in value.items()}
    if isinstance(value, list):
        return [_referring(node, n, f"{key}.{n}", part) for n, part in enumerate(value)]
    return value


@contextlib.contextmanager
def _noting_variables() -> Iterator[dict[str, str]]:
    read: dict[str, str] = {}

    def env(name: str, *default: Any) -> Any:
        if name in os.environ:
            read[name] = os.environ[name]
        return oc.env(name, *default)

    OmegaConf.register_new_resolver("oc.env", env, replace=True)
    try:
        yield read
    finally:
        OmegaConf.register_new_resolver("oc.env", oc.env, replace=True)
