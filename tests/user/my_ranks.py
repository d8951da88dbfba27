"""A user's code for runs with several ranks."""

import itertools
import json
import os
import shutil
import signal
import tempfile
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import torch
import torch.distributed as dist
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import DummyVecEnv
from torch import nn

import berth


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


class Buffer(RolloutBuffer):
    def get(self, batch_size=None):
        for batch in super().get(batch_size):
            yield batch._replace(advantages=batch.advantages.clamp(max=3))


class Predicting(berth.PPO):
    def extra_modules(self):
        return {"head": nn.Linear(4, 1)}

    def extra_loss(self, batch):
        features = self.policy.predict_values(batch.observations) + self.head(batch.observations)
        return (features.flatten() - batch.advantages).square().mean()


class Choosy(Predicting):
    def extra_loss(self, batch):
        loss = super().extra_loss(batch)
        return loss if loss.item() >= 0 else 0.0


class Calm(berth.SAC):
    def extra_actor_loss(self, batch):
        loss = self.actor(batch.observations, deterministic=True).square().mean()
        return loss if loss.item() >= 0 else 0.0


class Normed(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 6)
        self.layers = nn.Sequential(nn.Linear(4, 6, bias=False), nn.BatchNorm1d(6), nn.Tanh())

    def forward(self, observations):
        return self.layers(observations)


class Rare(BaseFeaturesExtractor):
    """A few samples reach one layer, so on some ranks it has no gradient."""

    def __init__(self, space):
        super().__init__(space, 4)
        self.layer = nn.Linear(4, 4)

    def forward(self, observations):
        far = observations[:, 3:].abs() > 1.1
        return observations + far * self.layer(observations) if far.any() else observations


class Curious(berth.PPO):
    """Its bonus depends on the whole batch, on each row's place, and on what it has seen."""

    def extra_modules(self):
        return {"scaler": nn.BatchNorm1d(2, affine=False, momentum=None)}

    def extra_reward(self, batch):
        self.scaler(batch.next_observations)
        scaled = (batch.next_observations - self.scaler.running_mean).abs().sum(1)
        by_env = scaled.reshape(-1, self.n_envs) * torch.arange(1, self.n_envs + 1)
        return (by_env / by_env.std()).flatten()


class CuriousDQN(berth.DQN):
    extra_modules, extra_reward = Curious.extra_modules, Curious.extra_reward


class Lagrangian(berth.PPO):
    """Its multiplier follows the rollout's rewards, which it pools if it is asked to."""

    multiplier = 0.0

    def __init__(self, *arguments, pools=False, **named):
        super().__init__(*arguments, **named)
        self.pools, self.rank_clock = pools, time.time()

    def train(self):
        mean = torch.tensor(self.rollout_buffer.rewards.mean())
        if self.pools:
            dist.all_reduce(mean)
        self.multiplier += 0.001 * mean.item()
        self.rank_clock += 1
        super().train()

    def extra_loss(self, batch):
        return self.multiplier * self.policy.predict_values(batch.observations).square().mean()


class Centring(berth.PPO):
    def train(self):
        self.centre()
        super().train()

    def centre(self):
        self.rollout_buffer.returns -= self.rollout_buffer.returns.mean()


class OwnUpdate(berth.PPO):
    def train(self):
        self._n_updates += 1


