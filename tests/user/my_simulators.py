"""One small task in each shape that GPU simulators have, following each simulator's source.

Points should move to the origin. Like the real ones, they write into the same tensors at each step.
tests/simulators/contracts.py holds them and the real ones to the same facts.
"""

import copy
import itertools
import os
import pickle
import signal
import types

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common.callbacks import BaseCallback
from torch.utils._pytree import tree_leaves

LIMIT = 7


class Points:
    max_episode_length = LIMIT

    def __init__(self, num_envs=8, fault=None):
        self.num_envs, self.fault = num_envs, fault
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self.at = torch.zeros(num_envs, 2, device=self.device)
        self.episode_length_buf = torch.zeros(num_envs, dtype=torch.long, device=self.device)
        self.rows = torch.arange(num_envs, device=self.device)
        self.common_step_counter = 0

    def restart(self, done):
        """It draws nothing, so that two runs can be compared step by step."""
        turn = self.rows + self.common_step_counter
        fresh = torch.stack([turn.sin(), (2 * turn).cos()], 1)
        self.at.copy_(torch.where(done[:, None], fresh, self.at))
        self.episode_length_buf.masked_fill_(done, 0)

    def move(self, actions):
        assert actions.device == self.at.device
        self.at += 0.2 * actions.clamp(-2, 2)
        self.episode_length_buf += 1
        self.common_step_counter += 1
        if self.common_step_counter == self.fault:
            self.at[3] = torch.nan
        distance = self.at.norm(dim=1)
        return -distance, distance > 1.5, self.episode_length_buf >= self.max_episode_length

    def privileged(self):
        return torch.cat([self.at, self.episode_length_buf[:, None] / LIMIT], 1)


class IsaacLab(Points, gym.Env):
    """Five values, groups of observations, unbounded actions, and no last observation."""

    single_action_space = gym.spaces.Box(-np.inf, np.inf, (2,))
    cfg = types.SimpleNamespace(is_finite_horizon=False)

    def observe(self):
        return {"policy": self.at, "critic": self.privileged()}

    def reset(self, seed=None, options=None):
        self.restart(self.rows >= 0)
        return self.observe(), {}

    def step(self, actions):
        rewards, terminated, truncated = self.move(actions)
        self.restart(terminated | truncated)
        log = {"Episode_Reward/distance": -rewards.mean(), "level": 2}
        return self.observe(), rewards, terminated, truncated, {"log": log}


def isaac_lab(num_envs=8, **more):
    return gym.wrappers.OrderEnforcing(IsaacLab(num_envs, **more))


class Nested(IsaacLab):
    def observe(self):
        more = {"height_scan": self.at} if self.fault == "more" else {}
        return {"policy": {"at": self.at}, "critic": {"secret": self.privileged()}, **more}


class Averaged(IsaacLab):
    def step(self, actions):
        observations, rewards, *rest = super().step(actions)
        return observations, rewards.mean(), *rest


class Terrain:
    """Four kinds of ground, dealt out in blocks with the flat one first."""

    def __init__(self, num_envs, device):
        levels, kinds = torch.meshgrid(torch.arange(100.0), torch.arange(4.0), indexing="ij")
        self.terrain_origins = torch.stack([levels, kinds, 0 * kinds], 2).to(device)
        self.terrain_types = torch.arange(num_envs, device=device) * 4 // num_envs
        self.terrain_levels = torch.full((num_envs,), 3, device=device)
        self.env_origins = self.terrain_origins[self.terrain_levels, self.terrain_types]

    def update_env_origins(self, env_ids, move_up, move_down):
        levels = (self.terrain_levels[env_ids] + 1 * move_up - 1 * move_down).clamp(0, 99)
        self.terrain_levels[env_ids] = levels
        self.env_origins[env_ids] = self.terrain_origins[levels, self.terrain_types[env_ids]]


class Rough(IsaacLab):
    """A robot that walks for a whole episode goes up a level, and any other down one.

    Each step pays the kind of its ground.
    """

    def __init__(self, num_envs=8):
        super().__init__(num_envs)
        self.scene = types.SimpleNamespace(terrain=Terrain(num_envs, self.device))
        self.walked = torch.zeros_like(self.rows)

    def restart(self, done):
        far = self.walked[done] >= LIMIT
        self.scene.terrain.update_env_origins(self.rows[done], far, ~far)
        self.walked.masked_fill_(done, 0)
        super().restart(done)

    def move(self, actions):
        *_, truncated = super().move(0 * actions)
        self.walked += 1
        return self.scene.terrain.terrain_types.float(), torch.zeros_like(truncated), truncated

    def step(self, actions):
        *results, _ = super().step(actions)
        return *results, {"log": {"Curriculum/level": self.scene.terrain.terrain_levels.float()}}


