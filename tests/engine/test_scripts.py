"""Scripts that do what few do. Each must end as it does with stock SB3, or raise as it does."""

import copy
import functools
import itertools
import math
import sys
from unittest import mock

import gymnasium as gym
import my_envs
import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch
from stable_baselines3.common import buffers, distributions, policies, preprocessing
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.logger import KVWriter, Logger
from stable_baselines3.common.torch_layers import MlpExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnvWrapper
from torch import nn
from torch.nn import functional

import berth
from berth.errors import BerthError
from berth.jit import program
from tests.pairs import by_pairs

ON_POLICY = ("PPO", "A2C")
ALL = (*ON_POLICY, "DQN", "SAC", "TD3")
_SIZES = {"PPO": {"n_steps": 16, "batch_size": 8, "n_epochs": 2}, "A2C": {"n_steps": 16}}
_OFF_POLICY = {"learning_starts": 8, "batch_size": 8, "buffer_size": 200, "train_freq": 8}


def made(library, algo, env=None, kind=None, policy="MlpPolicy", **more):
    env = env or ("Pendulum-v1" if algo in ("SAC", "TD3") else "Acrobot-v1")
    settings = _SIZES.get(algo, _OFF_POLICY) | {"seed": 0, "device": "cpu", "learning_rate": 3e-3}
    if algo == "DQN":
        settings |= {"exploration_fraction": 0.2, "target_update_interval": 20}
    more["policy_kwargs"] = {"net_arch": [8], **more.get("policy_kwargs", {})}
    return (kind or getattr(library, algo))(policy, env, **settings | more)


class At(BaseCallback):
    """Calls a function with the model: at one step, or else at each."""

    def __init__(self, function, step=None):
        super().__init__()
        self.function, self.step = function, step

    def _on_step(self):
        if self.step in (None, self.n_calls):
            self.function(self.model)
        return True


def numbers(result):
    if isinstance(result, tuple | list):
        return np.concatenate([np.zeros(0), *map(numbers, result)])
    if hasattr(result, "policy"):
        return numbers(list(result.policy.state_dict().values()))
    return np.asarray(torch.as_tensor(result).detach(), float).ravel()


def assert_ends_alike(script):
    """Return what the script gives with Berth."""
    theirs, ours = script(sb3), script(berth)
    assert np.isfinite(numbers(theirs)).all()
    np.testing.assert_allclose(numbers(ours), numbers(theirs), rtol=1e-3, atol=5e-5)
    return ours


def assert_raises_alike(script):
    with pytest.raises(Exception) as theirs:
        script(sb3)
    with pytest.raises(theirs.type) as ours:
        script(berth)
    assert str(ours.value)[:30] == str(theirs.value)[:30]


def first_layer(network):
    return next(each for each in network.modules() if isinstance(each, nn.Linear))


def scaled(factor):
    return lambda stock: lambda *given, **named: factor * stock(*given, **named)


def clipping_less(stock):
    return lambda parameters, limit: stock(parameters, 0.01)


def with_results(change):
    return lambda stock: lambda *given, **named: change(stock(*given, **named))


def every_other(stock):
    turns = itertools.cycle([True, False])
    return lambda *given, **named: stock(*given, **named) if next(turns) else None


def halving_returns(samples):
    name = "returns" if hasattr(samples, "returns") else "rewards"
    return samples._replace(**{name: 0.5 * getattr(samples, name)})


def negating_rewards(stock):
    place = 3 if stock.__qualname__.startswith("Rollout") else 4
    return lambda *a: stock(*a[:place], -a[place], *a[place + 1 :])


