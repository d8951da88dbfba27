"""Tell what a model's file holds, and which algorithm saved it, without loading it."""

import io
import json
import zipfile
from pathlib import Path
from typing import IO

from ..errors import RequestError, describe
from .checkpoints import State, read_archive, write_archive

MODEL = "model.zip"
NORMALIZER = "vecnormalize.pkl"
# The run's own copy of the model that it started from, from which a resume rebuilds the networks.
WARM_START_COPY = "init_from.zip"
WARM_START_NORMALIZER = "init_from_vecnormalize.pkl"
# The member of model.zip that holds the model's interface, in a checkpoint's form. SB3 skips it.
_INTERFACE = "berth_interface.zip"
INTERFACE_FORMAT = 1

# The first of these that a file's attributes or its policy's module have.
_SIGNS = {
    "uses_action_masks": "maskable_ppo_lstm",
    "berth.sb3.rnn_policy": "ppo_lstm",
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
# The same for a policy alone, by the names of its weights and arguments.
_POLICY_SIGNS = {
    b"lstm_actor.": "ppo_lstm",
    b"quantile_net_target.": "qrdqn",
    b"q_net_target.": "dqn",
    b"n_quantiles": "tqc",
    b"actor_target.": "td3",
    b"critic_target.": "sac",
    b"critic.qf0": "crossq",
    b"value_net.": "ppo",
}
_REMEDY = "Give a file that SB3's `model.save` or `model.policy.save` wrote."


def algorithm_of(file: Path) -> str:
    """Return the `algo` that can load a model or a policy, or say what else the file is."""
    try:
        with zipfile.ZipFile(file) as archive:
            if "data" in archive.namelist():
                return _of_model(json.loads(archive.read("data")))
            return _of_policy(archive)
    except _OtherKind as kind:
        raise RequestError(f"{file} is {kind}") from None
    except (OSError, zipfile.BadZipFile, ValueError, KeyError, TypeError, AttributeError) as error:
        raise RequestError(f"{file} is not an SB3 model ({describe(error)}). {_REMEDY}") from None


class _OtherKind(Exception):
    """The file is of a known kind that cannot be used. The message completes "It is ..."."""


def _of_model(saved: State) -> str:
    if "policy_class" not in saved and "policy" in saved:
        raise _OtherKind(f"a model of the first Stable Baselines, for TensorFlow. {_REMEDY}")
    module = saved["policy_class"].get("__module__") or ""
    if module.startswith("sbx.") or ("key" in saved and "TrainState" in str(saved)):
        raise _OtherKind(
            "a model of SBX, whose networks are JAX's. Berth loads only SB3's, which are torch's. "
            "Use it with SBX, or train again."
        )
    signs = {*saved, module}
    return next((algo for sign, algo in _SIGNS.items() if sign in signs), "ppo")


def _of_policy(archive: zipfile.ZipFile) -> str:
    names = archive.namelist()
    if "state.json" in names:
        raise _OtherKind("a checkpoint, which is for `berth resume`. Give the run's model.zip.")
    pickles = [name for name in names if name.endswith("/data.pkl")]
    if not pickles:
        raise ValueError("it has no `data`")
    pickled = archive.read(pickles[0])
    if b"state_dict" not in pickled or b"observation_space" not in pickled:
        raise _OtherKind(f"a file of `torch.save`'s, with no SB3 policy's settings. {_REMEDY}")
    for sign, algo in _POLICY_SIGNS.items():
        if sign in pickled:
            return algo
    raise _OtherKind(f"a part of a policy, such as its actor, or a policy of ARS. {_REMEDY}")


def is_policy_alone(file: Path) -> bool:
    """Say whether a file that `algorithm_of` accepts was written by `policy.save`."""
    with zipfile.ZipFile(file) as archive:
        return "data" not in archive.namelist()


def add_interface(model: IO[bytes], stored: State) -> None:
    """Add an interface to what SB3's `save` has written."""
    inner = io.BytesIO()
    write_archive(inner, stored)
    with zipfile.ZipFile(model, "a") as archive:
        archive.writestr(_INTERFACE, inner.getvalue())


def stored_interface(model: Path | IO[bytes]) -> State | None:
    """Return the interface that a model carries, or None if it has none."""
    with zipfile.ZipFile(model) as archive:
        if _INTERFACE not in archive.namelist():
            return None
        stored: State = read_archive(io.BytesIO(archive.read(_INTERFACE)))
    if stored["format"] > INTERFACE_FORMAT:
        raise RequestError("The model was saved by a later Berth. Upgrade Berth.")
    return stored
