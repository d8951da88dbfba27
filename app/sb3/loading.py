"""Load a policy with its interface: from a run, from another tool's file, or from memory."""

import contextlib
import io
import json
import logging
import warnings
import zipfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import BasePolicy

from ..config.dotted import locate
from ..config.schema import Config
from ..config.variables import REFERENCE, with_variables
from ..envs.interface import Interface
from ..envs.moments import of_normalize_observation
from ..errors import RequestError, describe
from ..models.model_file import ModelFile
from ..models.normalizers import read_normalizer
from ..stored.checkpoints import Checkpoints, State, kept_policies, kept_policy, read_archive
from ..stored.sb3_file import MODEL, NORMALIZER, is_policy_alone, stored_interface
from ..stored.upgrade import normalizer_moments, wrapper_moments
from .build import algorithm_class

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SavedModel:
    """A trained policy, with all that it needs to act as it did in training."""

    policy: BasePolicy
    interface: Interface
    saw_success: bool = False  # whether its training env gave `is_success`


def load_model(algorithm: type[BaseAlgorithm], content: bytes, device: str) -> SavedModel:
    """Load the contents of a model.zip. If it carries no interface, that has only its spaces."""
    model = load_algorithm(algorithm, content, device)
    interface = _interface(stored_interface(io.BytesIO(content)), model.policy)
    return SavedModel(model.policy, interface, bool(model.ep_success_buffer))


def load_algorithm(algorithm: type[BaseAlgorithm], content: bytes, device: str) -> BaseAlgorithm:
    """Load the contents of a model.zip, in order to act."""
    # Only the policy is used, so the replay buffer that loading makes can be plain and tiny.
    plain: Any = {"buffer_size": 1, "replay_buffer_class": None, "replay_buffer_kwargs": {}}
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        attributes = json.loads(archive.read("data"))
    texts = {name: value for name, value in attributes.items() if isinstance(value, str)}
    plain |= with_variables({name: text for name, text in texts.items() if REFERENCE.search(text)})
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "You are trying to run .* on the GPU")
        return algorithm.load(io.BytesIO(content), device=device, custom_objects=plain)


def _interface(stored: State | None, policy: BasePolicy) -> Interface:
    interface = Interface.from_stored(stored) if stored else Interface()
    return interface.with_spaces(policy.observation_space, policy.action_space)


def load_saved(run: Path, which: str, config: Config, device: str) -> SavedModel:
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
    checkpoint = None if which in kept else checkpoints.get(which)
    try:
        saved = load_model(algorithm, (folders[which] / MODEL).read_bytes(), device)
        if saved.interface.wrappers is None:
            saved = _of_format_1(saved, run, folders[which], config)
        return _rewound(saved, read_archive(checkpoint)) if checkpoint else saved
    except Exception as error:
        raise RequestError(
            f"The {which} policy of {run} cannot be loaded ({describe(error)}). Run this where "
            "your own modules can be imported, or choose another with model=."
        ) from None


def _of_format_1(saved: SavedModel, run: Path, folder: Path, config: Config) -> SavedModel:
    """Its interface is spread over the config, vecnormalize.pkl and the last checkpoint."""
    interface = replace(saved.interface, frames=config.env.frame_stack)
    if config.env.normalize or (folder / NORMALIZER).exists():
        interface = replace(interface, normalizer=read_normalizer(folder / NORMALIZER))
    for latest in Checkpoints(run).files()[:1]:
        with contextlib.suppress(Exception):  # a model that needs a damaged one is refused later
            moments = wrapper_moments(read_archive(latest))
            interface = replace(interface, statistics=of_normalize_observation(moments))
    return replace(saved, interface=interface)


def _rewound(saved: SavedModel, checkpoint: State) -> SavedModel:
    weights = checkpoint["model"]["parameters"]["policy"]
    saved.policy.load_state_dict({name: torch.from_numpy(each) for name, each in weights.items()})
    if "interface" in checkpoint:
        return replace(saved, interface=_interface(checkpoint["interface"], saved.policy))
    normalizer = saved.interface.normalizer
    if normalizer and normalizer.observations:
        moments = zip(normalizer.observations, normalizer_moments(checkpoint), strict=True)
        normalizer = replace(normalizer, observations=dict(moments))
    return replace(saved, interface=replace(saved.interface, normalizer=normalizer))


def load_file(path: Path, config: Config, device: str) -> SavedModel:
    """Load any SB3 model or policy, with the statistics that `config.vecnormalize` chooses."""
    statistics = ModelFile.read(path).normalizer(config.vecnormalize)
    try:
        if is_policy_alone(path):
            policy = _load_policy(path, config).to(device)
            saved = SavedModel(policy, _interface(None, policy))
        else:
            saved = load_model(algorithm_class(config), path.read_bytes(), device)
    except Exception as error:
        if config.algo.recurrent and "lstm" in str(error) and is_policy_alone(path):
            raise RequestError(
                f"{path} is a policy alone, in which sb3-contrib does not save the sizes of an "
                "LSTM, and they are not the default ones. Give a file of `model.save`."
            ) from None
        raise RequestError(
            f"{path} cannot be loaded as algo={config.algo.name} ({describe(error)}). Name its "
            "algorithm with algo=, and run this where the modules that it uses can be imported."
        ) from None
    interface = completed(saved.interface, statistics, config)
    if statistics:
        log.info("Observations are normalised by %s.", statistics)
    if config.env.normalize and not (interface.normalizer or config.vecnormalize):
        raise RequestError(
            f"env.normalize is on, but {path} has no statistics. Name them with vecnormalize=PATH, "
            "or set env.normalize=false."
        )
    return replace(saved, interface=interface)


def completed(interface: Interface, statistics: Path | None, config: Config) -> Interface:
    """Add to a file's interface what the user has said of it, and its file of `statistics`."""
    if interface.wrappers is None:
        interface = replace(interface, frames=config.env.frame_stack)
    if statistics or config.vecnormalize:
        normalizer = read_normalizer(statistics) if statistics else None
        interface = replace(interface, normalizer=normalizer)
    return interface


def read_policy_alone(path: Path, config: Config) -> tuple[type[BasePolicy], State, State]:
    """Return the class, the arguments and the weights of a file that `policy.save` wrote."""
    saved = torch.load(path, map_location="cpu", weights_only=False)
    aliases = algorithm_class(config).policy_aliases
    kind = aliases["MlpLstmPolicy" if config.algo.recurrent else "MlpPolicy"]
    by_extractor = {"NatureCNN": "CnnPolicy", "CombinedExtractor": "MultiInputPolicy"}
    extractor = getattr(saved["data"].get("features_extractor_class"), "__name__", "")
    if hasattr(saved["data"]["observation_space"], "spaces"):
        extractor = "CombinedExtractor"
    kind = aliases.get(by_extractor.get(extractor, ""), kind)
    if config.policy.class_:  # the file does not name its class
        kind = locate(config.policy.class_, "policy.class")
    return kind, saved["data"], saved["state_dict"]


def _load_policy(path: Path, config: Config) -> BasePolicy:
    kind, arguments, weights = read_policy_alone(path, config)
    policy = kind(**arguments)
    policy.load_state_dict(weights)
    return policy
