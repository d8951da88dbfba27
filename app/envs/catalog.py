"""Check that an env id exists, and that what it needs is installed."""

import importlib
import importlib.util
import sys

import gymnasium as gym
from gymnasium.envs.registration import parse_env_id

from app.config.dotted import check_findable
from app.config.suites import suite_of
from app.errors import RequestError, check_extra, suggest


def check_env_id(env_id: str) -> None:
    """Imports no user code, so an id of the form `module:Name` waits for the process it runs in."""
    if ":" in env_id:
        check_findable(env_id.partition(":")[0], f"env={env_id}")
        return
    suite = suite_of(env_id)
    if suite and suite.module and suite.extra:
        check_extra(f"env={env_id}", suite.extra, suite.module)
    check_registered(env_id, env_id)


def check_registered(name: str, typed: str) -> None:
    if name not in gym.registry and importlib.util.find_spec("ale_py"):
        importlib.import_module("ale_py")  # registers the Atari games
    if name in gym.registry:
        return
    try:
        wanted = parse_env_id(name)
    except gym.error.Error:
        wanted = (None, name, None)
    versions = [known for known in gym.registry if parse_env_id(known)[:2] == wanted[:2]]
    if versions and wanted[2] is None:
        return  # Gymnasium takes the latest
    hint = f" Did you mean {versions[-1]}?" if versions else suggest(name, gym.registry)
    if module := typed.rpartition(":")[0]:
        hint = hint.replace("mean ", f"mean {module}:")
        if "gym" in sys.modules:
            hint += (
                " An env that is registered with the old Gym is not seen: use gymnasium.register."
            )
        raise RequestError(f"env={typed}: {module} registers no env of that name.{hint}")
    raise RequestError(
        f"env={typed}: Gymnasium has no env of that name.{hint} For an env of your own, name the "
        "module that registers it: env=my_module:MyEnv-v0."
    )
