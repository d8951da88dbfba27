"""A researcher's code for the learner: curricula, vec-envs, wrappers, schedules and subclasses."""

import io

import stable_baselines3 as sb3
import torch
from my_levels import Reacher
from stable_baselines3.common import callbacks as stock
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecEnvWrapper, VecNormalize

import berth


def ramp(remaining):
    return 1e-3 * remaining**2 + 1e-5


def no_argument():
    return 1e-3


class Tally(stock.BaseCallback):
    rollouts = 0

    def _on_step(self):
        return True

    def _on_rollout_end(self):
        self.rollouts += 1


class Curriculum(Tally):
    """It starts from level 1 whenever training starts, and raises the level in mid-episode."""

    def _on_training_start(self):
        self.rollouts = 0
        self.raise_level()

    def _on_rollout_end(self):
        super()._on_rollout_end()
        self.raise_level()
        self.model.ent_coef += 0.01

    def raise_level(self):
        self.training_env.env_method("set_level", 1 + self.rollouts)

    def state_dict(self):
        return {"rollouts": torch.tensor(self.rollouts)}

    def load_state_dict(self, state):
        self.rollouts = state["rollouts"].item()


class Direct(Curriculum):
    def raise_level(self):
        for env in self.training_env.envs:
            env.unwrapped.level = 1 + self.rollouts


class Generous(stock.BaseCallback):
    def _on_step(self):
        if self.n_calls % 7 == 0:
            self.training_env.env_method("add_bonus")
        return True


class Unsaveable(Tally):
    def state_dict(self):
        return {"text": io.StringIO()}

    def load_state_dict(self, state):
        raise AssertionError("there is nothing to load")


def sb3s_callbacks():
    patience = stock.StopTrainingOnNoModelImprovement(100)
    envs = make_vec_env("CartPole-v1", seed=5)
    evaluation = stock.EvalCallback(envs, None, patience, 2, 12, "scores", deterministic=False)
    snapshots = stock.EveryNTimesteps(25, stock.CheckpointCallback(2, "snapshots"))
    return stock.CallbackList([evaluation, snapshots, stock.StopTrainingOnMaxEpisodes(1000)])


class Bonus(VecEnvWrapper):
    def __init__(self, venv, size=0.1):
        super().__init__(venv)
        self.size, self.steps = size, 0

    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        observations, rewards, dones, infos = self.venv.step_wait()
        self.steps += 1
        return observations, rewards + self.size * self.steps, dones, infos

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


def vec_env(n_envs=3, level=1, normalize=False):
    envs = make_vec_env(Reacher, n_envs, env_kwargs={"level": level})
    return VecNormalize(envs, clip_obs=3) if normalize else envs


def three():
    return vec_env()


def spread():
    import supersuit
    from mpe2 import simple_spread_v4

    envs = supersuit.pettingzoo_env_to_vec_env_v1(simple_spread_v4.parallel_env(max_cycles=6))
    return supersuit.concat_vec_envs_v1(envs, 2, num_cpus=0, base_class="stable_baselines3")


class Shrinking(berth.PPO):
    """Its penalty grows, from state that only its state_dict has."""

    def __init__(self, *arguments, **named):
        super().__init__(*arguments, **named)
        self._calls = [0]

    def extra_loss(self, batch):
        self._calls[0] += 1
        return self._calls[0] * self.policy.predict_values(batch.observations).square().mean()

    def state_dict(self):
        return {"calls": self._calls}

    def load_state_dict(self, state):
        self._calls = state["calls"]


class Auxiliary(sb3.PPO):
    """Written for stock SB3, with a head and an optimiser that are saved in SB3's way."""

    def _setup_model(self):
        super()._setup_model()
        self.head = torch.nn.Linear(self.observation_space.shape[0], 1).to(self.device)
        self.head_optimizer = torch.optim.Adam(self.head.parameters(), 0.1)

    def _get_torch_save_params(self):
        modules, tensors = super()._get_torch_save_params()
        return [*modules, "head", "head_optimizer"], tensors

    def train(self):
        super().train()
        for batch in self.rollout_buffer.get(16):
            self.head_optimizer.zero_grad()
            self.head(batch.observations).square().mean().backward()
            self.head_optimizer.step()
        self.logger.record("train/head", self.head.weight.sum().item())


CALLS = []


def counting(remaining):
    CALLS.append(remaining)
    return 1e-3 / len(CALLS)


class Once(stock.BaseCallback):
    """It changes something once, deep in the model or an env."""

    def __init__(self, change):
        super().__init__()
        self.change = change

    def _on_step(self):
        if self.num_timesteps == 8:
            model, envs = self.model, self.training_env
            if self.change == "noise":
                for noise in model.action_noise.noises:
                    noise._sigma = noise._sigma / 2
            elif self.change == "normaliser":
                model.get_vec_normalize_env().training = False
            elif self.change == "hook":
                model.policy.action_net.bias.register_hook(lambda gradient: gradient / 2)
            else:
                envs.envs[0].unwrapped.init_qpos[1] = 2
        return True