# Each: the algorithms that it bears on, where it is put, and how it is made from what was there.
PATCHES = {
    "clip_grad_norm_": ("PPO A2C DQN", nn.utils, clipping_less),
    "mse_loss": ("PPO A2C SAC TD3", functional, lambda _: functional.l1_loss),
    "smooth_l1_loss": ("DQN", functional, lambda _: functional.mse_loss),
    "linear": ("PPO DQN SAC", functional, scaled(0.9)),
    "relu": ("DQN TD3", functional, lambda _: functional.elu),
    "tanh": ("A2C SAC", torch, lambda _: torch.sigmoid),
    "min": ("SAC TD3", torch, lambda _: torch.max),
    "exp": ("PPO SAC", torch, scaled(0.5)),
    "backward": ("A2C DQN TD3", torch.Tensor, lambda stock: lambda loss: stock(-loss)),
    "__mul__": ("SAC", torch.Tensor, lambda stock: lambda a, b: stock(stock(a, b), 0.9)),
    "std": ("PPO", torch.Tensor, scaled(3)),
    "step": ("PPO DQN SAC", torch.optim.Adam, every_other),
    "zero_grad": ("PPO A2C TD3", torch.optim.Optimizer, every_other),
    "_single_tensor_adam": ("PPO SAC", sys.modules["torch.optim.adam"], every_other),
    "_single_tensor_rmsprop": ("A2C", sys.modules["torch.optim.rmsprop"], every_other),
    "polyak_update": ("SAC", sb3.sac.sac, lambda stock: lambda a, b, tau: stock(a, b, 0.5)),
    "LOG_STD_MAX": ("SAC", sb3.sac.policies, lambda _: -1),
    "preprocess_obs": ("PPO DQN SAC", policies, scaled(2)),
    "sum_independent_dims": ("SAC", distributions, scaled(2)),
    "obs_as_tensor": ("A2C", sb3.common.on_policy_algorithm, scaled(0.5)),
    "forward": ("SAC TD3", policies.ContinuousCritic, with_results(lambda qs: [2 * q for q in qs])),
    "q1_forward": ("TD3", policies.ContinuousCritic, scaled(-1)),
    "forward_critic": ("PPO A2C", MlpExtractor, scaled(0.5)),
    "log_prob": ("PPO A2C", torch.distributions.Categorical, scaled(0.5)),
    "rsample": ("SAC", torch.distributions.Normal, scaled(0.5)),
    "sample": ("PPO", distributions.CategoricalDistribution, lambda _: lambda self: self.mode()),
    "_call_impl": ("DQN", nn.Module, scaled(0.9)),
    "_get_samples": ("PPO A2C", buffers.RolloutBuffer, with_results(halving_returns)),
    "_normalize_reward": ("DQN SAC", buffers.BaseBuffer, lambda _: staticmethod(lambda r, _: -r)),
    "add": ("PPO A2C", buffers.RolloutBuffer, negating_rewards),
    "unscale_action": ("SAC TD3", policies.BasePolicy, scaled(0.5)),
    "predict": ("SAC", policies.BasePolicy, with_results(lambda pair: (-pair[0], None))),
    "is_image_space": ("PPO", preprocessing, lambda _: lambda *_: True),
}


@pytest.mark.parametrize("step", [0, 24], ids=["before", "meanwhile"])
@pytest.mark.parametrize(
    ("name", "algo"), [(name, algo) for name, row in PATCHES.items() for algo in row[0].split()]
)
@pytest.mark.slow
def test_a_patch_of_sb3_or_torch_takes_effect(name, algo, step):
    _, owner, replace = PATCHES[name]

    def script(library, patches=True):
        patch = mock.patch.object(owner, name, replace(getattr(owner, name)))
        model = made(library, algo)
        try:
            if patches and not step:
                patch.start()
            return model.learn(64, At(lambda _: patches and patch.start(), step) if step else None)
        finally:
            mock.patch.stopall()

    ours = assert_ends_alike(script)
    assert not np.allclose(numbers(ours), numbers(script(sb3, patches=False)), atol=1e-4)


@pytest.mark.parametrize("algo", ALL)
@pytest.mark.slow
def test_a_functions_code_may_be_replaced(algo):
    def doubled(self, input):
        return 2 * torch.nn.functional.linear(input, self.weight, self.bias)

    def script(library):
        model, stock = made(library, algo).learn(32), nn.Linear.forward.__code__
        nn.Linear.forward.__code__ = doubled.__code__
        try:
            return model.learn(32)
        finally:
            nn.Linear.forward.__code__ = stock

    assert_ends_alike(script)


@pytest.mark.parametrize(
    ("algo", "name"),
    [
        ("PPO", "_get_action_dist_from_latent"),
        ("A2C", "extract_features"),
        ("PPO", "predict_values"),
        ("DQN", "_predict"),
        ("SAC", "obs_to_tensor"),
        ("TD3", "set_training_mode"),
    ],
)
@pytest.mark.slow
def test_a_policy_may_override_any_method(algo, name):
    stock = getattr(sb3, algo).policy_aliases["MlpPolicy"]

    def method(self, first, *rest, **named):
        self.calls = getattr(self, "calls", 0) + 1
        first = first if isinstance(first, bool) else first * (1 + self.calls % 3)
        return getattr(stock, name)(self, first, *rest, **named)

    def script(library):
        model = made(library, algo, policy=type("Mine", (stock,), {name: method})).learn(64)
        return model, model.policy.calls

    is_in_networks = name not in ("obs_to_tensor", "set_training_mode")
    backend = assert_ends_alike(script)[0].fast_engine.backend
    assert backend.name == ("eager" if is_in_networks else "native")