class Staged(IsaacLab):
    """Its stage is kept where only its `state_dict` reaches, and a reset sets it back."""

    def __init__(self, num_envs=8):
        super().__init__(num_envs)
        self.stage = itertools.count()

    def state_dict(self):
        return {"stage": int(repr(self.stage)[6:-1])}

    def load_state_dict(self, state):
        self.stage = itertools.count(state["stage"])

    def reset(self, seed=None, options=None):
        self.stage = itertools.count()
        return super().reset()

    def step(self, actions):
        *results, _ = super().step(actions)
        return *results, {"log": {"stage": next(self.stage)}}


class Gymnasium(Points, gym.vector.VectorEnv):
    """Five values, with the last observations and infos of all the envs in one tensor each."""

    metadata = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}  # noqa: RUF012
    single_observation_space = gym.spaces.Box(-np.inf, np.inf, (2,))
    single_action_space = gym.spaces.Box(-1, 1, (2,))
    last = "final_obs"

    def reset(self, *, seed=None, options=None):
        self.restart(self.rows >= 0)
        return self.at, {}

    def step(self, actions):
        rewards, terminated, truncated = self.move(actions)
        done, final = terminated | truncated, {"success": ~terminated, "distance": -rewards}
        final["episode"] = {"episode_len": self.episode_length_buf.clone()}
        info = {self.last: self.at.clone(), f"_{self.last}": done, "final_info": final}
        self.restart(done)
        if self.fault == "last":
            info[self.last][3] = torch.nan
        return self.at, rewards, terminated, truncated, info


class ManiSkill(Gymnasium):
    """It has last observations only in a step that ends an episode, and waits to find that out."""

    last = "final_observation"
    auto_reset = True
    ignore_terminations = False

    def step(self, actions):
        *results, info = super().step(actions)
        if self.fault == "hasty" or info["_final_observation"].any():
            return *results, info | {"success": torch.zeros_like(self.rows, dtype=torch.bool)}
        return *results, info["final_info"]


class RslRl(Points):
    """Four values, with time-outs in the extras. The protocol has no reset."""

    num_actions = 2

    def __init__(self, num_envs=8, **more):
        super().__init__(num_envs, **more)
        self.restart(self.rows >= 0)

    def get_observations(self):
        return {"policy": self.at, "critic": self.privileged()}

    def step(self, actions):
        rewards, terminated, truncated = self.move(actions)
        self.restart(dones := terminated | truncated)
        extras = {"time_outs": truncated, "episode": {"rew_distance": rewards.mean()}}
        return self.get_observations(), rewards, dones.long(), extras


class OlderRslRl(RslRl):
    """Before rsl_rl 3, the critic's observations came in the extras."""

    def get_observations(self):
        return self.at, {"observations": {"critic": self.privileged()}}

    def step(self, actions):
        (observations, more), rewards, dones, extras = super().step(actions)
        return observations, rewards, dones, extras | more


class Genesis(RslRl):
    """It starts once in a process. Until version 1 it then set torch's default device and dtype."""

    started = False

    def __init__(self, num_envs=8, folder=None):
        if Genesis.started:
            raise RuntimeError("Genesis already initialized.")
        Genesis.started = True
        torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
        torch.set_default_dtype(torch.float64)
        if folder:  # as simulators do that load their assets by relative paths
            os.chdir(folder)
            signal.signal(signal.SIGINT, signal.SIG_IGN)
        self.folder = os.getcwd()
        super().__init__(num_envs)

    def move(self, actions):
        plain = torch.zeros(1)
        assert (plain.dtype, plain.device) == (torch.float64, self.at.device)
        assert os.getcwd() == self.folder
        return super().move(actions)


class Centred:
    """A wrapper of no library's class. It learns the mean of what the policy sees."""

    def __init__(self, num_envs=8):
        self.task = RslRl(num_envs)
        self.clock = 0.0
        self.mean = torch.nn.BatchNorm1d(2, momentum=None, affine=False, device=self.device)
        self.latest = None

    def __getattr__(self, name):
        return getattr(self.task, name)

    def get_observations(self):
        seen = self.task.get_observations()
        return seen | {"policy": seen["policy"] + 5 - self.mean.running_mean}

    def step(self, actions):
        seen, *rest = self.task.step(actions)
        self.clock += 0.5
        self.latest = self.get_observations()
        self.mean(seen["policy"] + 5)
        return self.latest, *rest


class Stacked:
    """It shows the last two observations, and forgets those on which episodes end."""

    def __init__(self, num_envs=8):
        self.env = ManiSkill(num_envs)

    def reset(self, seed=None):
        self.before = self.env.reset()[0].clone()
        return self.before.repeat(1, 2), {}

    def step(self, actions):
        now, *rest = self.env.step(actions)
        both, self.before = torch.cat([self.before, now], 1), now.clone()
        return both, *rest


