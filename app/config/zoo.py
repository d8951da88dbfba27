"""Translate an entry of an RL Zoo hyperparameter file into Berth's keys."""

import ast
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium
import yaml

from ..errors import RequestError, suggest
from .algorithms import ALGOS
from .fields import field_names, flag, leaves, whole
from .files import reading_yaml
from .resume_overrides import overridden
from .schema import PolicyConfig, Values, policy_kind
from .suites import is_atari, suite_of, unversioned

_MOVED = {
    "n_timesteps": "total_timesteps",
    "n_envs": "vecenv.n_envs",
    "env_kwargs": "env.kwargs",
    "normalize": "env.normalize",
    "frame_stack": "env.frame_stack",
    "noise_type": "algo.action_noise.type",
    "noise_std": "algo.action_noise.std",
    "seed": "seed",
}
_EXPRESSIONS = ("policy_kwargs", "replay_buffer_kwargs", "monitor_kwargs", "normalize")
_FLAGS = ("true", "false")
_OLD_HER = (
    "it is from HER as an algorithm of its own, which SB3 has dropped. Use the off-policy "
    "algorithm's file, with replay_buffer_class: HerReplayBuffer"
)
_REFUSED = {
    "device": "a preset never chooses the device. Give device= on the command line",
    **dict.fromkeys(("model_class", "online_sampling", "max_episode_length"), _OLD_HER),
}
# RL Zoo's wrappers that Gymnasium has too: (its class, its argument, RL Zoo's argument, default).
_TWINS = {
    "rl_zoo3.wrappers.FrameSkip": ("RepeatAction", "num_repeats", "skip", 4),
    "rl_zoo3.wrappers.YAMLCompatResizeObservation": ("ResizeObservation", "shape", "shape", None),
}
_ATARI = "stable_baselines3.common.atari_wrappers.AtariWrapper"


_ISAAC_NORMALIZE = ("normalize_input", "normalize_value", "clip_obs")
_OF_THE_ENV = ("env_wrapper", "vec_env_wrapper", "frame_stack", "env_kwargs")


class _DataLoader(yaml.SafeLoader):
    """Also reads what `yaml.dump` makes of RL Zoo's settings, and builds nothing but data."""

    def construct_python(self, tag: str, node: Any) -> object:
        """Read a value whose tag starts with `!!python/`."""
        if tag == "object/apply:collections.OrderedDict":
            arguments = self.construct_sequence(node, deep=True)
            return dict(*arguments)
        if tag == "tuple":
            return self.construct_sequence(node, deep=True)
        if tag.startswith("name:"):
            return tag.removeprefix("name:")
        return _Code(tag.partition(":")[2] or tag)


_DataLoader.add_multi_constructor("tag:yaml.org,2002:python/", _DataLoader.construct_python)


@dataclass(frozen=True)
class _Code:
    """Stands for a value that only running code could make."""

    name: str


def read_saved_run(folder: Path, algo: str) -> tuple[Values, bool]:
    """Return the env's settings in a run that RL Zoo saved, and whether that was normalised."""
    saved = {}
    for name in ("config.yml", "args.yml"):
        with reading_yaml(folder / name) as text:
            saved[name] = _named(yaml.load(text, _DataLoader))
    config, arguments = saved.values()
    entry = {key: config[key] for key in _OF_THE_ENV if config.get(key)}
    if arguments.get("env_kwargs") is not None:
        entry["env_kwargs"] = arguments["env_kwargs"]
    try:
        values, _ = _translate(entry, algo)
    except ValueError as error:
        raise RequestError(f"{folder}, which RL Zoo saved: {error}.") from None
    settings = {f"{group}.{k}": v for group, keys in values.items() for k, v in keys.items()}
    if isinstance(env_id := arguments.get("env"), str):
        packages = arguments.get("gym_packages") or []
        is_own = packages and not suite_of(env_id) and ":" not in env_id
        settings["env.id"] = f"{packages[-1]}:{env_id}" if is_own else env_id
        if is_atari(env_id):
            settings.setdefault("env.atari", False)
    return settings, bool(config.get("normalize"))