@pytest.mark.parametrize("algo", ALL)
@pytest.mark.parametrize(
    "layer",
    [nn.Dropout, nn.PReLU, nn.RReLU, functools.partial(nn.LayerNorm, 8)],
    ids=["Dropout", "PReLU", "RReLU", "LayerNorm"],
)
@pytest.mark.slow
def test_torchs_own_layers_are_recorded(algo, layer):
    def script(library):
        # Its observations are small. Where SAC's tanh saturates, rounding decides the gradient.
        env = "MountainCarContinuous-v0" if algo == "SAC" else None
        return made(library, algo, env, policy_kwargs={"activation_fn": layer}).learn(64)

    assert assert_ends_alike(script).fast_engine.backend.name == "native"


@pytest.mark.parametrize("algo", ["PPO", "DQN", "SAC", "TD3"])
def test_batch_norm_is_recorded_and_counts_each_batch_once(algo):
    def script(library):
        layer = functools.partial(nn.BatchNorm1d, 8)
        # A bias before it has a gradient of only rounding errors, which Adam would enlarge.
        settings = {"activation_fn": layer, "optimizer_kwargs": {"eps": 1e-2}}
        return made(library, algo, policy_kwargs=settings).learn(64)

    assert assert_ends_alike(script).fast_engine.backend.name == "native"


@pytest.mark.parametrize(
    ("algo", "by"), [*itertools.product(ON_POLICY, ["a hook", "a bias"]), ("DQN", "a hook")]
)
def test_an_action_may_be_masked_with_minus_infinity(algo, by):
    def script(library):
        env = gym.make("Acrobot-v1")
        env.action_space.sample = functools.partial(env.action_space.sample, np.int8([1, 0, 1]))
        model = made(library, algo, env, **({} if algo == "DQN" else {"ent_coef": 0.1}))
        networks = [model.q_net, model.q_net_target] if algo == "DQN" else []
        heads = [each.q_net[-1] for each in networks] or [model.policy.action_net]
        for head in heads:
            if by == "a hook":
                mask = torch.tensor([False, True, False])
                head.register_forward_hook(lambda *a, m=mask: a[2].masked_fill(m, -math.inf))
            else:
                head.bias.data[1] = -math.inf
                head.bias.requires_grad_(False)
        model.learn(64)
        return [each.nan_to_num(neginf=0, nan=math.nan) for each in model.policy.parameters()]

    assert_ends_alike(script)


class Spoilt(gym.Wrapper):
    def __init__(self, name, part):
        super().__init__(gym.make(name).unwrapped)
        self.part, self.steps = part, 0

    def step(self, action):
        results = list(self.env.step(action))
        self.steps += 1
        if self.steps == 20:
            results[self.part] = results[self.part] * np.nan
        return tuple(results)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("task", "part", "layers"),
    by_pairs(
        [*itertools.product(ON_POLICY, ["Acrobot-v1", "Pendulum-v1"]), ("SAC", "Pendulum-v1")],
        [0, 1],  # in an observation, or a reward
        [[8], [8, 8]],  # on the tape, or eager
    ),
    ids=str,
)
def test_a_nan_raises(task, part, layers):
    algo, env = task

    def script(library):
        model = made(library, algo, Spoilt(env, part), policy_kwargs={"net_arch": layers})
        if len(layers) == 2:
            model.policy.register_forward_hook(lambda *_: None)
        model.learn(200)

    assert_raises_alike(script)


def test_dqn_refuses_an_action_that_has_no_value():
    def script(library):
        shifted = gym.spaces.Discrete(3, start=-1)
        env = gym.wrappers.TransformAction(gym.make("Acrobot-v1"), lambda a: a % 3, shifted)
        made(library, "DQN", env).learn(64)

    assert_raises_alike(script)


def test_an_observation_outside_its_choices_raises():
    def script(library):
        steps = itertools.count()
        choices = gym.spaces.Discrete(30)
        env = gym.wrappers.TransformObservation(
            gym.make("Acrobot-v1"), lambda _: next(steps), choices
        )
        made(library, "A2C", env).learn(64)

    assert_raises_alike(script)