class Standardised(RslRl):
    """The task itself learns the moments of its observations."""

    def __init__(self, num_envs=8):
        super().__init__(num_envs)
        self.obs_mean, self.obs_var = torch.zeros(2), torch.ones(2)

    def step(self, actions):
        self.obs_mean = 0.9 * self.obs_mean + 0.1 * (self.at + 5).mean(0)
        self.obs_var = 0.9 * self.obs_var + 0.1 * self.at.var(0)
        return super().step(actions)


class Spread(Rough):
    """As many of Isaac Lab's tasks do, a reset of all its envs spreads their ages."""

    def reset(self, seed=None, options=None):
        results = super().reset()
        self.episode_length_buf = self.rows % LIMIT
        return results


class Idle(BaseCallback):
    def _on_step(self):
        return True


class Meddler(BaseCallback):
    """It reads and edits SB3's locals and the buffer, and keeps what it saw on the model."""

    def _on_training_start(self):
        self.model.seen = self.seen = []

    def _on_step(self):
        names = ("new_obs", "rewards", "dones", "actions")
        self.seen.append({name: copy.deepcopy(self.locals[name]) for name in names})
        for key in ("terminal_observation", "TimeLimit.truncated"):
            self.seen[-1][key] = [info[key] for info in self.locals["infos"] if key in info]
        ended = [info["episode"] for info in self.locals["infos"] if "episode" in info]
        self.seen[-1]["episodes"] = [(episode["r"], episode["l"]) for episode in ended]
        self.locals["rewards"][0] += 1
        _, second, third, *_ = self.locals["infos"]
        second["TimeLimit.truncated"] = False
        if "episode" in third:
            third["episode"]["r"] += 100
            for part in tree_leaves(third["terminal_observation"]):
                part *= -1
        if hasattr(self.model, "rollout_buffer"):
            self.seen[-1]["stored"] = self.model.rollout_buffer.rewards[: self.n_calls - 1].copy()
        return True

    def _on_rollout_end(self):
        if hasattr(self.model, "rollout_buffer"):
            self.model.rollout_buffer.advantages[:, 1] = 0


class Peeker(BaseCallback):
    """It reads no locals, only the model and the normaliser, and once edits the latter."""

    def _on_training_start(self):
        self.model.seen = self.seen = []

    def _on_step(self):
        if self.n_calls % 3 == 0:
            self.peek()
        if self.n_calls == 10:
            self.training_env.obs_rms.mean += 1
        return True

    def _on_rollout_end(self):
        self.peek()

    def peek(self):
        envs, model = self.training_env, self.model
        raw = {"obs": envs.get_original_obs(), "reward": envs.get_original_reward()}
        counts = [pickle.loads(pickle.dumps(envs)).obs_rms.count, len(model.ep_info_buffer)]
        self.seen.append(copy.deepcopy(raw | {"last": model._last_obs, "counts": counts}))


class Promoting(IsaacLab):
    """Each reset moves a curriculum that is kept in plain attributes."""

    def __init__(self, num_envs=8):
        super().__init__(num_envs)
        self.stage, self.reach = 0, 1.0
        self.grades = torch.zeros_like(self.rows)
        self.noise = torch.zeros(num_envs)

    @torch.no_grad()
    def reset(self, seed=None, options=None):
        self.stage = min(self.stage + 1, 99)
        self.promote(self.rows)
        self.noise[:] = 0
        self.noise += self.common_step_counter
        return super().reset()

    def promote(self, rows):
        self.reach *= 2
        self.grades[rows] = torch.where(rows > 0, self.grades[rows] + 1, self.grades[rows])


class Lasting(IsaacLab):
    """It also gives the last observations."""

    def restart(self, done):
        self.last = {key: part.clone() for key, part in self.observe().items()}
        super().restart(done)

    def step(self, actions):
        *results, info = super().step(actions)
        return *results, info | {"final_obs": self.last}


class Gridded(Lasting):
    """It moves in one of four directions, of which two are barred at each step."""

    single_action_space = gym.spaces.Discrete(4)

    def __init__(self, num_envs=8, **more):
        super().__init__(num_envs, **more)
        self.moves = torch.tensor([[1.0, 0], [0, 1], [-1, 0], [0, -1]], device=self.device)
        self.allowed = torch.ones(num_envs, 4, dtype=torch.bool, device=self.device)
        self.trespasses = torch.zeros((), device=self.device)

    def restart(self, done):
        super().restart(done)
        turn = (self.rows + self.episode_length_buf)[:, None]
        self.allowed.copy_((turn + torch.arange(4, device=self.device)) % 4 < 2)

    def move(self, actions):
        self.trespasses += (~self.allowed.gather(1, actions[:, None])).sum()
        return super().move(self.moves[actions])

    def action_masks(self):
        return self.allowed[:, 1:] if self.fault == "masks" else self.allowed