class Numbered(gym.Env):
    """Its reward is drawn from its first seed, and it counts its own steps."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float32)
    action_space = gym.spaces.Discrete(2)

    def __init__(self):
        self.level, self.steps = None, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if self.level is None:
            self.level = int(self.np_random.integers(1, 1000))
        self.age = 0
        return self._observe(), {}

    def step(self, action):
        self.age += 1
        self.steps += 1
        return self._observe(), float(self.level), self.age == 3 + self.level % 4, False, {}

    def _observe(self):
        return np.float32([self.level, self.age])


class Witness(BaseCallback):
    """Writes what it sees at the end of training, under one name on every rank."""

    def __init__(self, file):
        super().__init__()
        self.file = file

    def _on_training_start(self):
        self.rewards = np.zeros(self.training_env.num_envs)
        self.rollouts = 0

    def _on_step(self):
        self.rewards += self.model.get_vec_normalize_env().get_original_reward()
        return True

    def _on_rollout_end(self):
        self.rollouts += 1

    def _on_training_end(self):
        seen = {name: self.training_env.get_attr(name) for name in ("level", "steps")}
        seen |= {"episodes": [episode["r"] for episode in self.model.ep_info_buffer]}
        seen |= {"timesteps": self.num_timesteps, "rollouts": self.rollouts, "rank": rank()}
        seen |= {"rewards": self.rewards.tolist()}
        Path(f"{self.file}.tmp").write_text(json.dumps(seen | {"draw": np.random.rand()}))
        os.replace(f"{self.file}.tmp", self.file)


class Tidy(BaseCallback):
    """Keeps only its latest files, whose names differ between the ranks."""

    def __init__(self, folder):
        super().__init__()
        self.folder = Path(folder)

    def _on_step(self):
        return True

    def _on_rollout_end(self):
        import wandb

        wandb.log({"tidy": 1})
        if rank():
            time.sleep(0.1)  # so that it finds rank 0's
        self.folder.mkdir(exist_ok=True)
        for old in self.folder.glob("best_*"):
            old.unlink()
        shutil.rmtree(self.folder / "copies", ignore_errors=True)
        (self.folder / "copies").mkdir(exist_ok=True)
        best = self.folder / f"best_{self.num_timesteps}_{rank()}"
        with tempfile.NamedTemporaryFile("w", dir=self.folder, delete=False) as file:
            file.write("model")
        os.replace(file.name, best)
        shutil.copy2(best, self.folder / "copies" / best.name)


class Described(Numbered):
    """It writes a file for a simulator, which reads it without Python's `open`."""

    def __init__(self, folder, fails_on=None):
        super().__init__()
        self.file, self.fails_on = Path(folder, f"{os.getpid()}.xml"), fails_on

    def step(self, action):
        self.file.parent.mkdir(exist_ok=True)
        self.file.write_text("body")
        os.close(os.open(self.file, os.O_RDONLY))
        if self.steps == 40 and rank() == self.fails_on:
            raise ValueError("the simulator broke")
        return super().step(action)


class Diarist(Numbered):
    """It starts a file of its own when it is made, and marks each step there."""

    def __init__(self, file):
        super().__init__()
        is_rank_1 = psutil.Process().cmdline()[-1] == "berth rank 1"  # the ranks have not met yet
        self.file = Path(f"{file}.{is_rank_1:d}")
        self.file.write_text("")

    def step(self, action):
        with self.file.open("a") as file:
            file.write(".")
        return super().step(action)


def batch(n_envs=4):
    return DummyVecEnv([Numbered] * n_envs)


class Strike(BaseCallback):
    """Does something on one rank alone, unless the file `spared` exists."""

    def __init__(self, how, who, at):
        super().__init__()
        self.how, self.who, self.at = how, who, at

    def _on_step(self):
        if rank() != self.who or self.num_timesteps != self.at or os.path.exists("spared"):
            return True
        return getattr(self, self.how)() is None

    def end_training(self):
        return False

    def fail(self):
        raise ValueError("the callback was asked to fail")

    def die(self):
        os.kill(os.getpid(), signal.SIGKILL)

    def sleep_for_ever(self):
        time.sleep(1000)

    def hold_the_lock(self):
        sum(itertools.repeat(0))

    def nudge_a_weight(self):
        with torch.no_grad():
            self.model.policy.value_net.bias += 1e-3

    def freeze(self):
        self.model.policy.value_net.requires_grad_(False)

    def add_an_epoch(self):
        self.model.n_epochs += 1

    def train_again(self):
        self.model.rollout_buffer.full = True
        self.model.train()

    def wait_at_gate(self):
        Path("gate").touch()
        while not os.path.exists("go"):
            time.sleep(0.02)
