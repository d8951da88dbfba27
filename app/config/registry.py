"""Check an env's id against Gymnasium's registry and the installed extras."""

import importlib
import importlib.util

import gymnasium as gym
from gymnasium.envs.registration import parse_env_id

from ..errors import RequestError, check_extra, suggest
from .dotted import check_findable
from .suites import SIMULATORS, simulator_of, suite_of

STOCK_IDS = frozenset(gym.registry)  # before any module of the user's is imported


def check_env_id(env_id: str) -> None:
    """Refuse an env id that is unknown or needs a missing extra.

    This imports no user code. For `module:Name` it checks only that the module exists, and the
    process that makes the env checks the rest.
    """
    if simulator := simulator_of(env_id):
        check_extra(f"env={env_id}", simulator, SIMULATORS.get(simulator, simulator))
        if ":" not in env_id:
            return
    if ":" in env_id:
        check_findable(env_id.partition(":")[0], f"env={env_id}")
        return
    suite = suite_of(env_id)
    if suite and suite.module and suite.extra:
        check_extra(f"env={env_id}", suite.extra, suite.module)
    check_registered(env_id)


def check_registered(name: str) -> None:
    """Refuse an id that Gymnasium does not know."""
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
    raise RequestError(
        f"env={name}: Gymnasium has no env of that name.{hint} For an env of your own, name its "
        "module too: env=my_module:MyEnv."
    )
