"""Rules that span several keys."""

import re
from collections.abc import Iterator
from typing import Any

from app.config.algos import ALGOS, Ars, Clipped, Dqn, OffPolicy, OnPolicy, Trpo
from app.config.fields import keyword_of, read
from app.config.schema import Config
from app.config.suites import is_atari, known_actions
from app.errors import RequestError

_NOT_FOR_ARS = "^(features_extractor|optimizer|normalize)_"


def checked_config(values: dict[str, Any]) -> Config:
    config = read(Config, _settled(values))
    problems = [*_algo_problems(config), *_policy_problems(config), *_other_problems(config)]
    if problems:
        raise RequestError("\n".join(problems))
    return config


def _settled(values: dict[str, Any]) -> dict[str, Any]:
    """With what one key implies for another."""
    groups: list[Any] = [values.get(group) for group in ("algo", "env", "policy", "eval")]
    if not all(isinstance(group, dict) for group in groups):
        return values
    algo, env, policy, evaluation = groups
    if (algo.get("name"), keyword_of(policy.get("name"))) == ("ppo", "lstm"):
        algo = {key: value for key, value in algo.items() if value or "rollout_buffer" not in key}
        algo["name"] = "ppo_lstm"
    if keyword_of(env.get("atari")) == "auto":
        own = re.search("Atari|obs_type", f"{env.get('wrappers')} {env.get('kwargs')}")
        env = env | {"atari": is_atari(str(env.get("id"))) and not own}
    if str(evaluation.get("video")).lower() == "true" and isinstance(env.get("kwargs"), dict):
        env = env | {"kwargs": {**env["kwargs"], "render_mode": "rgb_array"}}
    return values | {"algo": algo, "env": env}


def _algo_problems(config: Config) -> Iterator[str]:
    algo, n_envs = config.algo, config.vecenv.n_envs
    if isinstance(algo, OnPolicy) and algo.normalize_advantage:
        batch = min(algo.n_steps * n_envs, algo.batch_size if isinstance(algo, Clipped) else 2)
        if batch < 2:
            yield (
                "Advantages cannot be normalised over one sample. Raise algo.batch_size or "
                "algo.n_steps, or set algo.normalize_advantage=false."
            )
    if isinstance(algo, Clipped) and algo.clip_range_vf == 0:
        yield "algo.clip_range_vf=0 would freeze the values. Use null for no clipping."
    if isinstance(algo, Trpo) and algo.sub_sampling_factor >= algo.n_steps * n_envs:
        yield "algo.sub_sampling_factor leaves under two samples of a rollout. Lower it."
    if isinstance(algo, Ars) and n_envs > 1:
        yield "ars plays its candidates one after another. Set vecenv.n_envs=1."
    if algo.kwargs and not algo.class_:
        yield "algo.kwargs is for a class of your own. Name it in algo.class, or leave them out."
    if isinstance(algo, Dqn) and algo.exploration_fraction == 0:
        yield "algo.exploration_fraction must be above 0. Use 1e-9 to start at the final rate."
    if isinstance(algo, OffPolicy):
        if algo.train_freq[1] == "episode" and n_envs > 1:
            yield "algo.train_freq in episodes needs vecenv.n_envs=1. Or give it in steps."
        timeouts = (algo.replay_buffer_kwargs or {}).get("handle_timeout_termination", True)
        if algo.optimize_memory_usage and timeouts:
            yield (
                "algo.optimize_memory_usage needs "
                "algo.replay_buffer_kwargs.handle_timeout_termination=false."
            )


def _policy_problems(config: Config) -> Iterator[str]:
    algo, policy = config.algo, config.policy
    for key, value in vars(policy).items():
        takers = [name for name, schema in ALGOS.items() if key in schema.policy_keys]
        if value is not None and takers and algo.name not in takers:
            yield f"policy.{key} is for {', '.join(takers)}, not {algo.name}. Leave it out."
        if value is not None and isinstance(algo, Ars) and re.search(_NOT_FOR_ARS, key):
            yield f"policy.{key} is not for ars. Leave it out."
    if policy.name not in ("auto", *algo.policies):
        takers = [name for name, schema in ALGOS.items() if policy.name in schema.policies]
        yield f"policy={policy.name} is not for {algo.name}. Use algo={' or '.join(takers)}."
    if policy.name == "linear" and (policy.net_arch or policy.activation_fn):
        yield "policy=linear has no layers to describe. Use policy=mlp, or leave those keys out."
    if isinstance(policy.net_arch, dict):
        critic = "vf" if isinstance(algo, OnPolicy) else "qf"
        if isinstance(algo, Dqn | Ars):
            yield f"{algo.name} has one network, so policy.net_arch is a list, such as [64,64]."
        elif set(policy.net_arch) != {"pi", critic}:
            yield f"For {algo.name}, policy.net_arch names exactly two networks: pi and {critic}."
    if policy.squash_output and isinstance(algo, OnPolicy) and not vars(algo).get("use_sde"):
        yield "policy.squash_output needs algo.use_sde=true."


def _other_problems(config: Config) -> Iterator[str]:
    vecenv = config.vecenv
    if vecenv.name == "native" and (vecenv.workers or 1) > 1:
        yield "vecenv=native steps all its envs in one process. Leave vecenv.workers out."
    if vecenv.name == "envpool" and config.env.wrappers:
        yield "EnvPool's envs are C++, and take no wrappers. Set env.wrappers=[], or use subproc."
    if vecenv.batched and config.algo.name == "maskable_ppo":
        yield f"vecenv={vecenv.name} carries no action masks. Use vecenv=subproc."
    if vecenv.name == "native" and config.env.atari:
        yield "env.atari does not apply to vecenv=native. Use vecenv=envpool or vecenv=subproc."
    if vecenv.workers is not None and vecenv.workers > vecenv.n_envs:
        yield (
            f"vecenv.workers={vecenv.workers} is more than vecenv.n_envs={vecenv.n_envs}. "
            "Lower the first or raise the second."
        )
    for key in ("step_timeout", "restarts"):
        if getattr(vecenv, key) and vecenv.name == "dummy":
            yield f"vecenv.{key} needs workers, which can be killed. Use vecenv=subproc."
    kind = known_actions(config.env)
    if kind is not None and kind not in config.algo.actions:
        others = [name for name, schema in ALGOS.items() if kind in schema.actions]
        yield (
            f"algo={config.algo.name} does not fit: {config.env.id} has "
            f"{kind} actions. Use algo={' or '.join(others)}."
        )
