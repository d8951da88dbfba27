"""Things that users' callbacks do to a model. Each takes the callback, and suits any algorithm."""

import copy
import io
import math
import random
from unittest import mock

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.callbacks import BaseCallback
from torch import nn
from torch.nn.utils import prune

from tests.algorithms.parity import MASKED, assert_alike, built, close, train

MOMENTS = ("training_start", "rollout_start", "step", "rollout_end")
_CASES = (
    *("ppo box", "ppo discrete", "ppo multi_discrete", "ppo box64 algo.use_sde=true"),
    *("a2c box", "a2c discrete", "dqn discrete", "dqn discrete algo.n_steps=2"),
    *("sac box", "sac box64 algo.use_sde=true", "sac box algo.ent_coef=0.1 algo.gradient_steps=2"),
    *("td3 box", "td3 box algo.gradient_steps=3 algo.learning_rate=1e-4", "ddpg box64"),
    f"maskable_ppo multi_discrete {MASKED}",
    f"maskable_ppo_lstm multi_discrete {MASKED}",
    *("ppo_lstm discrete", "ppo_lstm box policy.enable_critic_lstm=false"),
    *("tqc box", "qrdqn discrete", "crossq box"),
)
_NEW_PARAMETERS = {"prune_a_layer", "new_adam_with_groups", "optimise_the_last_layer_only"}
_NEW_PARAMETERS |= {"new_sgd", "new_adam"}
_ONCE = {"prune_a_layer", "add_dropout"}
_SPOILING = {"spoil_a_reward", "spoil_a_weight"}  # after which SB3 may raise
ANY = object()  # an outcome that the algorithm decides
CHANGES = {}  # by name: the function, and what the engine must make of it on a tape


def change(outcome):
    """`outcome` is None where there is nothing to notice, and ... where it need only stay fast."""

    def register(function):
        CHANGES[function.__name__] = function, outcome
        return function

    return register


class Meddler(BaseCallback):
    """Makes each change, given as (name, moment, first step, whether again and again), and
    writes down all that a callback can see."""

    def __init__(self, plan):
        super().__init__()
        self.plan, self.seen, self.kept = list(plan), [], {}

    @property
    def owner(self):
        """What holds the optimiser of the network that acts."""
        return getattr(self.model, "actor", self.model.policy)

    @property
    def network(self):
        return getattr(self.model, "q_net", getattr(self.model, "quantile_net", self.owner))

    @property
    def layers(self):
        return [m for m in self.network.modules() if isinstance(m, nn.Linear)]

    @property
    def buffer(self):
        return getattr(self.model, "replay_buffer", None) or self.model.rollout_buffer

    def at(self, moment):
        for entry in list(self.plan):
            name, wanted, first, again = entry
            if wanted == moment and (self.n_calls >= first or moment == "training_start"):
                CHANGES[name][0](self)
                if not again:
                    self.plan.remove(entry)

    def _on_training_start(self):
        self.at("training_start")

    def _on_rollout_start(self):
        for name, parameter in self.model.policy.named_parameters():
            # Not copied: SB3's are never overwritten, unless nothing clears them.
            self.seen.append((f"{name}.grad", [] if parameter.grad is None else parameter.grad))
        self.at("rollout_start")

    def _on_step(self):
        for name in ("actions", "clipped_actions", "values", "log_probs", "obs_tensor", "n_steps"):
            is_ours_alone = name == "clipped_actions" and "action_masks" in self.locals
            if not (isinstance(value := self.locals.get(name, {}), dict) or is_ours_alone):
                kind = type(value).__name__, getattr(value, "dtype", ""), np.shape(value)
                self.seen.append((f"{name} {kind} {getattr(value, 'device', '')}", value))
        self.at("step")
        return True

    def _on_rollout_end(self):
        self.seen.append(("rewards", self.buffer.rewards))
        self.at("rollout_end")


