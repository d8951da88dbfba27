"""Turn a policy into ONNX, and hold the result to SB3's `predict` on real observations."""

import logging
import warnings
from typing import Any

import numpy as np
import onnxruntime
import torch
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from app.config.schema import Config
from app.envs.arrays import copy_of
from app.envs.masks import MASKS
from app.envs.pool import Pool
from app.errors import RequestError, describe
from app.evaluation.deployed import NEXT, PAST, Deployed, parts
from app.evaluation.episodes import Arena
from app.terminal import columns

_STEPS = 100
_TOLERANCE = 1e-4  # of the largest action, or of 1
_TIES = 0.01  # the share of discrete actions that rounding may tip the other way


def export(
    config: Config, pool: Pool, policy: BasePolicy, normalizer: VecNormalize | None
) -> tuple[bytes, str]:
    """The graph, and a description of it for the user."""
    arena = Arena(config, pool)
    arena.prepare(policy, normalizer)
    envs = BaseAlgorithm._wrap_env(arena.envs)
    policy.set_training_mode(False)
    envs.seed(config.seed)
    envs.reset()
    deployed = Deployed(policy, envs, masked=bool(arena.masks())).eval()
    example = _inputs(pool, arena) | deployed.blank_past(envs.num_envs)
    try:
        graph = _trace(deployed, {name: value[[0, 0]] for name, value in example.items()})
        session = onnxruntime.InferenceSession(graph, providers=["CPUExecutionProvider"])
    except Exception as error:
        cause = describe(error.__cause__ or error).strip().splitlines()[0]
        raise RequestError(
            f"This {_name(policy)} cannot be written as ONNX ({cause}). Its forward must use "
            "torch's operations alone, and not branch on their values."
        ) from None
    error_size = _check(session, deployed, envs, pool, arena)
    rows = [
        (kind, port.name, port.type, str(port.shape).replace("'", ""))
        for kind, ports in (("input", session.get_inputs()), ("output", session.get_outputs()))
        for port in ports
    ]
    count = _STEPS * envs.num_envs
    return graph, (
        f"{columns(rows)}\n\nOn {count:,} real observations, onnxruntime's actions are within "
        f"{error_size:.1g} of SB3's."
    )


def _inputs(pool: Pool, arena: Arena) -> dict[str, Any]:
    return parts(copy_of(pool.arrays.observations)) | arena.masks()


def _trace(deployed: Deployed, example: dict[str, Any]) -> bytes:
    torch.distributions.Distribution.set_default_validate_args(False)  # they branch on values
    action = "next_action" if "action" in example else "action"  # an observation may have that key
    batch = torch.export.Dim("batch")
    for noisy in ("torch.onnx", "torch._export", "torch.export", "onnxscript", "onnx_ir"):
        logging.getLogger(noisy).setLevel(logging.ERROR)
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        program = torch.onnx.export(
            deployed,
            (),
            kwargs={"inputs": {name: torch.from_numpy(value) for name, value in example.items()}},
            input_names=list(example),
            output_names=[action, *(f"{NEXT}{n[len(PAST) :]}" for n in deployed.blank_past(1))],
            dynamic_shapes={"inputs": {name: {0: batch} for name in example}},
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    return bytes(program.model_proto.SerializeToString())


def _check(session: Any, deployed: Deployed, envs: VecEnv, pool: Pool, arena: Arena) -> float:
    """The largest difference in an action; for discrete ones, the share that differ."""
    observations: Any = envs.reset()
    past, differences = deployed.blank_past(envs.num_envs), []
    for _ in range(_STEPS):
        inputs = _inputs(pool, arena) | past
        masks = {MASKS: inputs[MASKS]} if deployed.masked else {}
        wanted, _ = deployed.policy.predict(observations, deterministic=True, **masks)
        found, *later = session.run(None, inputs)
        alone, *_ = session.run(None, {name: value[:1] for name, value in inputs.items()})
        differences += [*np.ravel(found - wanted), *np.ravel(alone - wanted[:1])]
        observations, _, dones, _ = envs.step(wanted)
        past = dict(zip(past, later, strict=True))
        for frames in past.values():
            frames[dones] = 0
    if isinstance(space := envs.action_space, spaces.Box):
        largest = float(np.abs([space.low, space.high]).max())
        size, limit = float(np.abs(differences).max()), _TOLERANCE * max(largest, 1)
    else:
        size, limit = np.count_nonzero(differences) / len(differences), _TIES
    if not size <= limit:
        raise RequestError(
            f"This {_name(deployed.policy)} acts differently as ONNX (by {size:.2g}), so nothing "
            "is written. Its forward must not be random, or keep state between calls."
        )
    return size


def _name(policy: BasePolicy) -> str:
    return f"{type(policy).__name__} with {policy.features_extractor_class.__name__}"
