"""Look up tuned values in conf/tuned/: a file for each env family, a section for each algorithm."""

import contextlib
import functools
import math
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf

from .algorithms import ALGOS, OffPolicy
from .schema import Values, laid_over
from .suites import is_atari, unversioned

_PACKAGE = Path(__file__).parents[1]
# Inside the package in a wheel, beside it in a checkout.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
ATARI = "Atari"
_HELD = "(the preset's)"


@functools.cache
def catalogue() -> dict[tuple[str, str], list[Values]]:
    """Map each (algorithm, env name) to its preset's layers: the shared values, then its own."""
    found: dict[tuple[str, str], list[Values]] = {}
    for path in sorted(CONF.glob("tuned/*.yaml")):
        sections = yaml.load(path.read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        for algo, entries in sections.items():
            shared = entries.pop("shared", {})
            for names, entry in entries.items():
                found |= {(algo, name): [shared, entry] for name in names.split()}
    return found


@functools.cache
def default_values(algo: str | None = None) -> Values:
    """Return the values that a run has before any preset: with `algo`, that one's too."""

    def read(name: str) -> Values:
        values = yaml.safe_load((CONF / f"{name}.yaml").read_bytes())
        return {key: value for key, value in values.items() if key not in ("defaults", "hydra")}

    return laid_over(read("config"), {"algo": read(f"algo/{algo}")} if algo in ALGOS else {})


def tuned_preset(algo: str, env_id: str) -> DictConfig | None:
    """Return the tuned values for an algorithm on an env, or None if there are none."""
    name = ATARI if is_atari(env_id) else unversioned(env_id)
    if layers := catalogue().get((algo, name)):
        source = {"preset": {"source": f"RL Baselines3 Zoo's values for {name}"}}
        merged = OmegaConf.merge(*layers, source)
        assert isinstance(merged, DictConfig)
        return merged
    return None


def note_update_ratio(preset: DictConfig, algo: str) -> DictConfig:
    """Record an off-policy preset's samples per update, which the plan compares with the run's."""
    if issubclass(ALGOS[algo], OffPolicy):
        given: Any = OmegaConf.to_container(preset)
        tuned = yaml.safe_load((CONF / f"algo/{algo}.yaml").read_bytes()) | given.get("algo", {})
        n_envs = given.get("vecenv", {}).get("n_envs", 1)
        steps = tuned["train_freq"]
        if isinstance(steps, list) and steps[1:] == ["step"]:
            steps = steps[0]
        # Episodes have no fixed length, and a wrong value is reported when the config is checked.
        with contextlib.suppress(TypeError, ValueError, ZeroDivisionError):
            updates = float(tuned["gradient_steps"])
            ratio = 1.0 if updates < 0 else float(steps) * float(n_envs) / updates
            preset.preset.samples_per_update = ratio if 0 < ratio < math.inf else None
    return preset


def hold_net_arch(preset: DictConfig) -> DictConfig:
    """Move a preset's `policy.net_arch` aside until the user's overrides have been merged.

    The user's value must win, but OmegaConf cannot replace a list with a mapping, or the reverse.
    """
    if (net_arch := OmegaConf.select(preset, "policy.net_arch")) is not None:
        preset.preset.net_arch, preset.policy.net_arch = net_arch, _HELD
    return preset


def release_net_arch(config: DictConfig) -> None:
    """Put back the value that `hold_net_arch` moved aside, unless the user has set another."""
    if (net_arch := OmegaConf.select(config, "preset.net_arch")) is not None:
        if config.policy.net_arch == _HELD:
            config.policy.net_arch = net_arch
        config.preset._content.pop("net_arch")
