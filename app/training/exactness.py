"""What a checkpoint may have missed, so that a resume says whether it is exact."""

import platform
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from app.config.schema import Config
from app.devices.plan import Plan
from app.runs.fingerprint import fingerprint, is_users
from app.runs.folder import RunFolder

_MODULE_INTERNALS = frozenset(vars(nn.Module()))
# What SB3's policies and torch's optimisers hold, and a resume rebuilds or restores.
_RESTORED = (
    *_MODULE_INTERNALS,
    *("action_dist", "action_space", "observation_space", "optimizer"),
    *("_flat_weights", "param_groups", "state"),
)


def network_state(model: Any) -> dict[str, int]:
    """A fingerprint of what the user's modules and optimisers hold outside their `state_dict`."""
    modules = dict(model.policy.named_modules(prefix="policy"))
    kept = model.policy.state_dict(keep_vars=True)
    held = set(map(id, [*modules.values(), *kept.values()]))
    optimizers = {
        f"{path}.{name}": value
        for path, module in modules.items()
        for name, value in vars(module).items()
        if isinstance(value, Optimizer)
    }
    found: dict[str, int] = {}
    for path, part in (modules | optimizers).items():
        if is_users(part):
            # A module's buffers are looked at, since those that are not persistent are not saved.
            skip = set(_RESTORED) - (
                {"state", "_buffers"} if isinstance(part, nn.Module) else set()
            )
            prints = fingerprint(part, skip, held)
            found |= {f"{name} (in {path})": checksum for name, checksum in prints.items()}
    return found


def unsaved(config: Config, model: Any) -> Iterator[str]:
    """State that no checkpoint holds."""
    buffer = getattr(model, "replay_buffer", None)
    if buffer is not None and is_users(buffer):
        yield "of a replay buffer of your own, only the arrays are restored"
    if is_users(getattr(model, "rollout_buffer", None)):
        yield "a rollout buffer of your own starts afresh"
    if getattr(buffer, "copy_info_dict", False):
        yield "the infos in HER's buffer are not restored"
    if config.algo.class_:
        yield "of an algorithm of your own, only the networks, optimisers and counters are restored"
    if config.callbacks:
        yield "your callbacks start afresh"


def conditions(plan: Plan, folder: RunFolder) -> dict[str, Any]:
    """What the last bits of a result depend on, beyond the config."""
    backend, on_cpu = plan.choices.get("backend"), plan.learner.device == "cpu"
    return {
        "the learner's device": "the CPU" if on_cpu else "a GPU",
        "device.threads": plan.learner.threads if on_cpu else None,
        "the engine": backend.value if backend else "sb3",
        "the CPU": _cpu_type(),
        **folder.record.versions,
    }


def _cpu_type() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())
