"""Code whose state a resume must bring back, though none of it has a `state_dict`."""

import copy
import os
import signal
import socket
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import nn

import berth

WORLD = {"time": 0}


class World(gym.Env):
    """Its simulator is one to a process, and draws from NumPy's global generator."""

    observation_space = gym.spaces.Box(-99, 99, (2,))
    action_space = gym.spaces.Discrete(2)
    rival = None

    def reset(self, *, seed=None, options=None):
        WORLD["time"] = 0
        return np.float32([0, 0]), {}

    def step(self, action):
        WORLD["time"] += 1
        seen = np.float32([WORLD["time"] / 10, np.random.random()])
        theirs = self.rival.predict(seen, deterministic=True)[0] if self.rival else 0
        return np.float32(seen + action + theirs), 1.0, WORLD["time"] == 10, False, {}


class Maze(World):
    def __init__(self):
        self.walls = np.random.default_rng().random(4)


class League(BaseCallback):
    """It installs a rival and an optimiser, and afterwards updates that same rival in place."""

    rounds = 0

    def _on_step(self):
        return True

    def _on_rollout_start(self):
        self.rounds += 1
        model = self.model
        if self.rounds == 2:
            spaces = model.observation_space, model.action_space
            self.rival = ActorCriticPolicy(*spaces, lambda _: 0.0, net_arch=[64, 64])
            groups = [{"params": [parameter]} for parameter in model.policy.parameters()]
            model.policy.optimizer = torch.optim.RMSprop(groups)
            rate = 0.01 / self.rounds
            model.lr_schedule = lambda _: rate
        if self.rounds >= 2:
            self.rival.load_state_dict(copy.deepcopy(model.policy.state_dict()))
            self.rival.action_net.bias.data[self.rounds % 2] += 9
            self.training_env.set_attr("rival", self.rival)


class Curious(berth.PPO):
    def _setup_model(self):
        super()._setup_model()
        self.parts = {"nets": [nn.Sequential(nn.Linear(self.observation_space.shape[0], 2))]}
        self.policy.optimizer.add_param_group({"params": list(self.parts["nets"][0].parameters())})

    def extra_loss(self, batch):
        values = self.policy.predict_values(batch.observations)
        return (self.parts["nets"][0](batch.observations) - values).square().mean()


class Remote(berth.PPO):
    def __init__(self, *arguments, token=None, **named):
        self.token = token
        super().__init__(*arguments, **named)

    def _setup_model(self):
        assert self.token == os.environ["TOKEN"]
        super()._setup_model()


class Diary(gym.Wrapper):
    """It writes down each step that it takes, and shapes the reward by their count."""

    steps = 0

    def step(self, action):
        self.steps += 1
        with Path("steps.txt").open("a") as file:
            print(self.steps, file=file)
        observation, reward, *rest = super().step(action)
        return observation, reward + 1 / self.steps, *rest


class Rig(gym.Env):
    """It is driven over a connection, and has no episodes."""

    observation_space = gym.spaces.Box(-1, 1, (1,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self):
        self.link, self.far_end = socket.socketpair()

    def reset(self, *, seed=None, options=None):
        return np.float32([0]), {}

    def step(self, action):
        with Path("steps.txt").open("a") as file:
            print(action, file=file)
        return np.float32([0]), 0.0, False, False, {}


class Slowing(gym.Wrapper):
    """From its 33rd step, while the file `slow` exists, each takes `seconds`."""

    def __init__(self, env, seconds):
        super().__init__(env)
        self.seconds, self.steps = seconds, 0

    def step(self, action):
        self.steps += 1
        if self.steps > 32 and Path("slow").exists():
            Path("slowed").touch()
            time.sleep(self.seconds)
        return super().step(action)


class Once(BaseCallback):
    """At a timestep it stops the run, fails or renames its folder, unless it has done so before."""

    def __init__(self, action, at):
        super().__init__()
        self.action, self.at = action, at

    def _on_step(self):
        if self.num_timesteps == self.at and not Path("done").exists():
            Path("done").touch()
            if self.action == "rename":
                Path("run").rename("renamed")
            elif self.action == "stop":
                os.kill(os.getpid(), signal.SIGTERM)
            else:
                raise OSError("a passing fault")
        return True


def remote(token, pay):
    if token != os.environ["TOKEN"]:
        raise ValueError(f"{token} is not accepted")
    sent = []

    def reward(_):
        sent[:] = [f"Bearer {token}"]
        return pay[0] + pay[1]

    return gym.wrappers.TransformReward(gym.make("CartPole-v1"), reward)


def linear(remaining):
    return 3e-4 * remaining


def labelled(label):
    return gym.make("CartPole-v1") if isinstance(label, str) else None