def set_rate(model):
    getattr(model, "actor", model.policy).optimizer.param_groups[0]["lr"] *= 1.1


def set_numbers(model):
    for name in {"ent_coef", "vf_coef", "max_grad_norm", "tau", "gamma"} & vars(model).keys():
        if isinstance(getattr(model, name), float):
            setattr(model, name, 0.9 * getattr(model, name) + 0.01)


def freeze(model):
    first_layer(model.policy).requires_grad_(False)


def shrink(model):
    model.policy.load_from_vector(0.99 * model.policy.parameters_to_vector())


@pytest.mark.parametrize("change", [set_rate, set_numbers, freeze, shrink])
@pytest.mark.parametrize("algo", ALL)
@pytest.mark.slow
def test_a_buffer_may_change_the_model_within_an_update(algo, change):
    class Rollouts(buffers.RolloutBuffer):
        def get(self, batch_size=None):
            for batch in super().get(batch_size):
                change(self.model)
                yield batch

    class Replay(buffers.ReplayBuffer):
        def sample(self, *given, **named):
            change(self.model)
            return super().sample(*given, **named)

    def script(library):
        if algo in ON_POLICY:
            model = made(library, algo, rollout_buffer_class=Rollouts)
            model.rollout_buffer.model = model
        else:
            model = made(library, algo, replay_buffer_class=Replay, gradient_steps=2)
            model.replay_buffer.model = model
        return model.learn(48)

    assert_ends_alike(script)


@pytest.mark.parametrize("change", [set_rate, set_numbers, freeze])
@pytest.mark.parametrize("algo", ["PPO", "A2C", "DQN"])
@pytest.mark.slow
def test_an_extra_loss_may_change_the_model(algo, change):
    def extra_loss(self, batch):
        change(self)
        return 0.0

    def script(library):
        model = made(berth, algo, kind=type("Mine", (getattr(berth, algo),), locals_))
        model.fast_engine.start(program.Backend("native") if library is berth else None)
        return model.learn(48)

    locals_ = {"extra_loss": extra_loss}
    assert_ends_alike(script)


def all_that_shows(model):
    parameters = list(model.policy.parameters())
    gradients = [0 if each.grad is None else each.grad.norm() for each in parameters]
    modes = [module.training for module in model.policy.modules()]
    owner = getattr(model, "actor", model.policy)
    latest = getattr(getattr(owner, "action_dist", None), "distribution", None)
    return [gradients, modes, [] if latest is None else latest.entropy()]


class Caller:
    def __init__(self, seen):
        self.seen, self.model = seen, None

    def __call__(self, value):
        if self.model:
            self.seen.append(all_that_shows(self.model))
        return value


@pytest.mark.parametrize("place", ["writer", "wrapper", "schedule", "class", "callback"])
@pytest.mark.parametrize("algo", ALL)
@pytest.mark.slow
def test_code_of_the_users_sees_what_sb3_shows_wherever_it_hangs(algo, place):
    def script(library):
        look = Caller(seen := [])
        env = gym.make(
            "Pendulum-v1" if algo in ("SAC", "TD3") else "Acrobot-v1", max_episode_steps=9
        )
        if place == "wrapper":
            env = gym.wrappers.TransformReward(env, look)
        more = {"learning_rate": lambda _: look(3e-3)} if place == "schedule" else {}
        model = made(library, algo, env, **more)
        if place == "writer":
            writer = type("Writer", (KVWriter,), {"write": lambda *_: look(None)})
            model.set_logger(Logger(None, [writer()]))
        record = Logger.record
        patch = mock.patch.object(Logger, "dump", lambda *_, **__: look(record))
        look.model = model
        with patch if place == "class" else mock.MagicMock():
            model.learn(48, At(look) if place == "callback" else None, log_interval=1)
        assert seen
        return model, seen, all_that_shows(model)

    assert assert_ends_alike(script)[0].fast_engine.backend.name == "native"


@pytest.mark.parametrize(
    ("algo", "env", "more"),
    [
        ("PPO", "Acrobot-v1", {}),
        ("A2C", "Pendulum-v1", {}),
        ("PPO", "Pendulum-v1", {"use_sde": True}),
        ("SAC", "Pendulum-v1", {"learning_starts": 0}),
    ],
)
def test_a_kept_distribution_is_the_one_that_acted(algo, env, more):
    def script(library):
        kept = []
        model = made(library, algo, env, **more)
        owner = getattr(model, "actor", model.policy)
        model.learn(48, At(lambda _: kept.append(owner.action_dist.distribution)))
        first = copy.deepcopy(kept[0])
        return model, [torch.distributions.kl_divergence(each, first) for each in kept]

    assert_ends_alike(script)


