"""Tell which algorithm saved an SB3 file, and find its statistics, without loading it."""

import json
import re
import zipfile
from pathlib import Path

from ..errors import RequestError, describe

MODEL = "model.zip"
NORMALIZER = "vecnormalize.pkl"
# The run's own copy of the model that it started from, from which a resume rebuilds the networks.
WARM_START_COPY = "init_from.zip"
WARM_START_NORMALIZER = "init_from_vecnormalize.pkl"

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


def normalizer_of(model: Path, env_id: str) -> Path | None:
    """Find the VecNormalize file that Berth, SB3's callback or RL Zoo saved with a model."""
    folder = model.parent
    places = [folder / (WARM_START_NORMALIZER if model.name == WARM_START_COPY else NORMALIZER)]
    if numbered := re.fullmatch(r"(.*)_(\d+_steps)", model.stem):
        places.insert(0, folder / f"{numbered[1]}_vecnormalize_{numbered[2]}.pkl")
    # RL Zoo keeps it, with its arguments, in a folder that is named after the env, as its last
    # model is.
    names = model.stem, env_id.rpartition(":")[2].replace("/", "-")
    places += [folder / name / NORMALIZER for name in names if name != "best"]
    zoo = [path.with_name(NORMALIZER) for path in folder.glob("*/args.yml")]
    return next(filter(Path.is_file, [*places, *(zoo if len(zoo) == 1 else [])]), None)