def read_preset(path: Path, algo: str, env_id: str) -> tuple[Values, dict[str, str]]:
    """Return the file's values for the env, and for each key where in the file it was set."""
    with reading_yaml(path) as text:
        entries = yaml.load(text, _DataLoader)
    if not isinstance(entries, dict):
        raise RequestError(f"{path}, line 1: expected an entry for each env, as RL Zoo has them.")
    if path.stem in ALGOS and path.stem != algo:
        raise RequestError(f"{path} is for {path.stem}, not {algo}. Add algo={path.stem}.")
    if (name := _entry_for(env_id, list(map(str, entries)))) is not None:
        _check_indented(entries, text, path, algo)
        entry, where = entries[name], f"{path}, entry {name}"
        source = f"the entry {name} of {path.name}"
    elif entries.keys() & _keys_of(algo):
        entry, where, source = entries, str(path), path.name  # flat, as Isaac Lab's files are
    else:
        raise RequestError(
            f"{path} has no entry for {env_id}, and no `default`."
            f"{suggest(env_id, map(str, entries))} Add one, or choose another env."
        )
    try:
        values, written = _translate(entry, algo)
    except ValueError as error:
        raise RequestError(f"{where}: {error}.") from None
    if is_atari(env_id):  # as RL Zoo does: a fixed policy can leave a game standing still
        values["eval"] = {"deterministic": False}
        values.setdefault("env", {}).setdefault("atari", False)
    origins = {ours: f"{where}, as {theirs}" for ours, theirs in written.items()}
    return values | {"preset": {"source": source}}, origins


def _keys_of(algo: str) -> set[str]:
    wrappers = ("callback", "env_wrapper", "vec_env_wrapper")
    isaacs = (*_ISAAC_NORMALIZE, "n_minibatches")
    return {"policy", *wrappers, *isaacs, *_MOVED, *_EXPRESSIONS, *field_names(ALGOS[algo])}


def _check_indented(entries: dict[Any, Any], text: str, path: Path, algo: str) -> None:
    """Refuse a key that stands beside the entries, unless it is there to be an anchor."""
    for key, value in entries.items():
        if key in _keys_of(algo) or not isinstance(value, dict | None):
            written = re.search(rf"(?m)^[\"']?{re.escape(str(key))}[\"']?\s*:\s*(&?)", text)
            if written and not written[1]:
                line = text.count("\n", 0, written.start()) + 1
                raise RequestError(
                    f"{path}, line {line}: {key} is in no env's entry, so it would be ignored. "
                    "Indent it under its env."
                )


def _entry_for(env_id: str, names: list[str]) -> str | None:
    bare = env_id.rpartition(":")[2]
    versions = sorted((n for n in names if unversioned(n) == unversioned(bare)), reverse=True)
    wanted = [env_id, bare, *versions, *(["atari"] if is_atari(env_id) else []), "default"]
    return next((name for name in wanted if name in names), None)


def _translate(entry: object, algo: str) -> tuple[Values, dict[str, str]]:
    """Return an entry's values under Berth's keys, and the entry's own key for each.

    Raises `ValueError`, naming every key that cannot be honoured.
    """
    if not isinstance(entry, dict):
        raise ValueError("expected `key: value` lines")
    if "n_minibatches" in entry:  # it wins, as in Isaac Lab
        entry = {key: value for key, value in entry.items() if key != "batch_size"}
    values: Values = {}
    written: dict[str, str] = {}
    problems = []
    for key, value in entry.items():
        try:
            _check_data(value)
            if key in _EXPRESSIONS and isinstance(value, str) and value.lower() not in _FLAGS:
                value = parse_literal(value)
            if key in _ISAAC_NORMALIZE:
                places = _isaac_normalize(entry)
            else:
                places = _places(str(key), value, algo)
            values = overridden(values, places)
            written |= {ours: key for ours, _ in leaves(places)}
        except ValueError as error:
            problems.append(f"{key} cannot be honoured: {error}")
    if problems:
        raise ValueError(".\n".join(problems))
    return values, written


def _check_data(value: object) -> None:
    if isinstance(value, _Code):
        raise ValueError(f"{value.name} would have to be run. Write its value instead")
    if isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            _check_data(part)


def _isaac_normalize(entry: Values) -> Values:
    """Isaac Lab's script clips observations at 100 unless it is told, and never clips rewards."""
    if "normalize" in entry:
        raise ValueError("the entry has RL Zoo's normalize as well. Keep one of the two")
    observations = flag(entry.get("normalize_input", False))
    rewards = flag(entry.get("normalize_value", False))
    if not (observations or rewards):
        return {"env.normalize": False}
    limits = {"clip_obs": entry.get("clip_obs", 100.0), "clip_reward": 1e30}
    return {"env.normalize": {"norm_obs": observations, "norm_reward": rewards, **limits}}


