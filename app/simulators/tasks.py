"""Make simulators' tasks by name. Nothing heavy is imported until one is."""

import contextlib
import dataclasses
import importlib
import importlib.util
import inspect
import math
import os
from collections.abc import Collection
from typing import Any

import gymnasium as gym

from ..config.dotted import import_users_module
from ..config.suites import simulator_of
from ..devices.gpu import MASK
from ..errors import RequestError, suggest
from ..process.parent import set_as_users

# Playground's budgets of contacts. Each is for all the envs together, and an excess is dropped.
_CONTACT_TOTALS = ("naconmax", "naccdmax")
_FEWEST_TUNED_ENVS = 1024  # that any of its tasks has a budget for
_FEWEST_BUDGETED_ENVS = 256  # in a smaller batch, contacts do not average out
_UNDRAWN = ("state", "state_dict")  # ManiSkill's observations that need no camera
_NO_VULKAN = ("rendering device", "supported physical device", "vk::")


@dataclasses.dataclass
class _Task:
    """What is asked of a simulator."""

    id: str
    name: str  # the simulator's own for it
    num_envs: int
    seed: int
    settings: dict[str, Any]  # `env.kwargs`
    render_mode: str | None

    def check_among(self, known: Collection[str], simulator: str) -> None:
        """Refuse a name that the simulator does not know."""
        if self.name not in known:
            own = f"my_tasks:{self.id.rpartition(':')[2]}"
            raise RequestError(
                f"env={self.id}: {simulator} has no task of that name.{suggest(self.name, known)} "
                f"For a task of your own, name the module that registers it too: env={own}."
            )


def make_task(env_id: str, num_envs: int, seed: int, kwargs: dict[str, Any]) -> Any:
    """Make a task's own env, on the GPU that this process was given, or else on the CPU."""
    makers = {
        "brax": _brax,
        "genesis": _genesis,
        "maniskill": _maniskill,
        "mjlab": _mjlab,
        "playground": _playground,
    }
    return makers[str(simulator_of(env_id))](_read_task(env_id, num_envs, seed, kwargs))


def mjlab_settings(env_id: str) -> dict[str, Any]:
    """Return a task's PPO settings. It imports torch, so call it in a throwaway process."""
    task = _read_task(env_id, 1, 0, {})
    registry = _mjlab_registry(task)
    count = registry.load_env_cfg(task.name).scene.num_envs
    return dataclasses.asdict(registry.load_rl_cfg(task.name)) | {"num_envs": count}


def _read_task(env_id: str, num_envs: int, seed: int, kwargs: dict[str, Any]) -> _Task:
    """Also import any module of the user's that registers it."""
    settings = dict(kwargs)
    render_mode = settings.pop("render_mode", None)
    if render_mode is None:
        set_as_users({"MUJOCO_GL": os.environ.get("MUJOCO_GL", "disable")})  # or EGL is loaded
    module, _, name = env_id.rpartition(":")
    simulator = simulator_of(env_id)
    if simulator == "mjlab":
        importlib.import_module("mjlab.tasks")
    if module:
        import_users_module(module, f"env={env_id}")
    return _Task(env_id, name.removeprefix(f"{simulator}/"), num_envs, seed, settings, render_mode)


def _mjlab(task: _Task) -> Any:
    config = _mjlab_registry(task).load_env_cfg(task.name)
    config.scene.num_envs = task.num_envs
    config.seed = task.seed
    _set(config, task.settings, "env.kwargs")
    make = importlib.import_module("mjlab.envs").ManagerBasedRlEnv
    return make(config, "cuda:0" if _torch_has_gpu() else "cpu", render_mode=task.render_mode)


def _mjlab_registry(task: _Task) -> Any:
    registry = importlib.import_module("mjlab.tasks.registry")
    task.check_among(registry.list_tasks(), "mjlab")
    return registry


def _playground(task: _Task) -> Any:
    registry = importlib.import_module("mujoco_playground").registry
    suites = registry.dm_control_suite, registry.locomotion, registry.manipulation
    task.check_among([name for suite in suites for name in suite.ALL_ENVS], "MuJoCo Playground")
    config = registry.get_default_config(task.name)
    if "impl" in config and not os.environ.get(MASK):
        config.impl = "jax"  # its Warp back end needs a GPU
    if "nworld" in config.get("vision_config", ()):
        config.vision_config.nworld = task.num_envs
    plain = config.to_dict()
    _set(plain, task.settings, "env.kwargs")
    try:
        config.update(plain)
    except TypeError as error:
        raise RequestError(f"env.kwargs: {error}") from None
    env = registry.load(task.name, config)
    # Only now, since a constructor may set them. They are read at each reset.
    share = max(task.num_envs, _FEWEST_BUDGETED_ENVS) / _tuned_envs(task.name)
    for key in _CONTACT_TOTALS:
        if env._config.get(key):
            env._config[key] = task.settings.get(key, math.ceil(env._config[key] * share))
    return env


