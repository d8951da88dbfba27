"""Berth's six algorithms in a script: one changed import, and subclasses."""

import copy
import inspect
import io
import logging
import zipfile

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnvWrapper

import berth
from berth.jit.program import Backend
from tests.algorithms.parity import assert_alike

OFF_POLICY = {"learning_starts": 8, "batch_size": 8, "train_freq": 4, "buffer_size": 200}
SMALL = {
    "PPO": {"n_steps": 8, "batch_size": 8, "n_epochs": 2},
    "A2C": {"n_steps": 8},
    **dict.fromkeys(("DQN", "SAC", "TD3", "DDPG"), OFF_POLICY),
}


def envs_for(name):
    return make_vec_env("CartPole-v1" if name in ("A2C", "DQN") else "Pendulum-v1", 2, seed=0)


def made(kind, name, **more):
    settings = (
        {"policy_kwargs": {"net_arch": [16]}, "seed": 0, "device": "cpu"} | SMALL[name] | more
    )
    return kind("MlpPolicy", envs_for(name), **settings)


def learned(model, steps=48, **options):
    return model.learn(steps, log_interval=None, **options)


@pytest.mark.parametrize("name", SMALL)
def test_a_script_gets_what_sb3_would_give_it(name, tmp_path, caplog):
    def script(kind):
        model = made(kind, name, tensorboard_log=str(tmp_path / kind.__module__))
        live = model.policy.state_dict()
        learned(model, progress_bar=True)
        assert all(map(torch.equal, live.values(), model.policy.state_dict().values()))
        model.save(archive := io.BytesIO())
        assert "fast_engine" not in zipfile.ZipFile(archive).read("data").decode()
        model = kind.load(archive, envs_for(name), device="cpu")
        model.set_env(envs_for(name))
        evaluation = EvalCallback(envs_for(name), eval_freq=99)
        return learned(learned(model), callback=evaluation, reset_num_timesteps=False)

    with caplog.at_level(logging.INFO, "berth"):
        ours, theirs = script(getattr(berth, name)), script(getattr(sb3, name))
    assert_alike(ours, theirs)
    assert (ours.fast_engine.backend, caplog.messages) == (Backend("native"), [])
    assert ours.fast_engine.jit.recorder.replays > 10
    assert len(list(tmp_path.glob(f"*/{name}_[12]"))) == 4


@pytest.mark.parametrize("name", SMALL)
def test_it_is_sb3s_class_with_its_signatures(name):
    def outline(method):
        return [(p.name, p.default, p.kind) for p in inspect.signature(method).parameters.values()]

    ours, theirs = getattr(berth, name), getattr(sb3, name)
    assert (issubclass(ours, theirs), ours.__name__) == (True, name)
    for method in ("__init__", "learn", "train", "load", "predict", "collect_rollouts", "save"):
        assert outline(getattr(ours, method)) == outline(getattr(theirs, method)), method


@pytest.mark.parametrize("device", ["cuda", "cuda:3", 3, torch.device("cuda:1"), "cuda:259", "gpu"])
def test_a_device_that_cannot_be_had_raises(device):
    if torch.cuda.is_available():
        pytest.skip("this node has a GPU")
    made(sb3.A2C, "A2C").save(archive := io.BytesIO())
    with pytest.raises(berth.BerthError, match="device="):
        made(berth.A2C, "A2C", device=device)
    with pytest.raises(berth.BerthError, match="device="):
        berth.A2C.load(archive, device=device)


class Hiding(FlattenExtractor):
    def __init__(self, space):
        super().__init__(space)
        self.layers = [torch.nn.Linear(2, 2)]


