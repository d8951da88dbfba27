"""Match groups across envs. A method is what the user chose: an algorithm, and what they changed.

Each env has its own preset, so a value that is the preset's tells nothing apart. A group may belong
to two methods, as when one env's preset has the very value that was typed for the others.
"""

import functools
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from ..config.fields import is_under
from ..config.spelling import Settings, spelt_if_absent
from .groups import Group
from .labels import CODE, ENVS, FORKED, TRAINED, labels
from .run import ReportedRun, note_on
from .usual import preset_values

# These say what the env is, unless they were varied on one.
_OF_THE_ENV = ("env.id", "env.kwargs", "eval.env", "eval.kwargs")


@dataclass(eq=False)
class Method:
    """An algorithm with the same choices on every env, and its group on each env that it has."""

    settings: Settings  # those choices
    groups: dict[str, Group]
    label: str = ""

    @property
    def runs(self) -> list[ReportedRun]:
        """Its runs on all envs."""
        return [run for group in self.groups.values() for run in group.runs]

    @property
    def note(self) -> str:
        """What its statistics over all envs must not be shown without."""
        return note_on(self.runs)


def find_methods(
    groups: Sequence[Group], per_env: Collection[str], notices: list[str]
) -> list[Method]:
    """Match the groups that have scores or failures. The keys in `per_env` may differ by env."""
    by_algo: dict[str, dict[str, list[Group]]] = defaultdict(lambda: defaultdict(list))
    for group in (group for group in groups if group.counted and group.settings):
        by_algo[group.settings.get("algo.name", "")][group.env].append(group)
    several = len({env for envs in by_algo.values() for env in envs}) > 1
    methods: list[Method] = []
    for algo, envs in by_algo.items():
        if several:
            methods += _Matcher(algo, envs, per_env, notices).methods()
        else:
            methods += [Method(g.settings, {env: g}) for env, each in envs.items() for g in each]
    names = labels([method.settings for method in methods], name_absent=not several)
    for method, label in zip(methods, names, strict=True):
        method.label = label
    return methods


class _Matcher:
    """Matches the groups of one algorithm."""

    def __init__(
        self, algo: str, envs: dict[str, list[Group]], per_env: Collection[str], notices: list[str]
    ) -> None:
        self._algo, self._envs, self._notices = algo, envs, notices
        self._keys = {key for each in envs.values() for group in each for key in group.settings}
        self._varied = {
            key
            for each in envs.values()
            for key in self._keys
            if len({group.settings.get(key) for group in each}) > 1
        }
        free = (key for key in self._keys - self._varied if is_under(key, [*_OF_THE_ENV, *per_env]))
        self._keys -= set(free)
        self._chosen = functools.cache(self._find_chosen)

    def methods(self) -> list[Method]:
        found: dict[frozenset[Group], Method] = {}
        for group in (group for each in self._envs.values() for group in each):
            for preset in dict.fromkeys(
                str(run.settings.get("preset.name")) for run in group.counted
            ):
                method = self._around(group, preset)
                known = found.setdefault(frozenset(method.groups.values()), method)
                if len(method.settings) < len(known.settings):
                    known.settings = method.settings
        holding = defaultdict(list)
        for members in found:
            for group in members:
                holding[group].append(members)
        parts = {m for m in found if any(m < other for other in holding[next(iter(m))])}
        return [method for members, method in found.items() if members not in parts]

    def _around(self, first: Group, preset: str) -> Method:
        """Add from each env the group that agrees with those so far, and is nearest its preset."""
        members, keys = {first.env: first}, set(self._chosen(first, preset))
        for env, candidates in self._envs.items():
            if env in members:
                continue
            fitting = [
                (len(more), number, more)
                for number, group in enumerate(candidates)
                if all(group.settings.get(key) == first.settings.get(key) for key in keys)
                for more in [self._chosen(group, preset) - keys]
                if all(
                    m.settings.get(k) == group.settings.get(k)
                    for k in more
                    for m in members.values()
                )
            ]
            if fitting:
                _, number, more = min(fitting)
                members[env], keys = candidates[number], keys | more
        chosen = {key: first.settings.get(key, spelt_if_absent(key)) for key in keys}
        for cause in {FORKED, TRAINED} - first.settings.keys():
            chosen.pop(cause, None)
        named = {} if preset == "tuned" else {"preset": preset}
        return Method({"algo.name": self._algo, **named, **chosen}, members)

    def _find_chosen(self, group: Group, preset: str) -> frozenset[str]:
        """The keys whose values are not those that the preset gives the group's env."""
        ran_in = str(group.counted[0].record.get("working_dir", ""))
        if (usual := preset_values(preset, self._algo, group.env, ran_in)) is None:
            notice = (
                f"The values of preset={preset} for {self._algo} on {group.env} cannot be looked "
                "up, so any that were not varied on an env are taken to be its preset's."
            )
            self._notices += [] if notice in self._notices else [notice]
            return frozenset(self._varied | (self._keys & {CODE, ENVS, FORKED}))
        differing = (key for key in self._keys if group.settings.get(key) != usual.get(key))
        # An interpolation has another value for each env.
        return frozenset(k for k in differing if k in self._varied or "${" not in usual.get(k, ""))
