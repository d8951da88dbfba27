"""Tell which algorithm saved an SB3 file, without loading it."""

import json
import zipfile
from pathlib import Path

from ..errors import RequestError, describe

# The first of these that a file's attributes or its policy's module have.
_SIGNS = {
    "sb3_contrib.common.recurrent.policies": "ppo_lstm",
    "_last_lstm_states": "ppo_lstm",
    "sb3_contrib.common.maskable.policies": "maskable_ppo",
    "sb3_contrib.crossq.policies": "crossq",
    "sb3_contrib.qrdqn.policies": "qrdqn",
    "top_quantiles_to_drop_per_net": "tqc",
    "cg_max_steps": "trpo",
    "n_delta": "ars",
    "exploration_fraction": "dqn",
    "target_policy_noise": "td3",  # which loads DDPG's too
    "target_entropy": "sac",
    "clip_range": "ppo",
    "gae_lambda": "a2c",
}


def algorithm_of(file: Path) -> str:
    """Return the `algo` that can load the file."""
    try:
        with zipfile.ZipFile(file) as archive:
            saved = json.loads(archive.read("data"))
        signs = {*saved, saved["policy_class"].get("__module__")}
    except (OSError, zipfile.BadZipFile, ValueError, KeyError, TypeError, AttributeError) as error:
        raise RequestError(
            f"{file} is not an SB3 model ({describe(error)}). Give a file that `model.save` wrote, "
            "or a run's folder."
        ) from None
    return next((algo for sign, algo in _SIGNS.items() if sign in signs), "ppo")
