"""A policy as the two files that stock SB3 loads."""

import contextlib
import io
import pickle
import warnings
from collections import deque
from collections.abc import Mapping
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.vec_env import VecNormalize

MODEL = "model.zip"
NORMALIZER = "vecnormalize.pkl"


def load_policy(
    algorithm: type[BaseAlgorithm], files: Mapping[str, bytes], device: str
) -> tuple[BasePolicy, VecNormalize | None]:
    # Only the policy is used, so the replay buffer that loading makes can be plain and tiny.
    plain: dict[str, Any] = {
        "buffer_size": 1,
        "replay_buffer_class": None,
        "replay_buffer_kwargs": {},
    }
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "You are trying to run .* on the GPU")
        model = algorithm.load(io.BytesIO(files[MODEL]), device=device, custom_objects=plain)
    return model.policy, pickle.loads(files[NORMALIZER]) if NORMALIZER in files else None


def policy_files(model: BaseAlgorithm) -> dict[str, bytes]:
    archive = io.BytesIO()
    buffers = model.ep_info_buffer, model.ep_success_buffer
    try:
        if model.ep_info_buffer is not None:
            window = getattr(model.ep_info_buffer, "maxlen", None)  # ARS keeps a list
            plain = (deque(values, window) for values in plain_episodes(model))
            model.ep_info_buffer, model.ep_success_buffer = plain
        # These would be pickled with their device, and loading makes them anew in any case.
        unsaved = ["weights", "_last_lstm_states"]
        # And whoever trains the model further must not log into this run's folder.
        model.save(archive, exclude=[*unsaved, "tensorboard_log"])
    finally:
        model.ep_info_buffer, model.ep_success_buffer = buffers
    files = {MODEL: archive.getvalue()}
    if (normalizer := model.get_vec_normalize_env()) is not None:
        files[NORMALIZER] = pickle.dumps(normalizer)
    return files


def plain_episodes(model: Any) -> tuple[list[Any], list[Any]]:
    """The numbers in SB3's recent episodes and successes. An env's infos may hold anything."""
    episodes = [plain_figures(each) for each in model.ep_info_buffer if isinstance(each, Mapping)]
    successes = (_number(each) for each in model.ep_success_buffer)
    return episodes, [each for each in successes if each is not None]


def plain_figures(values: Mapping[Any, Any]) -> dict[str, float]:
    numbers = {name: _number(value) for name, value in values.items() if isinstance(name, str)}
    return {name: number for name, number in numbers.items() if number is not None}


def _number(value: Any) -> float | None:
    with contextlib.suppress(Exception):  # it is the user's object, and may raise anything
        value = value.item() if hasattr(value, "item") else value
    if isinstance(value, bool | float):
        return float(value)
    return value if isinstance(value, int) else None
