"""A policy as the two files that stock SB3 loads."""

import io
import pickle

from stable_baselines3.common.base_class import BaseAlgorithm

MODEL = "model.zip"
NORMALIZER = "vecnormalize.pkl"


def policy_files(model: BaseAlgorithm) -> dict[str, bytes]:
    archive = io.BytesIO()
    model.save(archive)
    files = {MODEL: archive.getvalue()}
    if (normalizer := model.get_vec_normalize_env()) is not None:
        files[NORMALIZER] = pickle.dumps(normalizer)
    return files
