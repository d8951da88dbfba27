"""Decide which runs are seeds of one experiment, and which are another's or mere repeats."""

import json
import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from ..config.fields import Mark, is_under
from ..config.schema import Config
from ..config.variables import stays_unresolved
from ..runs.code_version import CodeVersion, code_history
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
    return {k: _spelt(k, v) for k, v in flat(settings) if not is_under(k, _INCIDENTAL)}


def _spelt(key: str, value: object) -> str:
    """The user's own code gets text as text, so for it "007" is not 7."""
    if isinstance(value, str) and stays_unresolved(key) and re.fullmatch(r"[-+.\d_eE]*\d", value):
        return json.dumps(value)
    return _exact(value)


def _versions(runs: Sequence[Run]) -> dict[Run, str]:
    """Name the code that trained each run, and scored it: by its hash, or else its commit."""
    histories = {run: code_history(run.record) for run in runs}
    known = _Versions([version for history in histories.values() for version in history])
    names = {}
    for run in sorted(runs, key=lambda run: str(run.record.get("started"))):
        trial = frozenset(defining(run.settings).items()), _exact(run.settings.get("seed"))
        each = [known.name(version, trial if run.counts else None) for version in histories[run]]
        names[run] = "+".join(dict.fromkeys(filter(None, each)))
    if len({run.scored_with for run in runs} - {None}) > 1:
        for run in runs:
            own = [version.code_hash for version in histories[run]]
            if run.scored_with and [run.scored_with] != own:
                names[run] += f"@{run.scored_with[:_SHOWN_DIGITS]}"
    return names


@dataclass
class _Tree:
    """The files of runs that may all have come from one state of the project."""

    name: str
    files: dict[str, str] = field(default_factory=dict)
    hashes: dict[Hashable, str | None] = field(default_factory=dict)  # by experiment and seed


class _Versions:
    """Gives runs one name for their code as long as no file that two of them used differs.

    Runs may use other files and still have the same code, as when each seed reads its own levels.
    """

    def __init__(self, versions: Sequence[CodeVersion]) -> None:
        # Format 1 has only the hash of the whole project, or only its commit.
        self._whole = [each for each in versions if each.code_hash and each.code_files is None]
        self._trees: list[_Tree] = []

    def name(self, version: CodeVersion, trial: Hashable | None) -> str:
        """Name a version. `trial` is the experiment and the seed, if the run has a score."""
        if version.code_files is None:
            return self._name_whole(version)
        if any(version.snapshot == whole.snapshot for whole in self._whole):
            return str(version.snapshot)[:_SHOWN_DIGITS]
        if not version.code_files and trial is None:  # it may not have got as far as any
            return ""
        for tree in self._trees:
            repeats_alike = tree.hashes.get(trial, version.code_hash) == version.code_hash
            if repeats_alike and version.agrees_with(tree.files):
                break
        else:
            tree = _Tree(str(version.code_hash)[:_SHOWN_DIGITS])
            self._trees.append(tree)
        tree.files |= version.code_files
        if trial:
            tree.hashes[trial] = version.code_hash
        return tree.name

    def _name_whole(self, version: CodeVersion) -> str:
        same = [other for other in self._whole if other.git_commit == version.git_commit]
        hashes = {other.code_hash for other in [o for o in same if not o.git_dirty] or same}
        if digest := version.code_hash or (hashes.pop() if len(hashes) == 1 else None):
            return str(digest)[:_SHOWN_DIGITS]
        return f"commit-{version.git_commit[:_SHOWN_DIGITS]}" if version.git_commit else "unknown"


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