def test_a_dummy_vec_env_is_stepped_as_it_would_step_itself():
    class Tally(gym.Wrapper):
        """Reports one dict again and again, which only a copy keeps as it was."""

        def __init__(self, env):
            super().__init__(env)
            self.tally = {"r": 0.0, "l": 0}

        def step(self, action):
            *results, info = self.env.step(action)
            self.tally["l"] += 1
            return *results, {"episode": self.tally} if self.tally["l"] % 7 == 0 else info

    def collected(algorithm):
        envs = DummyVecEnv([lambda: Tally(gym.make("CartPole-v1", max_episode_steps=15))] * 3)
        model = algorithm("MlpPolicy", envs, n_steps=64, seed=0).learn(1)
        return model.rollout_buffer, [*model.ep_info_buffer], envs.buf_obs[None]

    (ours, *our_ends), (theirs, *their_ends) = collected(berth.PPO), collected(sb3.PPO)
    for name in ("observations", "rewards", "episode_starts", "returns"):
        np.testing.assert_allclose(getattr(ours, name), getattr(theirs, name), atol=1e-4)
    np.testing.assert_equal(our_ends, their_ends)


def test_a_dummy_vec_env_whose_step_was_replaced_keeps_it():
    envs = make_vec_env("CartPole-v1")
    step_wait = envs.step_wait
    envs.step_wait = lambda: ((found := step_wait())[0], 3 * found[1], *found[2:])
    model = berth.PPO("MlpPolicy", envs, n_steps=64).learn(1)
    assert set(model.rollout_buffer.rewards.flat) == {3}


def test_the_policy_is_audited(caplog):
    learned(made(berth.A2C, "A2C", policy_kwargs={"features_extractor_class": Hiding}))
    [warning] = caplog.messages
    assert "layers[0] is a hidden Linear" in warning


def test_a_loop_of_the_users_own_is_guarded_and_sees_gradients():
    def own_loop(kind):
        model = learned(made(kind, "PPO"))
        norms = [model.policy.value_net.weight.grad.norm()]
        _, callback = model._setup_learn(48)
        for _ in range(3):
            model.policy.load_from_vector(model.policy.parameters_to_vector() * 0.9)
            model.collect_rollouts(model.env, callback, model.rollout_buffer, 8)
            model.train()
            norms.append(model.policy.value_net.weight.grad.norm())
        return model, norms

    (ours, our_norms), (theirs, their_norms) = own_loop(berth.PPO), own_loop(sb3.PPO)
    assert_alike(ours, theirs)
    torch.testing.assert_close(our_norms, their_norms, rtol=1e-3, atol=1e-5)


def test_a_subclass_may_use_any_name_that_sb3_leaves_free():
    engine = learned(made(berth.SAC, "SAC")).fast_engine
    stock = set(dir(learned(made(sb3.SAC, "SAC"))))
    taken = {name: "mine" for name in dir(engine) if name not in stock and name[:2] != "__"}
    model = learned(made(type("Mine", (berth.SAC,), taken), "SAC"))
    assert_alike(model, learned(made(sb3.SAC, "SAC")))
    assert {"_updates", "_prepare", "backend"} <= taken.keys() - vars(model).keys()


class Penalties:
    """Each is plain Python: it counts, draws random numbers and branches on a value."""

    def _setup_model(self):
        super()._setup_model()
        self.calls, self.head = (
            0,
            torch.nn.Linear(self.observation_space.shape[0], 1).to(self.device),
        )
        if hasattr(self.policy, "optimizer") and self.policy.optimizer:
            self.policy.optimizer.add_param_group({"params": self.head.parameters()})

    def extra_modules(self):
        return {"head": self.head}

    def penalty(self, network, batch):
        self.calls += 1
        size = sum(p.square().sum() for p in network.parameters()) * torch.rand(()) / self.calls
        if self.calls % 3 and size.item() > 0:
            return size + self.head(batch.observations).square().mean() + batch.actions.sum()
        return size if self.calls % 2 else 0

    def extra_loss(self, batch):
        return self.penalty(self.policy.q_net if hasattr(self, "q_net") else self.policy, batch)

    def extra_actor_loss(self, batch):
        return self.penalty(self.actor, batch)

    def extra_critic_loss(self, batch):
        return self.penalty(self.critic, batch) + self.critic(*batch[:2])[-1].mean()

    def extra_ent_coef_loss(self, batch):
        return 9 * self.log_ent_coef.sum()


def penalised(name, backend, **more):
    model = made(type("Penalised", (Penalties, getattr(berth, name)), {}), name, **more)
    model.fast_engine.start(backend)
    return learned(model, 96)


