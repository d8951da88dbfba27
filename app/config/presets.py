"""Look up tuned values in conf/tuned/: a file for each env family, a section for each algorithm."""

import functools
from pathlib import Path

import yaml

from .algorithms import ALGOS
from .schema import Values, laid_over
from .suites import is_atari, unversioned

_PACKAGE = Path(__file__).parents[1]
# Inside the package in a wheel, beside it in a checkout.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
ATARI = "Atari"
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


@functools.cache
def catalogue() -> dict[tuple[str, str], list[Values]]:
    """Map each (algorithm, env name) to its preset's layers: the shared values, then its own."""
    found: dict[tuple[str, str], list[Values]] = {}
    for path in sorted(CONF.glob("tuned/*.yaml")):
        sections = yaml.load(path.read_bytes(), _LOADER)
        for algo, entries in sections.items():
            shared = entries.pop("shared", {})
            for names, entry in entries.items():
                found |= {(algo, name): [shared, entry] for name in names.split()}
    return found


@functools.cache
def default_values(algo: str | None = None) -> Values:
    """Return the values that a run has before any preset: with `algo`, that one's too."""

    def read(name: str) -> Values:
        values = yaml.load((CONF / f"{name}.yaml").read_bytes(), _LOADER)
        return {key: value for key, value in values.items() if key not in ("defaults", "hydra")}

    return laid_over(read("config"), {"algo": read(f"algo/{algo}")} if algo in ALGOS else {})


def tuned_values(algo: str, env_id: str) -> Values:
    """Return the tuned values for an algorithm on an env, which may have none."""
    name = ATARI if is_atari(env_id) else unversioned(env_id)
    if not (layers := catalogue().get((algo, name))):
        return {}
    source = {"preset": {"source": f"RL Baselines3 Zoo's values for {name}"}}
    return functools.reduce(laid_over, [*layers, source])
