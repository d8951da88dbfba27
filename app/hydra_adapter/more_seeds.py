"""`resume SWEEP seed=4,5`: add jobs with those seeds to each group of a sweep."""

import contextlib
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ..config.fields import leaves
from ..config.resume_overrides import overridden
from ..config.rules import checked_config
from ..config.schema import Values
from ..config.variables import variables_in, with_references
from ..errors import RequestError
from .compose import as_written
from .sweeps import MAX_JOBS

SEED = re.compile(r"\+*seed=")


@dataclass(frozen=True)
class StoredJob:
    """A job of a sweep that is being resumed."""

    number: int
    overrides: list[str]
    folder: Path
    values: Values
    like: Path  # the job whose Hydra settings it has: itself, unless it is new


def added_jobs(sweep: Path, jobs: Sequence[StoredJob], override: str) -> list[StoredJob]:
    """Make a job for each of the override's seeds that a group does not have yet."""
    groups: dict[frozenset[str], list[StoredJob]] = {}
    for job in jobs:
        groups.setdefault(frozenset(o for o in job.overrides if not SEED.match(o)), []).append(job)
    after = max(job.number for job in jobs) + 1
    numbers = (number for number in itertools.count(after) if not (sweep / str(number)).exists())
    added, seeds = [], _seeds(override, jobs[0].values)
    for group in groups.values():
        configs = {job.number: checked_config(job.values) for job in group}
        has = {config.seed for config in configs.values()}
        # A longer one has been resumed by itself.
        _, _, first = min((configs[job.number].total_timesteps, job.number, job) for job in group)
        references = dict(_references(first, sweep))
        for seed in (seed for seed in seeds if seed not in has):
            overrides = [*(o for o in first.overrides if not SEED.match(o)), f"seed={seed}"]
            values, number = _with_seed(first.values, references, seed), next(numbers)
            added.append(StoredJob(number, overrides, sweep / str(number), values, first.folder))
            if len(jobs) + len(added) > MAX_JOBS:
                raise RequestError(f"A sweep has at most {MAX_JOBS:,} jobs. Add fewer seeds.")
    return added


def _seeds(override: str, values: Values) -> list[int]:
    try:
        parsed = OverridesParser.create().parse_override(override)
        typed = parsed.sweep_iterator() if parsed.is_sweep_override() else [parsed.value()]
        listed = list(itertools.islice(typed, MAX_JOBS + 1))
    except HydraException:
        raise RequestError(
            f"Cannot read {override}. Write seed=4,5 or 'seed=range(4,8)'."
        ) from None
    return list(dict.fromkeys(checked_config(values | {"seed": seed}).seed for seed in listed))


def _references(job: StoredJob, sweep: Path) -> Iterator[tuple[str, Any]]:
    """Yield the keys that were written as interpolations, which the stored config has resolved."""
    for path in (sweep / "multirun.yaml", job.folder / ".hydra/config.yaml"):
        with contextlib.suppress(OSError, ValueError, yaml.YAMLError):
            written = {k: v for k, v in as_written(OmegaConf.load(path)).items() if k != "hydra"}
            yield from ((key, value) for key, value in leaves(written) if "${" in str(value))


def _with_seed(values: Values, references: Values, seed: int) -> Values:
    """Set the seed, and every value that was worked out from it."""
    references = {key: value for key, value in references.items() if key != "seed"}
    unresolved, stored = overridden(values, references), dict(leaves(values))
    before, after = (OmegaConf.create(unresolved | {"seed": s}) for s in (values["seed"], seed))
    changes: Values = {"seed": seed}
    for key, text in references.items():
        try:
            old, new = (_resolved(config, key) for config in (before, after))
        except OmegaConfBaseException:
            if re.search(r"\bseed\b", str(text)):
                raise RequestError(
                    f"{key} depends on the seed in a way that a resume cannot work out again. "
                    "Start a second sweep for the new seeds, and report on both."
                ) from None
            continue
        variables = variables_in(stored.get(key))
        old, new = with_references(old, variables), with_references(new, variables)
        if old == stored.get(key) and new != old:  # and so no job's own value has replaced it
            changes[key] = new
    return overridden(values, changes)


def _resolved(config: Any, key: str) -> object:
    value = OmegaConf.select(config, key)
    return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
