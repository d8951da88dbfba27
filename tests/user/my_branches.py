"""Envs and callbacks whose state could undo a fork's new values."""

import json
import os
import signal
from pathlib import Path

import gymnasium as gym
import numpy as np
from stable_baselines3.common.callbacks import BaseCallback


class Dial(gym.Env):
    """It pays `pay` a step, from a table that it builds at its first reset."""

    observation_space = gym.spaces.Box(-1, 1, (2,))
    action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, pay=1.0, wind=0.0, level=0, breaks_above=None):
        self.pay, self.wind, self.level, self.breaks_above = pay, wind, level, breaks_above
        self.table, self.is_built = None, False
        self.resets = 0
        self.rival, self.friends = 0.0, None

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if not self.is_built:
            self.table, self.is_built = [self.pay], True
        self.resets += 1
        self.wind += 1  # it drifts from the argument
        self.age = 0
        return self._observe(), {}

    def step(self, action):
        if self.breaks_above is not None and self.pay > self.breaks_above:
            raise RuntimeError("too much")
        self.age += 1
        info = {"wind": self.wind, "resets": self.resets, "cost": self.pay, "rival": self.rival}
        info["level"] = self.level
        return self._observe(), self.table[0], False, self.age == 4, info

    def _observe(self):
        return self.np_random.uniform(-1, 1, 2).astype(np.float32)


class Notes(BaseCallback):
    """It writes what the model trains with, at each rollout, into its run's folder."""

    def __init__(self, label="", stride=1):
        super().__init__()
        self.label, self.stride, self.count = label, stride, 0

    def _on_training_start(self):
        self.path = Path(self.logger.get_dir()) / "notes.jsonl"
        self.text = os.path.join(self.logger.get_dir(), "last.txt")

    def _on_step(self):
        return True

    def _on_rollout_start(self):
        self.count += self.stride
        model = self.model
        optimizer = getattr(model, "critic", model.policy).optimizer
        buffer = getattr(model, "replay_buffer", None)
        row = {"timesteps": model.num_timesteps, "count": self.count, "label": self.label}
        row |= {key: optimizer.param_groups[0][key] for key in ("lr", "eps")}
        row["updates"] = max((int(each["step"]) for each in optimizer.state.values()), default=0)
        row["rows"] = buffer and buffer.pos
        row["entropy"] = float(getattr(model, "ent_coef_tensor", 0))
        with self.path.open("a") as file:
            file.write(json.dumps(row) + "\n")
        Path(self.text).write_text(str(model.num_timesteps))
        self.logger.record("elo", -abs(model.num_timesteps - 32))


class Rival(BaseCallback):
    """It gives evaluation's envs a new rival once, as self-play does."""

    def _on_training_start(self):
        self.evaluation_env.set_attr("rival", 1.0)

    def _on_step(self):
        if self.num_timesteps == 20:
            self.evaluation_env.set_attr("rival", self.evaluation_env.get_attr("rival")[0] + 6)
        return True


class Killed(BaseCallback):
    """It kills its process at a step, if it is the first to find the file `kill`."""

    def __init__(self, at):
        super().__init__()
        self.at = at

    def _on_step(self):
        if self.num_timesteps == self.at:
            try:
                os.unlink("kill")
            except FileNotFoundError:
                return True
            os.kill(os.getpid(), signal.SIGKILL)
        return True


class Derived(BaseCallback):
    """It works values out of the model's own at the start, and has a stage that is like one."""

    def _on_training_start(self):
        self.horizons = [1 / (1 - self.model.gamma)]
        self.began, self.steps = self.model.num_timesteps, 0
        self.stage, self.is_done = 1, False

    def _on_step(self):
        self.steps += 1
        if self.steps == 2:
            self.stage, self.is_done = 2, True
            self.model.get_env().set_attr("friends", np.ones(2))
        if self.steps == 1:
            self.inverse = 1 / self.model.tau
        if not hasattr(self, "lag"):
            self.lag = 1 / self.model.tau
        if not hasattr(self, "first_step"):
            self.first_step = self.steps
        self.logger.record("lag", self.lag + self.first_step)
        shown = {"horizon": self.horizons[0], "began": self.began, "steps": self.steps}
        shown |= {"stage": self.stage + self.is_done}
        shown["friends"] = np.sum(self.training_env.get_attr("friends")[0] if self.steps > 1 else 0)
        for name, value in shown.items():
            self.logger.record(name, float(value))
        return True
