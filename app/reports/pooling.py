"""Decide which runs are seeds of one experiment, and which are another's or mere repeats."""

import re
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..config.spelling import Settings, defining, spelt
from ..stored.code_version import CodeVersion, code_history, digest_of
from .labels import CODE, ENVS, FORKED, TRAINED
from .lengths import by_length, correct_totals, failed_extensions
from .run import ReportedRun, listed

_SHOWN_DIGITS = 8
_RANKS = "device.count"


def pool(
    runs: Sequence[ReportedRun], merge: bool, notices: list[str]
) -> list[tuple[Settings, list[ReportedRun]]]:
    """Group the runs by their settings, code and length, and mark those that repeat a seed."""
    correct_totals(runs, notices)
    runs = [*runs, *failed_extensions(runs)]
    place = {run: number for number, run in enumerate(runs)}
    pooled = []
    shorter = []
    for settings, alike in _by_settings(runs, merge, notices):
        alike.sort(key=place.__getitem__)
        _mark_reruns(alike)
        parts = by_length(alike)
        shorter += [run for length, part in parts.items() if length is not None for run in part]
        if merge:
            parts = {None: alike}
        for length, part in parts.items():
            _mark_duplicates(part)
            trained = {} if length is None else {TRAINED: str(length)}
            pooled.append((settings | trained, part))
    if shorter:
        notices.append(
            "These ended at fewer timesteps than other seeds of their config, as when a callback "
            f"stops a run: {listed(shorter)}. {_merging(merge)}."
        )
    if siblings := [run for run in runs if run.status == "duplicate" and _forks(run)]:
        notices.append(
            "Forks of one run are not independent seeds, so only the first with the same values "
            f"counts, and these are left out: {listed(siblings)}."
        )
    if repeats := [run for run in runs if run.status == "duplicate" and not _forks(run)]:
        notices.append(
            "The same seed of the same config counts only once, so these duplicates are left out: "
            f"{listed(repeats)}."
        )
    if replaced := [run for run in runs if run.outcome == "rerun"]:
        notices.append(
            f"These have no score, and another run of their seed counts: {listed(replaced)}."
        )
    return pooled


def _merging(merge: bool) -> str:
    return "--merge pools them" if merge else "They are kept apart; --merge would pool them"


def _by_settings(
    runs: Sequence[ReportedRun], merge: bool, notices: list[str]
) -> list[tuple[Settings, list[ReportedRun]]]:
    versions = _versions(runs)
    names = {name for name in versions.values() if name}
    pools = {run.settings.get("vecenv.name") == "envpool" for run in runs}
    if len(names) > 1 or len(pools) > 1:
        count = len({version for name in names for version in re.split("[+@]", name)})
        causes = [f"{count} versions of your code"] if len(names) > 1 else []
        causes += ["both EnvPool's and Gymnasium's envs"] if len(pools) > 1 else []
        notices.append(f"These runs used {' and '.join(causes)}. {_merging(merge)}.")
    groups: dict[frozenset[tuple[str, str]], list[ReportedRun]] = defaultdict(list)
    first_code: dict[frozenset[tuple[str, str]], str] = {}
    for run in sorted(runs, key=lambda run: not versions[run]):
        settings = defining(run.settings)
        if forks := _forks(run):
            settings[FORKED] = _descent(forks)
        if not merge and len(pools) > 1:
            settings[ENVS] = (
                "EnvPool" if run.settings.get("vecenv.name") == "envpool" else "Gymnasium"
            )
        if not merge and len(names) > 1:  # a job that has not begun goes with the others
            code = first_code.setdefault(frozenset(settings.items()), versions[run] or "unknown")
            settings[CODE] = versions[run] or code
        groups[frozenset(settings.items())].append(run)
    found = [(dict(sorted(key)), group) for key, group in groups.items()]
    return found if merge else [part for each in found for part in _by_ranks(*each)]


