"""Build a `Config` from plain values, and check the rules that span several keys."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..errors import RequestError, suggest
from ..metric_names import EVAL_INFO, EVAL_METRICS, EVAL_SUCCESS
from .algorithms import ALGOS, Algo, Custom, OnPolicy, algorithms_for
from .fields import keyword_of, listed_gpus, names_a_gpu, read
from .schema import MAX_ENVS, Config, Values, with_folder
from .suites import is_atari, is_standard, is_task, known_actions
from .variables import filled

_TRAININGS = ("rollout/", "train/", "time/")  # the sections of what SB3 logs


def checked_config(values: Values, folder: Path | None = None) -> Config:
    """Turn plain values into a `Config`, or raise an error that names the wrong keys.

    Given the run's `folder`, it fills in that, and the variables, wherever a value refers to them.
    """
    config = read(Config, _with_implied(filled(with_folder(values, folder)) if folder else values))
    problems = [*config.algo.problems(config.vecenv.n_envs), *_policy_problems(config)]
    problems += [*_sharing_problems(config), *_metric_problems(config), *_other_problems(config)]
    problems += _rank_problems(config)
    if problems:
        raise RequestError("\n".join(problems))
    return replace(config, written=values, folder=folder)


def _with_implied(values: Values) -> Values:
    """Add what one key implies for another."""
    groups: list[Any] = [values.get(group) for group in ("algo", "env", "policy", "eval")]
    if not all(isinstance(group, dict) for group in groups):
        return values
    algo, env, policy, evaluation = groups
    variant = ALGOS.get(str(algo.get("name")), Algo).recurrent_variant
    if variant and keyword_of(policy.get("name")) == "lstm":
        algo = algo | {"name": variant}
    if ALGOS.get(str(algo.get("name")), Algo).recurrent:  # as a task's preset may have made it
        algo = {key: value for key, value in algo.items() if value or "rollout_buffer" not in key}
    if keyword_of(env.get("atari")) == "auto":
        own = re.search("Atari|obs_type", f"{env.get('wrappers')} {env.get('kwargs')}")
        env = env | {"atari": is_atari(str(env.get("id"))) and not own}
    if str(evaluation.get("video")).lower() == "true" and isinstance(env.get("kwargs"), dict):
        env = env | {"kwargs": {**env["kwargs"], "render_mode": "rgb_array"}}
    wanted = str(evaluation.get("metric")).removeprefix("eval/")
    if wanted.startswith("info/") and isinstance(listed := env.get("info_keys", []), list):
        env = env | {"info_keys": list(dict.fromkeys([*listed, wanted.removeprefix("info/")]))}
    vecenv = values.get("vecenv")
    if is_task(str(env.get("id"))) and isinstance(vecenv, dict) and vecenv.get("name") == "auto":
        values = values | {"vecenv": vecenv | {"name": "native"}}
    return values | {"algo": algo, "env": env}


def _policy_problems(config: Config) -> Iterator[str]:
    algo, policy = config.algo, config.policy
    if isinstance(algo, Custom):
        return  # only its own policy knows what it takes
    for key, value in vars(policy).items():
        takers = [name for name, schema in ALGOS.items() if key in schema.policy_keys]
        if value is not None and takers and algo.name not in takers:
            yield f"policy.{key} is for {', '.join(takers)}, not {algo.name}. Leave it out."
        if value is not None and key.startswith(algo.refused_policy_keys):
            yield f"policy.{key} is not for {algo.name}. Leave it out."
    if policy.name not in ("auto", *algo.policies):
        takers = [name for name, schema in ALGOS.items() if policy.name in schema.policies]
        yield f"policy={policy.name} is not for {algo.name}. Use algo={' or '.join(takers)}."
    if policy.name == "linear" and (policy.net_arch or policy.activation_fn):
        yield "policy=linear has no layers to describe. Use policy=mlp, or leave those keys out."
    if isinstance(policy.net_arch, dict):
        if (critic := algo.critic) is None:
            yield (
                f"{algo.name} has one network, so policy.net_arch is a list, such as [64,64]. "
                f"This has the keys {', '.join(map(str, policy.net_arch))}."
            )
        elif set(policy.net_arch) != {"pi", critic}:
            yield (
                f"For {algo.name}, policy.net_arch names exactly two networks: pi and {critic}. "
                f"{_net_arch_fault(list(policy.net_arch), ['pi', critic])}"
            )
    if policy.squash_output and isinstance(algo, OnPolicy) and not vars(algo).get("use_sde"):
        yield "policy.squash_output needs algo.use_sde=true."


def _net_arch_fault(given: list[str], wanted: list[str]) -> str:
    faults = [f"has the key {key}" for key in given if key not in wanted]
    faults += [f"lacks {key}" for key in wanted if key not in given]
    return f"This one {', and '.join(faults)}."


def _sharing_problems(config: Config) -> Iterator[str]:
    if not config.eval.shared:
        return
    if config.vecenv.name != "native":
        yield "eval.shared is for a simulator, under vecenv=native. Leave it out."
    own_envs = {
        "eval.env": config.eval.env,
        "eval.kwargs": config.eval.kwargs,
        "eval.background": config.eval.background,
        "device.eval": config.device.eval,
    }
    for key, value in own_envs.items():
        if value:
            yield f"{key} needs a second simulator, and eval.shared has none. Leave one out."


def _rank_problems(config: Config) -> Iterator[str]:
    devices, algo = config.device, config.algo
    ranks, listed = devices.ranks, listed_gpus(devices.spec)
    if listed and ranks % len(listed):  # under torchrun, each machine may have the same list
        yield f"device={devices.spec} has {len(listed)} GPUs. Leave device.count={ranks} out."
    if ranks == 1:
        return
    if not listed and names_a_gpu(devices.spec):
        yield (
            f"device={devices.spec} is one GPU, and the run has {ranks} ranks. List one for each, "
            "as in device=[cuda:1,cuda:3], or take any with device=cuda."
        )
    for key, value in (("device.learner", devices.learner), ("device.envs", devices.envs)):
        if value and names_a_gpu(value):
            yield f"{key}={value}: each rank has a GPU of its own. List them all in device=[...]."
    if isinstance(algo, Custom):
        yield (
            "Berth cannot pool the updates of algo=custom over ranks. Use one device, or give "
            "algo.class with the algorithm that it is built on, such as algo=ppo."
        )
    elif algo.fast_class is None or config.engine.name == "sb3":
        subject = "engine=sb3" if algo.fast_class else f"algo={algo.name}"
        yield f"Only the fast engine pools updates over ranks. Train {subject} on one device."
    totals = {"vecenv.n_envs": config.vecenv.n_envs}
    totals["algo.batch_size"] = getattr(algo, "batch_size", 0)
    for key, total in totals.items():
        if total % ranks:
            yield (
                f"{key}={total} is a total, which {ranks} ranks share equally. Make it a multiple "
                f"of {ranks}, such as {total + -total % ranks}."
            )


def _metric_problems(config: Config) -> Iterator[str]:
    """Refuse an `eval.metric` that nothing in this run could log."""
    metric = config.eval.metric
    has_own_code = config.callbacks or config.algo.class_ or config.vecenv.name == "native"
    if metric == EVAL_SUCCESS and is_standard(config.eval_env):
        yield f"eval.metric={metric}: {config.eval_env.id} gives no is_success. Choose another."
    if has_own_code or metric in EVAL_METRICS or metric.startswith((EVAL_INFO, *_TRAININGS)):
        return
    known = [*EVAL_METRICS, *(f"{EVAL_INFO}{key}" for key in config.env.info_keys)]
    hint = suggest(metric, known) or suggest(f"{EVAL_INFO}{metric}", known)
    yield (
        f"eval.metric={metric}: nothing logs that.{hint} Choose from {', '.join(EVAL_METRICS)}, "
        f"{EVAL_INFO}KEY for a number in an episode's last info, or another key of metrics.jsonl."
    )


def _other_problems(config: Config) -> Iterator[str]:
    vecenv = config.vecenv
    if isinstance(config.algo, Custom) and config.preset.name not in ("tuned", "none"):
        yield f"preset={config.preset.name} is not for algo=custom. Put its values in algo.kwargs."
    if vecenv.n_envs > MAX_ENVS and not vecenv.batched:
        yield (
            f"vecenv.n_envs={vecenv.n_envs}: expected a whole number from 1 to {MAX_ENVS:,}. Only "
            "a batched env may have more, with vecenv=native or envpool."
        )
    if is_task(config.env.id) and vecenv.name != "native":
        yield f"{config.env.id} is one batch of envs. Leave vecenv={vecenv.name} out."
    if getattr(config.algo, "random_episode_ages", False) and vecenv.name != "native":
        yield "algo.random_episode_ages is for a simulator, under vecenv=native. Set it to false."
    if vecenv.name == "native" and (vecenv.workers or 1) > 1:
        yield "vecenv=native steps all its envs in one process. Leave vecenv.workers out."
    if vecenv.name == "envpool" and config.env.wrappers:
        yield "EnvPool's envs are C++, and take no wrappers. Set env.wrappers=[], or use subproc."
    if vecenv.name == "envpool" and config.algo.uses_masks:
        yield "vecenv=envpool carries no action masks. Use vecenv=subproc."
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
        yield (
            f"algo={config.algo.name} does not fit: {config.env.id} has "
            f"{kind} actions. Use algo={algorithms_for(kind)}."
        )
