"""A researcher's own method, and sb3-contrib's algorithms, beside stock SB3 on one thread."""

import argparse
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
import numpy as np
import sb3_contrib
import stable_baselines3 as sb3
import torch
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3.common.env_util import make_vec_env

import berth
from benchmarks import own_code
from benchmarks.exploration import manuals_rnd
from berth.terminal import columns

_PPO = {"n_steps": 128, "batch_size": 64}
_SECONDS = 2.0  # of each turn, roughly


@dataclass(frozen=True)
class Method:
    algorithm: str
    settings: dict[str, Any] = field(default_factory=lambda: _PPO)
    policy: Any = "MlpPolicy"
    subclass: Callable[[], Any] | None = None  # of Berth's; SB3's own code then adds its terms
    env: str = "CartPole-v1"
    n_envs: int = 4
    steps: int = 1024  # of the warm-up

    def model(self, *, stock: bool) -> Any:
        home = berth if not stock else sb3 if hasattr(sb3, self.algorithm) else sb3_contrib
        kind = self.subclass() if self.subclass else getattr(home, self.algorithm)
        wrapper = _masked if "Maskable" in self.algorithm else None
        envs = make_vec_env(self.env, self.n_envs, wrapper_class=wrapper)
        model = kind(self.policy, envs, seed=0, device="cpu", **self.settings)
        if stock and self.subclass:
            model.fast_engine.start(None)
        return model


def _masked(env: Any) -> gym.Env[Any, Any]:
    allowed = np.ones(2, bool)
    return ActionMasker(env, lambda _: allowed)


def _with(extractor: type) -> Method:
    return Method("PPO", _PPO | {"policy_kwargs": {"features_extractor_class": extractor}})


def _recurrent(units: int) -> Method:
    settings = {"n_steps": 128, "policy_kwargs": {"lstm_hidden_size": units}}
    return Method("RecurrentPPO", settings, "MlpLstmPolicy", steps=512)


METHODS = {
    "stock": Method("PPO"),
    "linear": _with(own_code.Linear),
    "policy": Method("PPO", policy=own_code.Policy),
    "residual": _with(own_code.Residual),
    "attention": _with(own_code.Attention),
    "extra_loss": Method("PPO", subclass=lambda: own_code.Consistent),
    "rnd": Method("PPO", subclass=manuals_rnd),
    "maskable": Method("MaskablePPO"),
    "lstm-64": _recurrent(64),
    "lstm-256": _recurrent(256),
    "tqc": Method("TQC", {}, env="Pendulum-v1", n_envs=1, steps=20),
    "qrdqn": Method("QRDQN", {}, n_envs=1, steps=128),
    "crossq": Method("CrossQ", {}, env="Pendulum-v1", n_envs=1, steps=9),
}


def speeds(turns: list[tuple[Any, Any]], steps: int, rounds: int) -> list[list[float]]:
    """Let some models, each with its callback, take turns. Return each round's steps a second."""

    def turn(model: Any, callback: Any, count: float) -> float:
        first = model.num_timesteps
        began = time.process_time()
        model.learn(int(count), callback, reset_num_timesteps=False)
        return float(model.num_timesteps - first) / (time.process_time() - began)

    counts = []
    for model, callback in turns:
        model.learn(steps + getattr(model, "learning_starts", 0), callback)
        counts.append(_SECONDS * turn(model, callback, steps))
    pairs = list(zip(turns, counts, strict=True))
    return [[turn(*each, count) for each, count in pairs] for _ in range(rounds)]


def row(name: str, rounds: list[list[float]], form: str) -> list[str]:
    medians = (f"{statistics.median(each):,.0f}" for each in zip(*rounds, strict=True))
    ratios = [second / first for first, second in rounds]
    spread = f"{min(ratios):{form}} to {max(ratios):{form}}"
    return [name, *medians, f"{statistics.median(ratios):{form}}", spread]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("methods", nargs="*", default=[*METHODS, "callback"])
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    torch.set_num_threads(1)
    rows = [["steps/s", "SB3, or no callback", "Berth", "ratio", "its range"]]
    for name in args.methods:
        if name == "callback":
            method = Method("PPO", {}, n_envs=1, steps=2048)
            turns = [(method.model(stock=False), each) for each in (None, own_code.Reader())]
        else:
            method = METHODS[name]
            turns = [(method.model(stock=stock), None) for stock in (True, False)]
        rounds = speeds(turns, method.steps, args.rounds)
        rows.append(row(name, rounds, ".0%" if name == "callback" else ".1f"))
    print(columns(rows))


if __name__ == "__main__":
    main()