def compare(case, plan, backend, device="cpu"):
    """Hold the fast engine to SB3 under that plan of changes, and return its model."""
    meddlers = Meddler(plan), Meddler(plan)
    try:
        stock = _train_and_unpatch(built(case, None, device), meddlers[0])
    except (ValueError, RuntimeError) as error:
        if not _SPOILING.intersection(name for name, *_ in plan):
            raise
        with pytest.raises(type(error)):
            _train_and_unpatch(built(case, backend, device), meddlers[1])
        return None
    fast = _train_and_unpatch(built(case, backend, device), meddlers[1])
    assert_alike(fast, stock)
    theirs, ours = (meddler.seen for meddler in meddlers)
    assert [name for name, _ in ours] == [name for name, _ in theirs]
    for (name, mine), (_, other) in zip(ours, theirs, strict=True):
        close(mine, other, name)
    return fast


def _train_and_unpatch(model, meddler):
    try:
        return train(model, meddler)
    finally:
        mock.patch.stopall()


def random_trial(seed):
    """A case, and a plan of a few changes at random moments."""
    draw = random.Random(seed)
    names = draw.sample(sorted(CHANGES), draw.randint(2, 4))
    if _NEW_PARAMETERS.intersection(names):  # SB3 itself cannot go back, or follow, after those
        names = [name for name in names if not name.startswith("restore")]
    plan = [(n, draw.choice(MOMENTS), draw.randrange(20), draw.random() < 0.3) for n in names]
    return draw.choice(_CASES), [(*rest, again and rest[0] not in _ONCE) for *rest, again in plan]


# Parameters


@change("adopted")
def load_from_vector(c):
    c.model.policy.load_from_vector(c.model.policy.parameters_to_vector() * 0.9)


@change("adopted")
def shrink_into_new_memory(c):
    for layer in c.layers:
        layer.weight.data = layer.weight.data * 0.8


@change("adopted")
def swap_weights_with_a_spare(c):
    """As with an average of the weights: the memory that was put aside must keep its values."""
    weight = c.layers[0].weight
    weight.data, c.kept["spare"] = c.kept.get("spare", weight.data * 0.5), weight.data


@change(None)
def shrink_in_place(c):
    with torch.no_grad():
        c.layers[-1].weight.mul_(0.5)


@change(...)
def restore_an_earlier_model(c):
    if "file" not in c.kept:
        c.kept["file"] = io.BytesIO()
        c.model.save(c.kept["file"], exclude=["_update_current_progress_remaining"])
    c.model.set_parameters(c.kept["file"], device=c.model.device)


@change(...)
def restore_the_same_copy(c):
    c.model.set_parameters(c.kept.setdefault("copy", copy.deepcopy(c.model.get_parameters())))


@change("adopted")
def freeze_or_thaw(c):
    c.layers[0].requires_grad_(not c.layers[0].weight.requires_grad)


@change("adopted")
def freeze_a_bias_of_the_critic(c):
    critic = getattr(c.model, "critic", c.network)
    list(critic.parameters())[-1].requires_grad_(False)


@change("eager")
def replace_a_parameter(c):
    c.layers[0].bias = nn.Parameter(c.layers[0].bias.detach() + 0.1)


@change("eager")
def transpose_a_weights_memory(c):
    weight = c.layers[1].weight
    weight.data = weight.data.T.contiguous().T


@change("eager")
def mask_a_gradient(c):
    if c.layers[0].weight.requires_grad:
        c.layers[0].weight.register_hook(lambda gradient: gradient * 0.1)


# Modules


def _make_leaky(layers):
    first = next(index for index, layer in enumerate(layers) if isinstance(layer, nn.Linear))
    layers[first + 1] = nn.LeakyReLU(0.3)


@change("adopted")
def scale_a_layers_output(c):
    c.layers[0].register_forward_hook(lambda module, inputs, output: output * 0.9)


@change("eager")
def prune_a_layer(c):
    prune.l1_unstructured(c.layers[1], "bias", 2)


@change("adopted")
def swap_an_activation(c):
    _make_leaky(next(m for m in c.network.modules() if isinstance(m, nn.Sequential)))


