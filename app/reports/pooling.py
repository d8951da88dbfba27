"""Decide which runs are seeds of one experiment, and which are another's or mere repeats."""

import json
import re
from collections import defaultdict
from collections.abc import Sequence

from ..config.fields import Mark, is_under
from ..config.schema import Config
from ..runs.folder import CodeVersion, code_history
from .reading import Run, flat, listed

Settings = dict[str, str]
# Beside the config's keys: what else makes runs another experiment, unless they are merged.
CODE, ENVS = "code", "envs"
_SHOWN_DIGITS = 8
_INCIDENTAL = Config.keys_with(Mark.INCIDENTAL)


def pool(runs: Sequence[Run], merge: bool, notices: list[str]) -> list[tuple[Settings, list[Run]]]:
    """Group the runs by their settings, and mark those that repeat a seed as duplicates."""
    versions = _versions(runs)
    names = {name for name in versions.values() if name}
    pools = {run.settings.get("vecenv.name") == "envpool" for run in runs}
    if len(names) > 1 or len(pools) > 1:
        count = len({version for name in names for version in re.split("[+@]", name)})
        causes = [f"{count} versions of your code"] if len(names) > 1 else []
        causes += ["both EnvPool's and Gymnasium's envs"] if len(pools) > 1 else []
        outcome = "--merge pools them" if merge else "They are kept apart; --merge would pool them"
        notices.append(f"These runs used {' and '.join(causes)}. {outcome}.")
    groups: dict[frozenset[tuple[str, str]], list[Run]] = defaultdict(list)
    first_code: dict[frozenset[tuple[str, str]], str] = {}
    for run in sorted(runs, key=lambda run: not versions[run]):
        settings = defining(run.settings)
        if not merge and len(pools) > 1:
            settings[ENVS] = (
                "EnvPool" if run.settings.get("vecenv.name") == "envpool" else "Gymnasium"
            )
        if not merge and len(names) > 1:  # a job that has not begun goes with the others
            code = first_code.setdefault(frozenset(settings.items()), versions[run] or "unknown")
            settings[CODE] = versions[run] or code
        groups[frozenset(settings.items())].append(run)
    if repeats := [run for group in groups.values() for run in _repeats(group)]:
        notices.append(
            "The same seed of the same config counts only once, so these duplicates are left out: "
            f"{listed(repeats)}."
        )
    for run in repeats:
        run.status = "duplicate"
    place = {run: number for number, run in enumerate(runs)}
    return [
        (dict(sorted(key)), sorted(group, key=place.__getitem__)) for key, group in groups.items()
    ]


def defining(settings: dict[str, object]) -> Settings:
    """Keep the settings that define an experiment, each spelt in one way."""
    return {k: _exact(v) for k, v in flat(settings) if not is_under(k, _INCIDENTAL)}


def _versions(runs: Sequence[Run]) -> dict[Run, str]:
    """Name the code that trained each run, and scored it: by its hash, or else its commit."""
    histories = {run: code_history(run.record) for run in runs}
    hashed = {version for history in histories.values() for version in history if version.code_hash}

    def name(version: CodeVersion) -> str:
        # A run of the first release has no hash. It takes the one that its commit stands for.
        same = {other for other in hashed if other.git_commit == version.git_commit}
        hashes = {other.code_hash for other in {o for o in same if not o.git_dirty} or same}
        if digest := version.code_hash or (hashes.pop() if len(hashes) == 1 else None):
            return str(digest)[:_SHOWN_DIGITS]
        return (
            f"commit-{str(version.git_commit)[:_SHOWN_DIGITS]}" if version.git_commit else "unknown"
        )

    names = {run: "+".join(dict.fromkeys(map(name, each))) for run, each in histories.items()}
    if len({run.scored_with for run in runs} - {None}) > 1:
        for run in runs:
            if run.scored_with and (scorer := run.scored_with[:_SHOWN_DIGITS]) != names[run]:
                names[run] += f"@{scorer}"
    return names


def _repeats(group: Sequence[Run]) -> list[Run]:
    """Of the finished runs with one seed, all but the one that was started first."""
    seeds, repeats = set(), []
    for run in sorted(group, key=lambda run: str(run.record.get("started"))):
        if run.counts and "seed" in run.settings:
            seed = _exact(run.settings["seed"])
            repeats += [run] if seed in seeds else []
            seeds.add(seed)
    return repeats


def _exact(value: object) -> str:
    """Spell a setting so that 1e5, 100000 and "100000" come out the same."""
    try:
        return repr(float(str(value))).removesuffix(".0")
    except ValueError:
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
