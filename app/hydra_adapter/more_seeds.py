"""`resume SWEEP seed=4,5`: add jobs with those seeds to each group of a sweep."""

import itertools
import re
from collections.abc import Sequence
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from ..config.changes import defining_differences
from ..config.rules import checked_config
from ..config.schema import Values
from ..errors import RequestError
from ..stored.origin import ORIGIN, Gift, Inheritance, read_origin
from .references import references_of, with_followers
from .stored_jobs import StoredJob
from .sweeps import MAX_JOBS

SEED = re.compile(r"\+*seed=")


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
        references = references_of(first.folder)
        for seed in (seed for seed in seeds if seed not in has):
            overrides = [*(o for o in first.overrides if not SEED.match(o)), f"seed={seed}"]
            values, number = with_followers(first.values, references, {"seed": seed}), next(numbers)
            folder, gift = sweep / str(number), _gift_like(first, values)
            added.append(StoredJob(number, overrides, folder, values, first.folder, gift))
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


def _gift_like(job: StoredJob, values: Values) -> Gift | None:
    """In a sweep of forks or reruns, a new job starts from what the others did."""
    if not (job.folder / ORIGIN).exists():
        return None
    origin = read_origin(job.folder).varied(defining_differences(job.values, values))
    return Gift(Inheritance.same_as(job.folder), origin)