@pytest.mark.parametrize(
    ("name", "more", "runs_on"),
    [
        *((name, {}, "native") for name in ("PPO", "A2C", "DQN")),
        ("PPO", {"target_kl": 1e-4, "learning_rate": 3e-3}, "native"),
        ("PPO", {"policy_kwargs": {"optimizer_class": torch.optim.SGD}}, "eager"),
        *((name, {}, "eager") for name in ("SAC", "TD3", "DDPG")),
    ],
)
def test_extra_losses_count_alike_on_the_engine_and_in_sb3s_own_train(name, more, runs_on):
    fast, slow = penalised(name, Backend("native"), **more), penalised(name, None, **more)
    assert fast.fast_engine.backend == Backend(runs_on)
    assert fast.calls == slow.calls > 3
    assert_alike(fast, slow)
    torch.testing.assert_close(fast.head.weight, slow.head.weight, rtol=1e-3, atol=1e-5)


def test_an_extra_loss_is_the_same_as_a_term_in_the_loss():
    class Valued(berth.A2C):
        def extra_loss(self, batch):
            values = self.policy.predict_values(batch.observations).flatten()
            return 2 * (values - batch.returns).square().mean()

    ours, theirs = learned(made(Valued, "A2C")), learned(made(sb3.A2C, "A2C", vf_coef=2.5))
    logged = ours.logger.name_to_value
    assert logged.pop("train/extra_loss") == pytest.approx(2 * logged["train/value_loss"], rel=1e-4)
    assert_alike(ours, theirs)
    assert learned(copy.deepcopy(ours, {id(ours.env): ours.env})).fast_engine.backend


def test_an_extra_loss_that_is_not_one_number_is_refused():
    kind = type("Unreduced", (berth.PPO,), {"extra_loss": lambda self, batch: batch.returns})
    with pytest.raises(berth.BerthError, match=r"returned the shape \(8,\). Take the mean"):
        learned(made(kind, "PPO"))


def test_in_an_extra_loss_the_latest_distribution_is_the_minibatchs():
    class Exploring(berth.PPO):
        def extra_loss(self, batch):
            return -0.5 * self.policy.action_dist.entropy().mean()

    ours, theirs = learned(made(Exploring, "PPO")), learned(made(sb3.PPO, "PPO", ent_coef=0.5))
    del ours.logger.name_to_value["train/extra_loss"]
    assert_alike(ours, theirs)


@pytest.mark.parametrize(
    ("name", "method", "more"),
    [
        ("SAC", "extra_loss", {}),
        ("PPO", "extra_actor_loss", {}),
        ("SAC", "extra_ent_coef_loss", {"ent_coef": 0.1}),
    ],
)
def test_a_method_for_a_loss_that_is_not_there_gets_a_warning(name, method, more, caplog):
    kind = type("Mine", (getattr(berth, name),), {method: lambda self, batch: 0})
    learned(made(kind, name, **more), 8)
    assert f"Mine.{method} is never called" in caplog.text


def test_a_train_that_comes_after_berths_among_the_bases_is_not_skipped(caplog):
    class Flipped(sb3.A2C):
        def train(self):
            self.rollout_buffer.advantages *= -1
            super().train()

    ours = learned(made(type("Both", (berth.A2C, Flipped), {}), "A2C"))
    assert_alike(ours, learned(made(Flipped, "A2C")))
    assert "Flipped.train comes after" in caplog.text


@pytest.mark.parametrize("name", ["A2C", "PPO", "SAC"])
def test_a_wrapper_or_a_schedule_may_change_the_model(name):
    def script(kind):
        models = []

        class Shrinking(VecEnvWrapper):
            def reset(self):
                return self.venv.reset()

            def step_wait(self):
                if (model := models[0]).num_timesteps == 54:
                    model.policy.load_from_vector(model.policy.parameters_to_vector() * 0.5)
                return self.venv.step_wait()

        def rate(remaining):
            if remaining < 0.7 and name != "SAC":
                models[0].ent_coef = 0.5
            return 1e-3

        models.append(made(kind, name, learning_rate=rate))
        models[0].set_env(Shrinking(models[0].env))
        return learned(models[0], 96)

    assert_alike(script(getattr(berth, name)), script(getattr(sb3, name)))