def _by_ranks(
    settings: Settings, runs: list[ReportedRun]
) -> list[tuple[Settings, list[ReportedRun]]]:
    """Any count of ranks is the same experiment, unless one seed was scored at several."""
    scored = _by_seed([run for run in runs if run.counts])
    if all(len(set(map(_ranks_of, same))) == 1 for same in scored):
        return [(settings, runs)]
    return [
        (settings | {_RANKS: str(count)}, [run for run in runs if _ranks_of(run) == count])
        for count in sorted(set(map(_ranks_of, runs)))
    ]


def _ranks_of(run: ReportedRun) -> int:
    count = str(run.settings.get(_RANKS))
    return int(count) if count.isdigit() else str(run.settings.get("device.spec")).count(",") + 1


def _versions(runs: Sequence[ReportedRun]) -> dict[ReportedRun, str]:
    """Name the code that trained each run, and scored it: by its hash, or else its commit."""
    histories = {run: code_history(run.record) for run in runs}
    known = _Versions([version for history in histories.values() for version in history])
    names = {}
    for run in sorted(runs, key=lambda run: str(run.record.get("started"))):
        trial = frozenset(defining(run.settings).items()), spelt("seed", run.settings.get("seed"))
        each = [known.name(version, trial if run.counts else None) for version in histories[run]]
        names[run] = "+".join(dict.fromkeys(filter(None, each)))
    if len({run.scored_with for run in runs} - {None}) > 1:
        return _with_evaluators(names, histories)
    return names


def _with_evaluators(
    names: Mapping[ReportedRun, str], histories: Mapping[ReportedRun, Sequence[CodeVersion]]
) -> dict[ReportedRun, str]:
    """Add the code that scored each run. One that has no score stays with its other seeds."""
    longer = {}
    of_the_seeds: dict[Hashable, str] = {}
    for run in sorted(names, key=lambda run: run.scored_with is None):
        name = names[run]
        experiment = frozenset(defining(run.settings).items()), name
        if run.scored_with is None:
            longer[run] = of_the_seeds.get(experiment, name)
            continue
        if [run.scored_with] != [version.code_hash for version in histories[run]]:
            name += f"@{run.scored_with[:_SHOWN_DIGITS]}"
        longer[run] = name
        of_the_seeds.setdefault(experiment, name)
    return longer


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


def _mark_reruns(runs: Sequence[ReportedRun]) -> None:
    """Count each seed once. Its failure stands until another run of that seed has a score."""

    def precedence(run: ReportedRun) -> tuple[bool, bool, bool]:
        return not run.counts, not run.failed, not run.lost

    for same in _by_seed(runs):
        same.sort(key=precedence)
        for run in same[1:]:
            run.rerun = not run.counts


def _mark_duplicates(runs: Sequence[ReportedRun]) -> None:
    """Of the scored runs with one seed, only the one that was started first counts."""
    for same in _by_seed([run for run in runs if run.counts]):
        for run in same[1:]:
            run.status = "duplicate"


def _by_seed(runs: Sequence[ReportedRun]) -> list[list[ReportedRun]]:
    """The runs of each seed, in the order in which they were started."""
    found = defaultdict(list)
    for run in sorted(runs, key=lambda run: str(run.record.get("started"))):
        if "seed" in run.settings:
            found[_seed(run)].append(run)
    return list(found.values())


def _seed(run: ReportedRun) -> str:
    """Forks of one run share all its training so far, so they count as that one seed."""
    forks = _forks(run)
    return spelt("seed", forks[0]["seed"] if forks else run.settings.get("seed"))


def _forks(run: ReportedRun) -> list[dict[str, Any]]:
    """List the steps of a run's descent, the first first."""
    parent = run.record.get("parent")
    return [*parent["earlier"], parent] if parent else []


def _descent(forks: Sequence[Mapping[str, Any]]) -> str:
    """Spell what a run's ancestors did, so that forks of different seeds can be pooled."""
    steps = []
    for fork in forks:
        was = (f"{key}={spelt(key, value)}" for key, value in fork["was"].items() if key != "seed")
        steps.append(f"{fork['timesteps']}({','.join(was)})".removesuffix("()"))
    if len(steps) == 1:
        return steps[0]
    earlier = digest_of(ascii(steps[:-1]).encode())[:_SHOWN_DIGITS]
    return f"{steps[-1]} after {len(steps) - 1} earlier (#{earlier})"
