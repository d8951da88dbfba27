"""Env suites that are known to run on the CPU, recognised from an id alone."""

import re
from dataclasses import dataclass

from app.config.schema import EnvConfig


@dataclass(frozen=True)
class Suite:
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
    return next((s for s in SUITES if re.fullmatch(rf"({s.ids})(-v\d+)?", env_id)), None)


def is_atari(env_id: str) -> bool:
    suite = suite_of(env_id)
    return suite is not None and suite.extra == "atari"


def unversioned(env_id: str) -> str:
    return re.sub(r"-v\d+$", "", env_id)


def cpu_suite(env: EnvConfig) -> Suite | None:
    """The env's suite, unless the user's own code or rendering might bring in a GPU."""
    if any(not name.startswith("gymnasium.wrappers.") for name, _ in env.wrappers):
        return None
    suite = suite_of(env.id)
    if suite and suite.extra == "mujoco" and env.kwargs.get("render_mode"):
        return None
    return suite


def known_policy(env: EnvConfig) -> str | None:
    """The policy that the env's observations call for, where that is plain without making it."""
    suite = suite_of(env.id)
    if suite is None or env.wrappers or "obs_type" in env.kwargs:
        return None
    if env.normalize is not None and env.normalize.norm_obs and suite.policy == "cnn":
        return None
    return suite.policy


def known_actions(env: EnvConfig) -> str | None:
    """The kind of its action space, where that is plain without making it."""
    suite = suite_of(env.id)
    if suite is None or env.wrappers or "continuous" in env.kwargs:
        return None
    box = suite.extra == "mujoco" or re.search("Continuous|Pendulum|Bipedal|CarRacing", env.id)
    return "Box" if box else "Discrete"
