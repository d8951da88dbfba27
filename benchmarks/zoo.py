"""Read every entry of the installed RL Zoo's files, and compare with what RL Zoo makes of it.

The entries for our four suites are also compared with the tuned presets.
"""

import copy
import inspect
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import gymnasium as gym
import rl_zoo3
import yaml
from hydra.types import RunMode
from rl_zoo3 import exp_manager

from berth.config.algorithms import ALGOS
from berth.config.rules import checked_config
from berth.config.schema import Config, Normalize
from berth.config.suites import suite_of
from berth.errors import RequestError
from berth.hydra_adapter.compose import resolved, start_hydra
from berth.sb3.build import algorithm_class, sb3_arguments

ENVS: Any = SimpleNamespace(action_space=gym.spaces.Box(-1, 1, (1,)))
STAND_INS = {"atari": "ALE/Pong-v5", "default": "Unlisted-v0"}
HYDRA = start_hydra()


def compose(*overrides: str) -> Config:
    return checked_config(resolved(HYDRA.compose_config("config", list(overrides), RunMode.RUN)))


def comparable(value: Any) -> Any:
    if isinstance(value, dict):
        if set(value) == {"pi", "vf"} and value["pi"] == value["vf"]:
            return value["pi"]
        return {key: comparable(part) for key, part in value.items() if part not in (None, {})}
    if isinstance(value, tuple):
        return value[0] if value[1] == "step" else value
    if "Schedule" in type(value).__name__:
        return value(1) if value(1) == value(0) else [round(value(x), 12) for x in (1, 0.5, 0)]
    return repr(value) if "Noise" in type(value).__name__ else value


def ours(config: Config) -> dict[str, Any]:
    return {
        **sb3_arguments(config, ENVS),
        "n_timesteps": config.total_timesteps,
        "n_envs": config.vecenv.n_envs,
        "frame_stack": config.env.frame_stack,
        "normalize": config.env.normalize,
        "wrappers": len(config.env.wrappers) + bool(config.env.atari),
    }


def theirs(entry: dict[str, Any], config: Config) -> dict[str, Any]:
    """By RL Zoo's own code, except for wrappers, whose packages need not be installed."""
    entry = copy.deepcopy(entry)
    wrappers, policy = entry.pop("env_wrapper", []), entry["policy"]
    zoo = object.__new__(exp_manager.ExperimentManager)
    vars(zoo).update(verbose=0, n_timesteps=0, n_evaluations=1, frame_stack=1)
    vars(zoo).update(normalize=False, normalize_kwargs={})
    vars(exp_manager)["print"] = lambda *_: None
    found = zoo._preprocess_action_noise(zoo._preprocess_hyperparams(entry)[0], {}, ENVS)
    assert config.policy.name == "auto" or policy.lower().startswith(config.policy.name[:3])
    assert zoo.normalize_kwargs.pop("gamma", None) == entry.get("gamma") or not zoo.normalize
    parameters = inspect.signature(algorithm_class(config)).parameters
    keys = set(vars(config.algo)) & set(parameters)
    return {
        **{key: parameters[key].default for key in keys},
        **{key: value for key, value in found.items() if key != "policy"},
        "n_timesteps": zoo.n_timesteps,
        "n_envs": 1
        if config.algo.name == "ars"
        else zoo.n_envs,  # as its `setup_experiment` has it
        "frame_stack": zoo.frame_stack,
        "normalize": Normalize(**zoo.normalize_kwargs) if zoo.normalize else None,
        "wrappers": len(wrappers) if isinstance(wrappers, list) else 1,
    }


def verdict(path: Path, name: str, entry: dict[str, Any]) -> str:
    algo, env = path.stem if path.stem in ALGOS else "sac", STAND_INS.get(name, name)
    subject = (f"algo={algo}", f"env={env}")
    try:
        read = compose(*subject, f"preset={path}")
    except RequestError as error:
        print(f"refused: {path.name} {name}: {str(error).splitlines()[0].partition(': ')[2]}")
        return "WRONGLY REFUSED" if suite_of(env) else "refused"
    configs = {"read": read}
    if suite_of(env) and (tuned := compose(*subject)).preset.source:
        configs["read, and a preset"] = tuned
    elif suite_of(env):
        print(f"no preset: {path.name} {name}, whose wrappers are {read.env.wrappers}")
    for kind, config in configs.items():
        found, wanted = comparable(ours(config)), comparable(theirs(entry, config))
        if found != wanted or (config.env.atari, config.env.wrappers) != (
            read.env.atari,
            read.env.wrappers,
        ):
            print(f"{path.name} {name}, {kind}:\n  {found}\n  {wanted}")
            return "DIFFERENT"
    return list(configs)[-1]


def main() -> None:
    verdicts = Counter(
        verdict(path, name, entry)
        for path in sorted(Path(rl_zoo3.__file__).parent.glob("hyperparams/*.yml"))
        for name, entry in yaml.safe_load(path.read_text()).items()
    )
    print(f"{verdicts.total()} entries: {dict(verdicts)}")
    sys.exit(any(map(str.isupper, verdicts)))


if __name__ == "__main__":
    main()
