"""Keep a value that was written as an interpolation in step with the keys that it follows.

A stored config has such values resolved, as `env.kwargs.level=${seed}` is.
"""

import contextlib
import re
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ..config.fields import is_under, leaves
from ..config.resume_overrides import overridden, with_overrides
from ..config.schema import Values
from ..config.variables import variables_in, with_references
from ..errors import RequestError
from ..stored.journal import find_job
from ..stored.origin import read_origin
from .compose import as_written


def references_in(config: Any) -> Values:
    """Return the dotted keys of a composed config that are interpolations, with their text."""
    written = {key: value for key, value in as_written(config).items() if key != "hydra"}
    return {key: value for key, value in leaves(written) if "${" in str(value)}


def references_of(run: Path) -> Values:
    """Do as `references_in` does for a stored run or job."""
    job = find_job(run)
    found: Values = {}
    for path in (*([job[0] / "multirun.yaml"] if job else ()), run / ".hydra/config.yaml"):
        with contextlib.suppress(OSError, ValueError, yaml.YAMLError):
            found |= references_in(OmegaConf.load(path))
    return found | read_origin(run).references


def untouched(references: Values, changes: Values) -> Values:
    """Leave out the references whose own keys are given values."""
    return {key: text for key, text in references.items() if not is_under(key, changes)}


def with_followers(values: Values, references: Values, changes: Values) -> Values:
    """Apply dotted changes, and work out again every value that follows from them."""
    references = untouched(references, changes)
    changed = with_overrides(values, changes)
    if not (references and changes):
        return changed
    before, after = (OmegaConf.create(overridden(each, references)) for each in (values, changed))
    stored = dict(leaves(values))
    followers: Values = {}
    for key, text in references.items():
        try:
            old, new = (_resolved(config, key) for config in (before, after))
        except OmegaConfBaseException:
            _refuse_if_following(key, str(text), changes)
            continue
        variables = variables_in(stored.get(key))
        old, new = with_references(old, variables), with_references(new, variables)
        if old == stored.get(key) and new != old:  # and so no job's own value has replaced it
            followers[key] = new
    return overridden(changed, followers)


def _refuse_if_following(key: str, text: str, changes: Values) -> None:
    for changed in changes:
        if re.search(rf"\b{re.escape(changed)}\b", text):
            raise RequestError(
                f"{key} depends on the {changed} in a way that cannot be worked out again from a "
                "stored run. Start a new run or a second sweep, and report on both."
            ) from None


def _resolved(config: DictConfig, key: str) -> object:
    value = OmegaConf.select(config, key)
    return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
