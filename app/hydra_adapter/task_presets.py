"""The presets of simulators' tasks, which are asked of the simulator rather than kept in conf/."""

import functools
from typing import Any

from ..config.registry import check_env_id
from ..config.rsl_rl import USUAL, preset_from
from ..config.schema import Values
from ..config.suites import simulator_of
from ..devices.gpu import MASK
from ..errors import RequestError, describe
from ..process.child import ChildError
from ..process.parent import Child
from ..simulators.tasks import mjlab_settings


def task_preset(origin: str, algo: str, env_id: str) -> Values | None:
    """Return the values of `preset=rsl_rl`, or of `preset=tuned` for a simulator's task."""
    if origin == "rsl_rl" and algo not in ("ppo", "ppo_lstm"):
        raise RequestError(f"preset=rsl_rl is for ppo and ppo_lstm, not {algo}. Leave it out.")
    simulator = simulator_of(env_id)
    if origin != "rsl_rl" and not (algo == "ppo" and simulator):
        return None
    if origin == "rsl_rl" or simulator != "mjlab":
        can_age = simulator not in (None, "maniskill")
        return preset_from(USUAL, ages=can_age) | {"preset": {"source": "rsl_rl's recipe"}}
    try:
        return preset_from(_asked_of_mjlab(env_id)) | {
            "preset": {"source": "the task's own settings"}
        }
    except ValueError as error:
        raise RequestError(
            f"The settings of {env_id} cannot be followed: {error}. Start from preset=rsl_rl."
        ) from None


def rollouts(count: float, parts: int = 1, *, _root_: Any) -> int:
    """Resolve `${rollouts:count,parts}`: the samples in that many rollouts, divided into parts."""
    try:
        samples = float(count) * float(_root_.vecenv.n_envs) * float(_root_.algo.n_steps)
    except (TypeError, ValueError):
        return 1  # the check of the config will name the key at fault
    return max(1, int(samples // parts))


@functools.cache
def _asked_of_mjlab(env_id: str) -> dict[str, Any]:
    check_env_id(env_id)
    child = Child("reader of the task's settings", {MASK: ""}, mjlab_settings, env_id)
    try:
        child.result()
        return dict(child.call(None))
    except ChildError as failure:
        if isinstance(error := failure.original(), RequestError):
            raise error from None
        raise RequestError(f"mjlab cannot load {env_id} ({describe(error)}):{failure}") from None
    finally:
        child.kill()
