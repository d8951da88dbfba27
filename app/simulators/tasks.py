"""Make mjlab's and MuJoCo Playground's tasks by name. Nothing heavy is imported until one is."""

import dataclasses
import importlib
import os
from typing import Any

from ..config.dotted import import_users_module
from ..config.suites import PLAYGROUND
from ..devices.gpu import MASK
from ..errors import RequestError, suggest
from ..process.parent import set_as_users


def make_task(env_id: str, num_envs: int, seed: int, kwargs: dict[str, Any]) -> Any:
    """Make a task's own env, on the GPU that this process was given, or else on the CPU."""
    settings = dict(kwargs)
    render_mode = settings.pop("render_mode", None)
    if render_mode is None:
        _do_without_a_renderer()
    if env_id.startswith(PLAYGROUND):
        return _playground(env_id.removeprefix(PLAYGROUND), settings)
    config = _mjlab_registry(env_id).load_env_cfg(env_id.rpartition(":")[2])
    config.scene.num_envs, config.seed = num_envs, seed
    _set(config, settings, "env.kwargs")
    make = importlib.import_module("mjlab.envs").ManagerBasedRlEnv
    return make(config, _torch_device(), render_mode=render_mode)


def mjlab_settings(env_id: str) -> dict[str, Any]:
    """Return a task's PPO settings. It imports torch, so call it in a throwaway process."""
    _do_without_a_renderer()
    registry, name = _mjlab_registry(env_id), env_id.rpartition(":")[2]
    count = registry.load_env_cfg(name).scene.num_envs
    return dataclasses.asdict(registry.load_rl_cfg(name)) | {"num_envs": count}


def _do_without_a_renderer() -> None:
    set_as_users({"MUJOCO_GL": os.environ.get("MUJOCO_GL", "disable")})  # mjlab would load EGL


def _mjlab_registry(env_id: str) -> Any:
    module, _, name = env_id.rpartition(":")
    importlib.import_module("mjlab.tasks")
    if module:
        import_users_module(module, f"env={env_id}")
    registry = importlib.import_module("mjlab.tasks.registry")
    if name not in (known := registry.list_tasks()):
        raise RequestError(
            f"env={env_id}: mjlab has no task of that name.{suggest(name, known)} For a task of "
            "your own, name the module that registers it too: env=my_tasks:Mjlab-My-Task."
        )
    return registry


def _torch_device() -> str:
    if not os.environ.get(MASK):
        return "cpu"
    if not importlib.import_module("torch").cuda.is_available():
        raise RequestError(
            "The envs are planned on a GPU, and torch cannot use it. Run `berth doctor`, or set "
            "device=cpu."
        )
    return "cuda:0"


def _set(node: Any, values: dict[str, Any], key: str) -> None:
    """Lay values over a config that is made of dataclasses and dicts."""
    present = node if isinstance(node, dict) else vars(node)
    for name, value in values.items():
        if name not in present:
            raise RequestError(
                f"{key}.{name}: the task's config has no such key."
                f"{suggest(name, map(str, present))} There it has: {', '.join(map(str, present))}."
            )
        old = present[name]
        if isinstance(value, dict) and (isinstance(old, dict) or dataclasses.is_dataclass(old)):
            _set(old, value, f"{key}.{name}")
        elif dataclasses.is_dataclass(old) and value is not None:
            raise RequestError(f"{key}.{name} is a group of keys: {', '.join(vars(old))}. Set one.")
        else:
            present[name] = (
                tuple(value) if isinstance(old, tuple) and isinstance(value, list) else value
            )


def _playground(name: str, settings: dict[str, Any]) -> Any:
    registry = importlib.import_module("mujoco_playground").registry
    if name not in registry.ALL_ENVS:
        raise RequestError(
            f"MuJoCo Playground has no task {name}.{suggest(name, registry.ALL_ENVS)}"
        )
    config = registry.get_default_config(name)
    if "impl" in config and not os.environ.get(MASK):
        config.impl = "jax"  # its Warp back end needs a GPU
    plain = config.to_dict()
    _set(plain, settings, "env.kwargs")
    try:
        config.update(plain)
    except TypeError as error:
        raise RequestError(f"env.kwargs: {error}") from None
    return registry.load(name, config)