def _places(key: str, value: Any, algo: str) -> Values:
    """Translate one of RL Zoo's keys into Berth's dotted keys, with their values."""
    known = field_names(ALGOS[algo])
    if key in _REFUSED:
        raise ValueError(_REFUSED[key])
    if key.startswith("noise_") and "action_noise" not in known:
        raise ValueError(f"{algo} takes no action noise")
    if key == "noise_type":
        value = str(value).strip().replace("-", "_")
    if key == "n_envs" and ALGOS[algo].population_based:
        value = 1  # RL Zoo's ARS has one env too; there, this counts its helper processes
    if key == "n_minibatches" and {"n_epochs", "batch_size"} <= set(known):  # Isaac Lab's
        return {"algo.batch_size": f"${{rollouts:1,{whole(1)(value)}}}"}
    if key in _MOVED:
        return {_MOVED[key]: value}
    if key == "policy":
        kind = policy_kind(str(value))
        return {"policy.name": kind} if kind else {"policy.class": value}
    if key == "policy_kwargs":
        ours = set(field_names(PolicyConfig)) - {"name", "class", "kwargs"}
        return {f"policy.{'' if k in ours else 'kwargs.'}{k}": v for k, v in _named(value).items()}
    if key == "monitor_kwargs":
        if others := set(_named(value)) - {"info_keywords"}:
            raise ValueError(f"only its info_keywords are, not {', '.join(others)}")
        return {"env.info_keys": value.get("info_keywords", [])}
    if key == "callback":
        return {"callbacks": _listed(value)}
    if key == "vec_env_wrapper":
        return {"vecenv.wrappers": _listed(value)}
    if key == "env_wrapper":
        return _wrappers(_listed(value))
    if key not in known:
        raise ValueError(f"{algo} has no such hyperparameter.{suggest(key, known)}".rstrip("."))
    return {f"algo.{key}": value}


def _wrappers(wrappers: list[Any]) -> Values:
    places: Values = {"env.wrappers": []}
    for wrapper in wrappers:
        if not isinstance(wrapper, str) and len(_named(wrapper)) != 1:
            raise ValueError(f"{wrapper} is not one wrapper. Check its indentation")
        [(name, given)] = [(wrapper, None)] if isinstance(wrapper, str) else wrapper.items()
        named = dict(_named(given or {}))
        if name == _ATARI and not places["env.wrappers"]:
            places["env.atari"] = named or True
            continue
        if name in _TWINS and hasattr(gymnasium.wrappers, _TWINS[name][0]):
            twin, new, old, default = _TWINS[name]
            name, named = f"gymnasium.wrappers.{twin}", {new: named.pop(old, default), **named}
        # Gymnasium moves its wrappers between modules.
        name = re.sub(r"^gymnasium\.wrappers\.[a-z_]+\.", "gymnasium.wrappers.", name)
        places["env.wrappers"].append({name: named} if named else name)
    return {place: value for place, value in places.items() if value}


def _named(value: object) -> Values:
    if not isinstance(value, dict) or not all(isinstance(key, str) for key in value):
        raise ValueError(f"expected named arguments, not {value!r}")
    return value


def _listed(value: object) -> list[object]:
    return value if isinstance(value, list) else [] if value is None else [value]


def parse_literal(text: str) -> object:
    """Parse constants, lists, `{...}` and `dict(...)` without running any code.

    A name such as `nn.ReLU` comes back as text.
    """
    try:
        return _value(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, RecursionError, MemoryError, TypeError):
        raise ValueError("it is not a Python expression that can be read") from None


def _value(node: ast.expr) -> object:
    match node:
        case ast.Constant(value=None | bool() | int() | float() | str() as value):
            return value
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float() as value)):
            return -value
        case ast.List(elts=parts) | ast.Tuple(elts=parts):
            return list(map(_value, parts))
        case ast.Dict(keys=keys, values=values) if all(keys):
            return {_value(k): _value(v) for k, v in zip(keys, values, strict=True) if k}
        case ast.Call(func=ast.Name("dict"), args=[], keywords=named) if all(n.arg for n in named):
            return {n.arg: _value(n.value) for n in named}
        case ast.Name(id=name):
            return name
        case ast.Attribute(value=ast.Name() | ast.Attribute() as owner, attr=name):
            return f"{_value(owner)}.{name}"
    raise ValueError(f"`{ast.unparse(node)}` would have to be run. Write its value instead")
