"""A simulator whose curriculum follows its count of steps."""

import gymnasium as gym
import torch


class Arena:
    single_action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, num_envs=4):
        self.num_envs = num_envs
        self.common_step_counter = 0
        self.at = torch.zeros(num_envs, 1)

    def reset(self, seed=None):
        return self.at.zero_(), {}

    def step(self, actions):
        self.common_step_counter += 1
        self.at += actions
        ended = torch.full((self.num_envs,), self.common_step_counter % 3 == 0)
        rewards = -self.at.abs().sum(1)
        self.at[ended] = 0
        log = {"steps": self.common_step_counter}
        return self.at, rewards, torch.zeros_like(ended), ended, {"log": log}