def _tuned_envs(name: str) -> int:
    """Return the count of envs that Playground trains a task with, and set its totals for."""
    registry = importlib.import_module("mujoco_playground").registry
    for suite in ("dm_control_suite", "locomotion", "manipulation"):
        if name in getattr(registry, suite).ALL_ENVS:
            settings = importlib.import_module(f"mujoco_playground.config.{suite}_params")
            with contextlib.suppress(ValueError, AttributeError):  # it has none for this task
                return int(settings.brax_ppo_config(name).num_envs)
    return _FEWEST_TUNED_ENVS


def _brax(task: _Task) -> Any:
    envs = importlib.import_module("brax.envs")
    task.check_among(envs._envs, "Brax")
    if "batch_size" in task.settings:
        raise RequestError("env.kwargs.batch_size: set vecenv.n_envs instead.")
    return envs.create(task.name, **task.settings)


def _maniskill(task: _Task) -> Any:
    importlib.import_module("mani_skill.envs")
    registered = importlib.import_module("mani_skill.utils.registration").REGISTERED_ENVS
    task.check_among(registered, "ManiSkill")
    if "num_envs" in task.settings:
        raise RequestError("env.kwargs.num_envs: set vecenv.n_envs instead.")
    on_gpu = _torch_has_gpu()
    if task.num_envs > 1 and not on_gpu:
        raise RequestError(
            f"env={task.id}: ManiSkill has only one env on the CPU. Give the run a GPU, or set "
            "vecenv.n_envs=1."
        )
    # Left to itself, it takes the CPU for one env, and renders on whichever GPU it finds.
    backend = "cuda" if on_gpu else "cpu"
    draws = task.render_mode or task.settings.get("obs_mode", "state") not in _UNDRAWN
    usual = {
        "obs_mode": "state",
        "sim_backend": backend,
        "render_backend": backend if draws else "none",
    }
    arguments: dict[str, Any] = usual | task.settings
    # Its rewards are positive, so an agent whose episode ended at success would learn to fail.
    goes_on = arguments.pop("ignore_terminations", True)
    try:
        env = gym.make(task.name, num_envs=task.num_envs, render_mode=task.render_mode, **arguments)
    except RuntimeError as error:
        if not any(words in str(error) for words in _NO_VULKAN):
            raise
        driver = "NVIDIA's" if on_gpu else "a software one, such as lavapipe from Mesa 24.3 on"
        raise RequestError(
            f"env={task.id}: ManiSkill needs a Vulkan driver even if it draws nothing ({error}). "
            f"Install {driver}."
        ) from None
    wrap = importlib.import_module("mani_skill.vector.wrappers.gymnasium").ManiSkillVectorEnv
    return wrap(env, ignore_terminations=goes_on, record_metrics=True)


def _genesis(task: _Task) -> Any:
    """Genesis installs no tasks. This reads two files that are laid out as its examples are."""
    names = f"{task.name}_env", f"{task.name}_train"
    if not task.name.isidentifier() or not all(map(importlib.util.find_spec, names)):
        raise RequestError(
            f"env={task.id} needs {names[0]}.py and {names[1]}.py in the current folder. Genesis "
            "installs no tasks: copy such a pair from its examples, or write one."
        )
    of_env, of_training = (import_users_module(name, f"env={task.id}") for name in names)
    wanted = f"{task.name.title().replace('_', '')}Env"
    classes = [value for name, value in vars(of_env).items() if name.lower() == wanted.lower()]
    if not classes or not hasattr(of_training, "get_cfgs"):
        raise RequestError(
            f"env={task.id} needs a class {wanted} in {names[0]}.py, and get_cfgs() in "
            f"{names[1]}.py. For any other layout, write a function that returns the env."
        )
    genesis = importlib.import_module("genesis")
    # Not `genesis.gpu`, which falls back to the CPU.
    backend = genesis.cuda if _torch_has_gpu() else genesis.cpu
    if genesis.backend is None:
        genesis.init(backend=backend, seed=task.seed, logging_level="warning")
    _, *parameters = inspect.signature(classes[0]).parameters
    configs = dict(zip(parameters, of_training.get_cfgs(), strict=False))
    _set(configs, task.settings, "env.kwargs")
    return classes[0](task.num_envs, **configs)


def _torch_has_gpu() -> bool:
    """Say whether this process was given a GPU, and raise if torch cannot use it."""
    if not os.environ.get(MASK):
        return False
    if not importlib.import_module("torch").cuda.is_available():
        raise RequestError(
            "The envs are planned on a GPU, and torch cannot use it. Run `berth doctor`, or set "
            "device=cpu."
        )
    return True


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