def keep_in_eval_mode(model):
    for layer in (each for each in model.policy.modules() if isinstance(each, nn.Dropout)):
        layer.eval()
        layer.train = lambda mode=True: None


def keep_dropout_on(model):
    stock = nn.Module.train
    patched = lambda self, mode=True: stock(self, mode or isinstance(self, nn.Dropout))  # noqa: E731
    mock.patch.object(nn.Module, "train", patched).start()


def reorder(model):
    layers = next(each for each in model.policy.modules() if isinstance(each, nn.Sequential))
    layers._modules["1"] = layers._modules.pop("1")


def negate_backward(model):
    stock = torch.autograd.backward
    patched = lambda loss, *more, **named: stock(-loss, *more, **named)  # noqa: E731
    mock.patch.object(torch.autograd, "backward", patched).start()


@pytest.mark.parametrize("change", [keep_in_eval_mode, keep_dropout_on, reorder, negate_backward])
@pytest.mark.parametrize("algo", ["PPO", "DQN", "TD3"])
@pytest.mark.slow
def test_a_callback_may_change_how_the_layers_are_run(algo, change):
    def script(library):
        layers = {"net_arch": [8, 8], "activation_fn": nn.ReLU if change is reorder else nn.Dropout}
        try:
            return made(library, algo, policy_kwargs=layers).learn(64, At(change, 24))
        finally:
            mock.patch.stopall()

    assert_ends_alike(script)


def test_a_mode_of_torchs_may_be_entered_after_a_recording():
    class Halving(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, given=(), named=None):
            result = function(*given, **named or {})
            return result / 2 if function is torch.tanh else result

    def script(library):
        model = made(library, "PPO").learn(32)
        with Halving():
            return model.learn(32)

    assert_ends_alike(script)


@pytest.mark.parametrize("algo", ["PPO", "SAC"])
def test_training_without_gradients_raises(algo):
    def script(library):
        model = made(library, algo).learn(32)
        with torch.no_grad():
            model.learn(32)

    assert_raises_alike(script)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("algo", ["DQN", "SAC", "TD3"])
def test_an_update_may_have_no_steps(algo):
    def script(library):
        model = made(library, algo).learn(32)
        model.train(0, 8)
        return model.learn(16)

    assert_ends_alike(script)


def test_an_extra_loss_may_penalise_a_gradient_of_the_latest_distribution():
    class Penalised(berth.PPO):
        def extra_loss(self, batch):
            entropy = self.policy.action_dist.entropy().mean()
            weight = self.policy.action_net.weight
            [gradient] = torch.autograd.grad(entropy, weight, create_graph=True)
            return 100 * gradient.square().sum()

    def script(library):
        model = made(berth, "PPO", kind=Penalised)
        model.fast_engine.start(program.Backend("native") if library is berth else None)
        return model.learn(64)

    assert assert_ends_alike(script).fast_engine.backend.name == "native"


def test_a_change_that_the_guards_miss_stops_training(monkeypatch):
    monkeypatch.setattr("berth.jit.replay.REPLAYS_BETWEEN_AUDITS", 10)
    model = made(berth, "A2C").learn(32)
    monkeypatch.setattr("berth.jit.guards.Guards.broken", lambda *_, **__: None)
    model.policy.mlp_extractor.policy_net[1] = nn.ReLU()
    with pytest.raises(BerthError, match="its guards did not notice"):
        model.learn(32)


@pytest.mark.parametrize("name", ["step_wait", "_save_obs"])
@pytest.mark.parametrize("algo", ["PPO", "DQN"])
def test_a_dummy_vec_env_may_be_patched_meanwhile(algo, name):
    stock = getattr(DummyVecEnv, name)
    patched = {
        "step_wait": with_results(lambda step: (step[0], -step[1], *step[2:]))(stock),
        "_save_obs": lambda envs, index, observation: stock(envs, index, -observation),
    }

    def script(library):
        patch = mock.patch.object(DummyVecEnv, name, patched[name])
        try:
            return made(library, algo).learn(64, At(lambda _: patch.start(), 24))
        finally:
            mock.patch.stopall()

    assert_ends_alike(script)


