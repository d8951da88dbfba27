"""Save a policy as the two files that stock SB3 loads."""

import contextlib
import io
import pickle
from collections import deque
from collections.abc import Mapping
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm

from ..envs.interface import Interface
from ..errors import without_secrets
from ..stored.sb3_file import MODEL, NORMALIZER, add_interface


def policy_files(model: BaseAlgorithm, interface: Interface) -> dict[str, bytes]:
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
    add_interface(archive, interface.to_store())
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
