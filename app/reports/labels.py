"""Label groups and methods by what tells them apart. No two may look the same."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from ..config.algorithms import CUSTOM
from ..config.spelling import Settings, as_seen, spelt_if_absent

# Beside the config's keys: what else makes runs another experiment.
CODE = "code"
ENVS = "envs"
FORKED = "forked"  # the timesteps at which a run left its parent, and the values until then
TRAINED = "trained"  # the timesteps, of runs that fell short of others with the same config


def labels(everyones: Sequence[Settings], *, name_absent: bool = True) -> list[str]:
    """Label each by the settings that tell it from the others, with or without those it lacks."""
    by_algo = defaultdict(list)
    for settings in everyones:
        by_algo[_algorithm(settings)].append(settings)
    # Two algorithms differ in nearly every key, which their names say well enough.
    causes = {CODE, ENVS, FORKED, TRAINED}.intersection(differing(everyones))
    keys = {algo: sorted({*differing(alike), *causes}) for algo, alike in by_algo.items()}
    shown = {key: _briefly(everyones, key) for each in keys.values() for key in each}

    def label(settings: Settings) -> str:
        algo = _algorithm(settings)
        words = []
        for key in keys[algo]:
            if key in settings:
                words.append(f"{key}={shown[key][settings[key]]}")
            elif name_absent and key not in (FORKED, TRAINED):
                words.append(f"{key}={spelt_if_absent(key)}")
        if len(by_algo) > 1 or not words:
            words.insert(0, algo)
        return "  ".join(words)

    return numbered(list(map(label, everyones)))


def _algorithm(settings: Settings) -> str:
    """A custom algorithm goes by its class."""
    name = settings.get("algo.name", "")
    return settings.get("algo.class", name) if name == CUSTOM else name


def differing(everyones: Sequence[Settings]) -> list[str]:
    """List the keys whose values are not the same for all."""
    keys = sorted({key for settings in everyones for key in settings})
    return [key for key in keys if len({settings.get(key) for settings in everyones}) > 1]


def numbered(names: Sequence[str]) -> list[str]:
    """Add its place in the list to each name that looks like another."""
    counts = Counter(map(as_seen, names))
    distinct = list(names)
    for place, name in enumerate(names):
        if counts[as_seen(name)] > 1:
            distinct[place] += f" #{place + 1}"
    return distinct


def noted(label: str, note: str) -> str:
    """Add to a label or a score what a reader must know of it, if there is anything."""
    if note:
        return f"{label} ({note})"
    return label


def _briefly(everyones: Sequence[Settings], key: str) -> dict[str, str]:
    """Round a key's values, unless two of them would then look the same."""
    brief = {settings[key]: _rounded(settings[key]) for settings in everyones if key in settings}
    if len(set(brief.values())) < len(brief):
        return {value: value for value in brief}
    return brief


def _rounded(text: str) -> str:
    try:
        return f"{float(text):.4g}" if "." in text else text
    except ValueError:
        return text
