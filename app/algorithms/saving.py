"""Save a policy as the two files that stock SB3 loads, and load one again."""

import contextlib
import io
import json
import logging
import pickle
import warnings
import zipfile
from collections import deque
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.vec_env import VecNormalize

from ..config.schema import Config
from ..config.variables import REFERENCE, with_variables
from ..errors import RequestError, describe, without_secrets
from ..runs.checkpoints import Checkpoints, kept_policies, kept_policy, read_archive
from ..runs.sb3_file import MODEL, NORMALIZER, normalizer_of
from .build import algorithm_class

log = logging.getLogger(__name__)

Policy = tuple[BasePolicy, VecNormalize | None]  # with its normaliser, if it has one


def load_policy(algorithm: type[BaseAlgorithm], files: Mapping[str, bytes], device: str) -> Policy:
    """Load a policy and its normaliser from the contents of their files."""
    # Only the policy is used, so the replay buffer that loading makes can be plain and tiny.
    plain: Any = {"buffer_size": 1, "replay_buffer_class": None, "replay_buffer_kwargs": {}}
    with zipfile.ZipFile(io.BytesIO(files[MODEL])) as archive:
        attributes = json.loads(archive.read("data"))
    texts = {name: value for name, value in attributes.items() if isinstance(value, str)}
    plain |= with_variables({name: text for name, text in texts.items() if REFERENCE.search(text)})
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "You are trying to run .* on the GPU")
        model = algorithm.load(io.BytesIO(files[MODEL]), device=device, custom_objects=plain)
    return model.policy, pickle.loads(files[NORMALIZER]) if NORMALIZER in files else None


def policy_files(model: BaseAlgorithm) -> dict[str, bytes]:
    """Return the contents of model.zip, and of vecnormalize.pkl if the envs are normalised."""
    archive = io.BytesIO()
    buffers = model.ep_info_buffer, model.ep_success_buffer
    texts = {name: value for name, value in vars(model).items() if type(value) is str}
    try:
        vars(model).update({name: without_secrets(text) for name, text in texts.items()})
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
        vars(model).update(texts)
    files = {MODEL: archive.getvalue()}
    if (normalizer := model.get_vec_normalize_env()) is not None:
        files[NORMALIZER] = pickle.dumps(normalizer)
    return files


def plain_episodes(model: Any) -> tuple[list[Any], list[Any]]:
    """Return the numbers in SB3's recent episodes and successes, without an env's other values."""
    episodes = [plain_metrics(each) for each in model.ep_info_buffer if isinstance(each, Mapping)]
    successes = (_number(each) for each in model.ep_success_buffer)
    return episodes, [each for each in successes if each is not None]


def plain_metrics(values: Mapping[Any, Any]) -> dict[str, float]:
    """Keep those of a mapping's values that are numbers."""
    numbers = {name: _number(value) for name, value in values.items() if isinstance(name, str)}
    return {name: number for name, number in numbers.items() if number is not None}


def _number(value: Any) -> float | None:
    with contextlib.suppress(Exception):  # it is the user's object, and may raise anything
        value = value.item() if hasattr(value, "item") else value
    if isinstance(value, bool | float):
        return float(value)
    return value if isinstance(value, int) else None


def load_saved(run: Path, which: str, config: Config, device: str) -> Policy:
    """Load one of a run's policies: `last`, `best`, or that of a timestep."""
    checkpoints = {str(int(path.stem)): path for path in Checkpoints(run).files()}
    kept = {str(steps): run / kept_policy(steps) for steps in kept_policies(run)}
    folders = {"last": run, "best": run / "best"} | dict.fromkeys(checkpoints, run) | kept
    folders = {name: folder for name, folder in folders.items() if (folder / MODEL).exists()}
    which = str(int(which)) if which.isdecimal() else which
    if which not in folders:
        remedy = f"Choose model= from {', '.join(folders)}" if folders else "Let it train further"
        raise RequestError(f"{run} has saved no policy called {which}. {remedy}.")
    algorithm = algorithm_class(config)
    try:
        normalised = config.env.normalize or (folders[which] / NORMALIZER).exists()
        names = (MODEL, NORMALIZER) if normalised else (MODEL,)
        files = {name: (folders[which] / name).read_bytes() for name in names}
        policy, normalizer = load_policy(algorithm, files, device)
        if which in checkpoints and which not in kept:
            _rewind(policy, normalizer, read_archive(checkpoints[which])["model"])
    except Exception as error:
        raise RequestError(
            f"The {which} policy of {run} cannot be loaded ({describe(error)}). Run this where "
            "your own modules can be imported, or choose another with model=."
        ) from None
    return policy, normalizer


def load_file(path: Path, config: Config, device: str) -> Policy:
    """Load the policy of any SB3 file, with the normaliser that was saved beside it."""
    if (beside := normalizer_of(path, config.env.id)) is not None:
        log.info("Observations are normalised by %s.", beside)
    elif config.env.normalize:
        raise RequestError(
            f"env.normalize is on, but {path} has no {NORMALIZER} beside it. Put the one that it "
            "was trained with there, or set env.normalize=false."
        )
    try:
        files = {MODEL: path.read_bytes()} | ({NORMALIZER: beside.read_bytes()} if beside else {})
        return load_policy(algorithm_class(config), files, device)
    except Exception as error:
        raise RequestError(
            f"{path} cannot be loaded as algo={config.algo.name} ({describe(error)}). Name its "
            "algorithm with algo=, and run this where the modules that it uses can be imported."
        ) from None


def _rewind(policy: BasePolicy, normalizer: VecNormalize | None, state: dict[str, Any]) -> None:
    weights = state["parameters"]["policy"]
    policy.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()})
    if normalizer is not None and normalizer.norm_obs:
        ours = normalizer.obs_rms
        _, *saved = (part for part in state["wrappers"] if "mean" in part)  # the returns' is first
        for moments, part in zip(
            ours.values() if isinstance(ours, dict) else [ours], saved, strict=True
        ):
            vars(moments).update(part)
