"""What is known about Gymnasium's standard envs from their ids alone, without making them."""

import importlib
import importlib.util
import re
from dataclasses import dataclass

from .schema import EnvConfig

# The simulators whose tasks have names such as brax/ant. Each has an extra, with this module.
SIMULATORS = {
    "brax": "brax",
    "genesis": "genesis",
    "maniskill": "mani_skill",
    "playground": "mujoco_playground",
}


@dataclass(frozen=True)
class Suite:
    """A family of standard envs that run on the CPU, such as MuJoCo or Atari."""

    name: str
    ids: str  # a regular expression, without the version
    policy: str = "mlp"  # what its unwrapped observations call for
    quick: bool = False  # a step costs less than a message to another process
    extra: str | None = None
    module: str | None = None  # what that extra installs


SUITES = (
    Suite("classic control", "CartPole|MountainCar(Continuous)?|Pendulum|Acrobot", quick=True),
    Suite("toy text", "Blackjack|FrozenLake(8x8)?|CliffWalking(Slippery)?|Taxi", quick=True),
    Suite(
        "Box2D", "LunarLander(Continuous)?|BipedalWalker(Hardcore)?", extra="box2d", module="Box2D"
    ),
    Suite("Box2D", "CarRacing", policy="cnn", extra="box2d", module="Box2D"),
    Suite(
        "MuJoCo",
        "Ant|HalfCheetah|Hopper|Humanoid(Standup)?|Inverted(Double)?Pendulum|Pusher|Reacher"
        "|Swimmer|Walker2d",
        extra="mujoco",
        module="mujoco",
    ),
    Suite("Atari", r"ALE/\w+|\w+NoFrameskip", policy="cnn", extra="atari", module="ale_py"),
)


def suite_of(env_id: str) -> Suite | None:
    """Return the suite that an env id belongs to, or None for any other env."""
    return next((s for s in SUITES if re.fullmatch(rf"({s.ids})(-v\d+)?", env_id)), None)


def is_atari(env_id: str) -> bool:
    """Say whether an env id names an Atari game."""
    suite = suite_of(env_id)
    return suite is not None and suite.extra == "atari"


def simulator_of(env_id: str) -> str | None:
    """Return the simulator whose task an id names, as its extra is called, or None."""
    name = env_id.rpartition(":")[2]
    prefix, slash, _ = name.partition("/")
    if slash and prefix in SIMULATORS:
        return prefix
    if name.startswith("Mjlab-"):
        return "mjlab"
    # Users' own mjlab tasks need not start as mjlab's do.
    could_be = "-" in name and name == unversioned(name) and not suite_of(name)
    return "mjlab" if could_be and importlib.util.find_spec("mjlab") else None


def is_task(env_id: str) -> bool:
    """Say whether an id names a task of a GPU simulator's."""
    return simulator_of(env_id) is not None


def can_share_process(env: EnvConfig) -> bool:
    """Say whether two batches of an env are known to leave each other alone in one process."""
    is_stock_task = simulator_of(env.id) in ("brax", "mjlab", "playground") and ":" not in env.id
    return is_standard(env) or (is_stock_task and not env.wrappers)


def unversioned(env_id: str) -> str:
    """Strip the version from an env id: `Hopper-v5` becomes `Hopper`."""
    return re.sub(r"-v\d+$", "", env_id)


def is_standard(env: EnvConfig) -> bool:
    """Say whether an env is of a standard suite, with no wrapper of the user's."""
    libraries = ("gymnasium.", "stable_baselines3.", "sb3_contrib.")
    return bool(suite_of(env.id)) and all(name.startswith(libraries) for name, _ in env.wrappers)


def cpu_suite(env: EnvConfig) -> Suite | None:
    """Return the env's suite, or None if a user's wrapper or rendering might need a GPU."""
    if any(not name.startswith("gymnasium.wrappers.") for name, _ in env.wrappers):
        return None
    suite = suite_of(env.id)
    if suite and suite.extra == "mujoco" and env.kwargs.get("render_mode"):
        return None
    return suite


def known_policy(env: EnvConfig) -> str | None:
    """Return the kind of policy that the env needs, or None if only making it would tell."""
    suite = suite_of(env.id)
    if suite is None or env.wrappers or "obs_type" in env.kwargs:
        return None
    if env.normalize is not None and env.normalize.norm_obs and suite.policy == "cnn":
        return None
    return suite.policy


def known_actions(env: EnvConfig) -> str | None:
    """Return the kind of the env's action space, or None if only making it would tell."""
    suite = suite_of(env.id)
    if suite is None or env.wrappers or "continuous" in env.kwargs:
        return None
    box = suite.extra == "mujoco" or re.search("Continuous|Pendulum|Bipedal|CarRacing", env.id)
    return "Box" if box else "Discrete"
