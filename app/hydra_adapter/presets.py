"""A preset as a layer of Hydra's config."""

import contextlib
import math
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf

from ..config.algorithms import ALGOS, OffPolicy
from ..config.presets import CONF, tuned_values

_HELD = "(the preset's)"


def tuned_preset(algo: str, env_id: str) -> DictConfig | None:
    """Return the tuned values for an algorithm on an env, or None if there are none."""
    values = tuned_values(algo, env_id)
    return OmegaConf.create(values) if values else None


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