@change(...)
def change_one_critics_activation(c):
    if hasattr(c.model, "critic"):
        _make_leaky(c.model.critic.q_networks[-1])


@change(...)
def add_dropout(c):
    next(m for m in c.network.modules() if isinstance(m, nn.Sequential)).append(nn.Dropout(0.2))


@change("adopted")
def hook_the_policy(c):
    c.model.policy.register_forward_pre_hook(lambda module, inputs: (inputs[0] * 0.5, *inputs[1:]))


@change("adopted")
def act_deterministically(c):
    policy, kind = c.model.policy, type(c.model.policy)
    if hasattr(c.model, "rollout_buffer"):
        c.model.ent_coef = 0.1  # or the deviation's gradient would be only rounding errors

    def forward(*given, **inputs):
        actions, *rest = kind.forward(policy, *given, True, **inputs)
        # At the mean itself, the mean's gradient would be only rounding errors too.
        return actions + 0.1 if actions.is_floating_point() else actions, *rest

    policy.forward = forward
    policy._predict = lambda x, **given: kind._predict(policy, x, **given | {"deterministic": True})


@change(None)
def use_the_policy(c):
    c.model.policy.set_training_mode(True)
    c.model.predict(c.model._last_obs, deterministic=True)
    c.model.policy.note = c.n_calls


# Optimisers


@change("adopted")
def new_adam(c):
    c.owner.optimizer = torch.optim.Adam(c.network.parameters(), eps=1e-5)


@change("adopted")
def new_adam_with_groups(c):
    first, *rest = c.network.parameters()
    groups = [{"params": rest}, {"params": [first], "weight_decay": 0.3, "betas": (0.5, 0.9)}]
    c.owner.optimizer = torch.optim.AdamW(groups, eps=1e-5)


@change("eager")
def new_sgd(c):
    c.owner.optimizer = torch.optim.SGD(c.network.parameters(), momentum=0.5)


@change("eager")
def optimise_the_last_layer_only(c):
    c.owner.optimizer = torch.optim.Adam(c.layers[-1].parameters(), eps=1e-5)


@change("adopted")
def anneal_the_optimisers_options(c):
    group = c.owner.optimizer.param_groups[0]
    group["weight_decay"] = 1 / (c.n_calls + 2)
    if "betas" in group:
        group["betas"] = (0.9 - c.n_calls / 100, 0.99)


@change("eager")
def maximise(c):
    c.owner.optimizer.param_groups[0]["maximize"] = True


@change(...)
def clear_the_optimisers_state(c):
    c.owner.optimizer.state.clear()


@change(...)
def reset_the_optimisers_state_in_place(c):
    for state in c.owner.optimizer.state.values():
        for value in state.values():
            value.zero_()


@change(...)
def step_on_a_loss_of_ones_own(c):
    if c.layers[0].weight.requires_grad:
        c.owner.optimizer.zero_grad()
        c.layers[0].weight.square().sum().backward()
        c.owner.optimizer.step()


@change("eager")
def hook_the_optimiser(c):
    weight = c.layers[0].weight
    c.owner.optimizer.register_step_post_hook(lambda *_: weight.data.clamp_(-0.2, 0.2))


# Hyperparameters


@change(...)
def anneal(c):
    names = ("vf_coef", "max_grad_norm", "tau", "gamma", "target_entropy", "target_policy_noise")
    for name in filter(vars(c.model).get, names):
        setattr(c.model, name, getattr(c.model, name) * 0.97)
    if hasattr(c.model, "rollout_buffer"):
        c.model.ent_coef = np.float32(0.3 / (c.n_calls + 1))
    elif hasattr(c.model, "log_ent_coef") and c.model.log_ent_coef is None:
        c.model.ent_coef_tensor = torch.tensor(1 / (c.n_calls + 1), device=c.model.device)


