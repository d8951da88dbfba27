"""Recognise a simulator, and present it as a Gymnasium vector env.

Whatever works on the host then works on a simulator too: evaluation, wrappers, workers, stock SB3.
"""

from typing import Any

import torch
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from .base import Simulator, simulator_layers
from .torch_envs import GymnasiumSimulator, RslRlEnv, is_maniskill

_OURS = ("log", "episode", "final_observation", "_final_observation", "observations", "time_outs")


def is_plain_gymnasium(env: Any) -> bool:
    """Say whether an object is a Gymnasium vector env that needs no adapter."""
    return isinstance(env, VectorEnv) and "autoreset_mode" in env.metadata and not is_maniskill(env)


def adapted(env: Any, num_envs: int, action_limit: float | None) -> Simulator | None:
    """Return the adapter for an object's shape, or None. The other arguments are for JAX's."""
    if hasattr(env, "action_size") and hasattr(env, "step"):
        from .jax_envs import JaxEnv  # JAX is there, since the env is written in it

        return JaxEnv(env, num_envs, action_limit or 1.0)
    if hasattr(env, "get_observations") and hasattr(env, "num_actions"):
        return RslRlEnv(env)
    if hasattr(env, "step") and any(hasattr(each, "num_envs") for each in simulator_layers(env)):
        return GymnasiumSimulator(env)
    return None


class SimulatorVector(VectorEnv[Any, Any, Any]):
    """A simulator as a vector env that resets in the same step.

    Where the simulator gives no last observation, the step's own stands in for it, so an episode
    that is cut short is bootstrapped from that one's value.
    """

    def __init__(self, simulator: Simulator) -> None:
        self.simulator = simulator
        self.num_envs = simulator.num_envs
        self.single_observation_space = simulator.observation_space
        self.single_action_space = simulator.action_space
        self.observation_space = batch_space(simulator.observation_space, self.num_envs)
        self.action_space = batch_space(simulator.action_space, self.num_envs)
        theirs = getattr(simulator.unwrapped, "metadata", {})
        self.metadata = {**theirs, "autoreset_mode": AutoresetMode.SAME_STEP}

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        """Start a new episode in every env."""
        return self.simulator.reset(seed), {}

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        """Step every env."""
        before = self.simulator.observations
        step = self.simulator.step(torch.as_tensor(actions, device=self.simulator.device))
        info = plain_info(step.info)
        info["final_obs"] = before if step.final_observations is None else step.final_observations
        return step.observations, step.rewards, step.dones & ~step.timeouts, step.timeouts, info

    def render(self) -> Any:
        """Render the first env."""
        return [self.simulator.render()]

    def close_extras(self, **_: object) -> None:
        """Close the simulator."""
        self.simulator.close()


def plain_info(info: Any) -> dict[str, Any]:
    """Leave out of a simulator's info what its adapter has read, and give success SB3's name."""
    plain = {key: value for key, value in info.items() if key not in _OURS}
    if isinstance(final := plain.get("final_info"), dict):
        plain["final_info"] = plain_info(final)
    if "success" in plain:
        plain.setdefault("is_success", plain["success"])
    return plain