@pytest.mark.parametrize("algo", ["PPO", "DQN", "SAC"])
def test_a_callback_finds_and_may_keep_sb3s_locals(algo):
    class Reusing(gym.Wrapper):
        info = {"steps": 0, "list": []}  # noqa: RUF012

        def step(self, action):
            self.info["steps"] += 1
            self.info["list"].append(self.info["steps"])
            return *self.env.step(action)[:4], self.info

    class Keeping(BaseCallback):
        def _on_step(self):
            names.update(self.locals)
            infos.append(self.locals["infos"][0])
            rewards.append(self.locals["rewards"])
            counts.append([self.locals.get(name, 0) for name in ("n_steps", "num_collected_steps")])
            return True

    found = []
    for library in (sb3, berth):
        names, infos, rewards, counts = set(), [], [], []
        Reusing.info = {"steps": 0, "list": []}
        name = "Pendulum-v1" if algo == "SAC" else "Acrobot-v1"
        made(library, algo, Reusing(gym.make(name, max_episode_steps=9))).learn(32, Keeping())
        kept = [(info["steps"], len(info["list"])) for info in infos]
        found.append((names, numbers([kept, rewards, counts])))
    assert found[0][0] - found[1][0] <= {"terminal_obs", "terminal_value"}
    np.testing.assert_allclose(found[1][1], found[0][1], rtol=1e-3)


@pytest.mark.parametrize("use_masking", [True, False])
@pytest.mark.parametrize("more", [{}, {"batch_size": None}, {"clip_range_vf": 0.1}])
def test_maskable_ppo_is_sb3_contribs(more, use_masking):
    def script(library):
        env = gym.make("Acrobot-v1", max_episode_steps=9)
        env = my_envs.Masked(env) if use_masking else env
        kind = (berth if library is berth else sb3_contrib).MaskablePPO
        model = made(library, "PPO", env, kind, ent_coef=0.1, **more)
        return model.learn(64, use_masking=use_masking), model.rollout_buffer.action_masks

    assert assert_ends_alike(script)[0].fast_engine.backend.name == "native"


@pytest.mark.filterwarnings("ignore:std")
@pytest.mark.parametrize(("wrap", "size"), [(lambda env: env, 8), (my_envs.Masked, 5)])
def test_maskable_ppo_raises_without_masks_and_for_a_minibatch_of_one(wrap, size):
    def script(library):
        kind = (berth if library is berth else sb3_contrib).MaskablePPO
        made(library, "PPO", wrap(gym.make("Acrobot-v1")), kind, batch_size=size).learn(64)

    assert_raises_alike(script)


@pytest.mark.parametrize("algo", ["PPO", "DQN"])
def test_an_evaluation_on_the_training_envs_adds_no_episodes(algo):
    def script(library):
        model = made(library, algo, "CartPole-v1")
        model.learn(96, EvalCallback(model.env, eval_freq=20, n_eval_episodes=1, verbose=0))
        return model, [episode["l"] for episode in model.ep_info_buffer]

    assert_ends_alike(script)


ODD_RESULTS = {
    "reversed observations": (0, lambda observations: observations[:, ::-1]),
    "masked observations": (0, np.ma.MaskedArray),
    "listed observations": (0, np.ndarray.tolist),
    "observations with an axis more": (0, lambda observations: observations[:, None]),
    "rewards in a column": (1, lambda rewards: rewards[:, None]),
    "listed rewards": (1, list),
    "listed dones": (2, list),
    "no infos": (3, lambda _: []),
}


@pytest.mark.parametrize("name", ODD_RESULTS)
@pytest.mark.parametrize("algo", ["PPO", "DQN", "SAC"])
def test_odd_results_of_a_vec_env_are_taken_or_refused_as_by_sb3(algo, name):
    place, change = ODD_RESULTS[name]

    class Odd(VecEnvWrapper):
        def reset(self):
            return self.venv.reset()

        def step_wait(self):
            results = list(self.venv.step_wait())
            results[place] = change(results[place])
            return tuple(results)

    def script(library):
        env = "Pendulum-v1" if algo == "SAC" else "Acrobot-v1"
        envs = DummyVecEnv([lambda: gym.make(env, max_episode_steps=9)] * 2)
        return made(library, algo, Odd(envs)).learn(64)

    try:
        script(sb3)
    except Exception as error:
        with pytest.raises(type(error)):
            script(berth)
    else:
        assert_ends_alike(script)