@change(...)
def switch_options(c):
    if hasattr(c.model, "normalize_advantage"):
        c.model.normalize_advantage = not c.model.normalize_advantage
    if hasattr(c.model, "clip_range_vf"):
        c.model.clip_range_vf = None if c.model.clip_range_vf else lambda _: 0.01
        c.model.target_kl = 1e-6
    c.model.batch_size = 4 + c.n_calls % 4
    c.model.max_grad_norm = 1 + c.n_calls % 2
    c.model.lr_schedule = lambda _: 2e-3


# Steps and buffers


@change(None)
def edit_the_step(c):
    for name in ("actions", "buffer_actions", "rewards", "values", "log_probs"):
        if name in c.locals and not (name == "values" and c.buffer.full):
            c.locals[name][0] *= 0


@change(None)
def relabel_old_rows(c):
    c.buffer.rewards[: c.buffer.size()] += 0.5
    if hasattr(c.buffer, "advantages"):
        c.buffer.advantages = c.buffer.advantages * 2 + 0.1


@change(None)
def replace_an_array(c):
    c.buffer.rewards = c.buffer.rewards * 0.5


@change(None)
def read_minibatches(c):
    if hasattr(c.buffer, "get") and c.buffer.full and c.buffer.advantages.any():
        c.seen.append(("returns", next(c.buffer.get(4)).returns))


@change("adopted")
def wrap_the_buffers_sampling(c):
    plain = c.buffer._get_samples

    def clipped(*arguments, **named):
        batch = plain(*arguments, **named)
        name = "returns" if hasattr(batch, "returns") else "rewards"
        return batch._replace(**{name: getattr(batch, name).clamp(max=0.5)})

    c.buffer._get_samples = clipped


@change(...)
def change_the_model_within_an_update(c):
    plain, model, layer = c.buffer._get_samples, c.model, c.layers[0]

    def meddling(*arguments, **named):
        model.max_grad_norm = 0.05 + model._n_updates % 3
        model.tau = 0.1 / (1 + model._n_updates)
        c.owner.optimizer.param_groups[0]["lr"] *= 0.9
        layer.bias.data.mul_(0.9)
        return plain(*arguments, **named)

    c.buffer._get_samples = meddling


# Patches, and private methods


def patch(owner, name, replace):
    mock.patch.object(owner, name, replace(getattr(owner, name))).start()


@change("adopted")
def patch_a_layers_function(c):
    patch(nn.functional, "linear", lambda stock: lambda *given: 0.95 * stock(*given))


@change("sb3")
def patch_the_losses(c):
    for name in ("mse_loss", "smooth_l1_loss"):
        patch(nn.functional, name, lambda stock: lambda *a, **k: 0.5 * stock(*a, **k))


@change(ANY)
def patch_a_distribution(c):
    patch(sb3.common.distributions, "sum_independent_dims", lambda stock: lambda x: 0.9 * stock(x))


@change(None)
def patch_the_vec_env(c):
    def negating(stock):
        def step_wait():
            observations, rewards, *rest = stock()
            return observations, -rewards, *rest

        return step_wait

    patch(c.model.env, "step_wait", negating)


@change("adopted")
def override_a_private_method_of_the_network(c):
    plain = c.network.extract_features
    c.network.extract_features = lambda *given: 0.5 * plain(*given)


@change(...)
def override_private_methods_of_the_model(c):
    model, update_infos = c.model, c.model._update_info_buffer
    model._update_info_buffer = lambda *a: (c.seen.append(("dones", a[1])), update_infos(*a))
    if hasattr(model, "_store_transition"):
        store = model._store_transition
        model._store_transition = lambda b, a, o, reward, *rest: store(b, a, o, 1 - reward, *rest)


# Infinities and NaNs


@change(...)
def forbid_an_action_by_an_infinite_logit(c):
    if hasattr(c.model, "rollout_buffer") and type(c.model.action_space).__name__ == "Discrete":
        c.model.policy.action_net.bias.data[0] = -math.inf


@change(ANY)
def spoil_a_reward(c):
    if "rewards" in c.locals:
        c.locals["rewards"][0] = math.nan


@change(ANY)
def spoil_a_weight(c):
    c.layers[0].weight.data[0, 0] = math.nan
