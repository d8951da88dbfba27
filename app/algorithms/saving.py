"""A policy as the two files that stock SB3 loads."""

import io
import pickle
import warnings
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
    # These would be pickled with their device, and loading makes them anew in any case.
    model.save(archive, exclude=["weights", "_last_lstm_states"])
    files = {MODEL: archive.getvalue()}
    if (normalizer := model.get_vec_normalize_env()) is not None:
        files[NORMALIZER] = pickle.dumps(normalizer)
    return files
