"""Translate rsl_rl's PPO settings, as an mjlab task has them, into a preset."""

import math
from typing import Any

from .schema import Values

_ENVS = 4096
_ACTIVATIONS = {"elu": "ELU", "selu": "SELU", "relu": "ReLU", "lrelu": "LeakyReLU", "tanh": "Tanh"}
_ACTIVATIONS |= {"sigmoid": "Sigmoid", "softplus": "Softplus", "gelu": "GELU", "swish": "SiLU"}
_ACTIVATIONS |= {"mish": "Mish", "identity": "Identity"}
_OPTIMIZERS = {"adam": "Adam", "adamw": "AdamW", "sgd": "SGD", "rmsprop": "RMSprop"}
_NETWORK = {"hidden_dims": [256, 128, 64], "activation": "elu", "obs_normalization": True}
_USUAL_RNN = {"kind": "lstm", "units": 256, "layers": 1}
_RNN_POLICY = "berth.sb3.rnn_policy.MultiInputRnnPolicy"
# For a simulator that has no settings of its own. The algorithm's are mjlab's defaults.
USUAL: dict[str, Any] = {
    "num_envs": _ENVS,
    "num_steps_per_env": 24,
    "max_iterations": 1000,
    "actor": _NETWORK,
    "critic": _NETWORK,
    "algorithm": {
        "num_learning_epochs": 5,
        "num_mini_batches": 4,
        "gamma": 0.99,
        "lam": 0.95,
        "learning_rate": 1e-3,
        "schedule": "adaptive",
        "desired_kl": 0.01,
        "entropy_coef": 0.005,
        "value_loss_coef": 1.0,
        "max_grad_norm": 1.0,
        "clip_param": 0.2,
        "use_clipped_value_loss": True,
    },
}


def preset_from(settings: dict[str, Any], *, ages: bool = True) -> Values:
    """Return Berth's values for rsl_rl's settings. Raises `ValueError` for what has no such value.

    `ages` is whether the simulator is known to let its episodes be aged.
    """
    ppo, actor, critic = settings["algorithm"], settings["actor"], settings["critic"]
    noise, groups = actor.get("distribution_cfg") or {}, settings.get("obs_groups")
    _check(ppo, actor, critic, noise)
    adaptive = ppo["schedule"] == "adaptive" and ppo["desired_kl"] is not None
    algo = {
        "n_steps": settings["num_steps_per_env"],
        "batch_size": f"${{rollouts:1,{ppo['num_mini_batches']}}}",
        "n_epochs": ppo["num_learning_epochs"],
        "learning_rate": f"adaptive_{ppo['learning_rate']}" if adaptive else ppo["learning_rate"],
        "desired_kl": ppo["desired_kl"],
        "gamma": ppo["gamma"],
        "gae_lambda": ppo["lam"],
        "clip_range": ppo["clip_param"],
        "clip_range_vf": ppo["clip_param"] if ppo["use_clipped_value_loss"] else None,
        "normalize_advantage": ppo.get("normalize_advantage_per_mini_batch") or "rollout",
        "ent_coef": ppo["entropy_coef"],
        "vf_coef": ppo["value_loss_coef"],
        "max_grad_norm": ppo["max_grad_norm"],
        "linear_std": noise.get("std_type", "scalar") == "scalar",
        **dict.fromkeys(("pessimistic_value_clip", "clip_networks_apart", "shuffle_once"), True),
        "random_episode_ages": ages,
    }
    optimizer = ppo.get("optimizer", "adam")
    policy = {
        "net_arch": {"pi": list(actor["hidden_dims"]), "vf": list(critic["hidden_dims"])},
        "activation_fn": _ACTIVATIONS[actor["activation"].lower()],
        "ortho_init": False,
        "log_std_init": math.log(noise.get("init_std", 1.0)),
        "optimizer_class": _OPTIMIZERS[optimizer],
        "optimizer_kwargs": {} if optimizer == "sgd" else {"eps": 1e-8},
        **{f"{name}_obs": list(groups[name]) for name in ("actor", "critic") if groups},
    }
    if memory := _memory(actor, critic):
        algo["name"] = "ppo_lstm"
        policy |= memory
    env: Values = {"action_limit": settings.get("clip_actions")}
    if normalised := [n for n in ("actor", "critic") if settings[n]["obs_normalization"]]:
        # rsl_rl divides by the deviation plus 0.01, and does not clip.
        env["normalize"] = {"norm_reward": False, "epsilon": 1e-4, "clip_obs": 1e6}
        if len(normalised) == 1:
            env["normalize"]["norm_obs_keys"] = policy[f"{normalised[0]}_obs"]
    return {
        "total_timesteps": f"${{rollouts:{settings['max_iterations']}}}",
        "vecenv": {"n_envs": settings["num_envs"] if settings["num_envs"] > 1 else _ENVS},
        "algo": algo,
        "policy": policy,
        "env": env,
    }


def _memory(actor: Values, critic: Values) -> Values:
    """Return the policy's keys for any RNNs. sb3-contrib's own policy has two LSTMs of one size."""
    of_actor = _rnn(actor)
    of_critic = _rnn(critic)
    if not (of_actor or of_critic):
        return {}
    if of_actor and of_actor == of_critic and of_actor["kind"] == "lstm":
        return {"lstm_hidden_size": of_actor["units"], "n_lstm_layers": of_actor["layers"]}
    return {"class": _RNN_POLICY, "kwargs": {"actor_rnn": of_actor, "critic_rnn": of_critic}}


def _rnn(network: Values) -> Values | None:
    kind = network.get("rnn_type")
    if not kind:  # then mjlab leaves out the sizes too, so that an RNNModel has its defaults
        return dict(_USUAL_RNN) if network.get("class_name") == "RNNModel" else None
    if kind.lower() not in ("lstm", "gru"):
        raise ValueError(f"its network is a {kind}")
    units = network.get("rnn_hidden_dim", _USUAL_RNN["units"])
    return {"kind": kind.lower(), "units": units, "layers": network.get("rnn_num_layers", 1)}


def _check(ppo: Values, actor: Values, critic: Values, noise: Values) -> None:
    for network in (actor, critic):
        if network.get("class_name", "MLPModel") not in ("MLPModel", "RNNModel"):
            raise ValueError(f"its network is a {network['class_name']}")
    if ppo.get("class_name", "PPO") != "PPO":
        raise ValueError(f"its algorithm is {ppo['class_name']}")
    if extra := next((key for key in ("rnd_cfg", "symmetry_cfg") if ppo.get(key)), None):
        raise ValueError(f"it has a {extra}")
    if noise.get("class_name", "GaussianDistribution") != "GaussianDistribution":
        raise ValueError(f"its actions come from a {noise['class_name']}")
    if (
        actor["activation"] != critic["activation"]
        or actor["activation"].lower() not in _ACTIVATIONS
    ):
        raise ValueError(f"its activations are {actor['activation']} and {critic['activation']}")
