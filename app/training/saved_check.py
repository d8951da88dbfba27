"""Check that a custom algorithm's model.zip can be loaded, and acts as the algorithm does."""

import copy

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm

from ..envs.interface import Interface
from ..errors import RequestError, describe
from ..jit.rng import separate_rng
from ..sb3.loading import load_algorithm
from ..sb3.saving import policy_files
from ..stored.sb3_file import MODEL

_SAMPLES = 32


def check_saved_model(model: BaseAlgorithm, interface: Interface) -> None:
    """Raise unless evaluation, which loads the model and calls its policy, would be right."""
    name = type(model).__name__
    with separate_rng(0, model.device):
        try:
            content = policy_files(model, interface)[MODEL]
            loaded = load_algorithm(type(model), content, str(model.device))
        except Exception as error:
            raise RequestError(
                f"{name} cannot be saved and loaded again ({describe(error)}). SB3's load passes "
                "only policy, env=None, device and _init_setup_model=False, so take those, and "
                "give other arguments defaults. List in _excluded_save_params what cannot be "
                "pickled."
            ) from None
        if not _acts_as_its_policy(loaded):
            raise RequestError(
                f"{name}.predict does not choose its policy's deterministic actions, and it is the "
                "policy that Berth evaluates and exports. Move that code into the policy's "
                "_predict."
            )


def _acts_as_its_policy(model: BaseAlgorithm) -> bool:
    space = copy.deepcopy(model.observation_space)
    space.seed(0)
    for _ in range(_SAMPLES):
        observation = space.sample()
        with separate_rng(0, model.device):
            own = model.predict(copy.deepcopy(observation), deterministic=True)[0]
        with separate_rng(0, model.device):
            policys = model.policy.predict(observation, deterministic=True)[0]
        if not np.allclose(own, policys, equal_nan=True):
            return False
    return True
