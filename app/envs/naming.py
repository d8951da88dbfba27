"""Find what `env=` names: a Gymnasium id, or a class or a function in a module of the user's."""

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, cast

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from ..config.dotted import import_users_module
from ..config.registry import STOCK_IDS, check_registered
from ..config.suites import unversioned
from ..errors import RequestError, suggest
from ..state.users_code import is_installed
from .api import Env

if TYPE_CHECKING:
    from stable_baselines3.common.vec_env import VecEnv
    from typing_extensions import TypeIs


def find_env(env_id: str) -> str | Callable[..., object]:
    """Return the env's name in Gymnasium's registry, or else the user's class or factory."""
    module_name, _, name = env_id.rpartition(":")
    if not module_name:
        check_registered(name)
        return name
    module = import_users_module(module_name, f"env={env_id}")
    versions = [known for known in gym.registry if name in (known, unversioned(known))]
    if any(_is_own(gym.registry[known], module_name) for known in versions):
        return name
    if callable(found := getattr(module, name, None)):
        factory: Callable[..., object] = found
        return factory
    if name in gym.registry:  # in full, so the module is imported only for what it sets up
        return name
    own = [known for known, spec in gym.registry.items() if _is_own(spec, module_name)]
    hint = suggest(name, [*own, *_factories(module)]).replace("mean ", f"mean {module_name}:")
    if "gym" in sys.modules:
        hint += " An env that is registered with the old Gym is not seen: use gymnasium.register."
    raise RequestError(
        f"env={env_id}: {module_name} registers no env of that name, and has no such class or "
        f"function.{hint}"
    )


def spec_for(factory: Callable[..., object], env_id: str) -> EnvSpec:
    """Describe an unregistered env to `gym.make`, which then checks it as it would any other."""

    @functools.wraps(factory, updated=())
    def make(**arguments: object) -> Env:
        env = factory(**arguments)
        bare = getattr(env, "unwrapped", env)
        batched = hasattr(bare, "num_envs") or hasattr(bare, "action_size")
        if is_sb3s(env) or (batched and not _is_one(env)):
            raise RequestError(f"env={env_id} makes a whole batch of envs. Use vecenv=native.")
        if not hasattr(env, "step"):
            raise RequestError(f"env={env_id} returned a {type(env).__name__}, not an env.")
        return cast(Env, env)

    return EnvSpec(env_id.rpartition(":")[2], make)


def is_sb3s(env: object) -> "TypeIs[VecEnv]":
    """Say whether this is an SB3 `VecEnv`, without importing SB3."""
    sb3 = sys.modules.get("stable_baselines3.common.vec_env.base_vec_env")
    return sb3 is not None and isinstance(env, sb3.VecEnv)


def _is_one(env: object) -> bool:
    return isinstance(env, gym.Env) and getattr(env.unwrapped, "num_envs", 1) == 1


def _is_own(spec: EnvSpec, module: str) -> bool:
    """Say whether an env may be called the module's, rather than Gymnasium's or a package's."""
    entry = spec.entry_point or spec.vector_entry_point
    home = entry if isinstance(entry, str) else getattr(entry, "__module__", "") or ""
    top = home.replace(":", ".").partition(".")[0]
    if top == module.partition(".")[0]:
        return True
    return spec.id not in STOCK_IDS and (top == "gymnasium" or not top or not is_installed(top))


def _factories(module: ModuleType) -> list[str]:
    own = (n for n, v in vars(module).items() if getattr(v, "__module__", "") == module.__name__)
    return [name for name in own if callable(getattr(module, name))]
