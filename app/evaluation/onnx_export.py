"""Export a policy to ONNX, and check the result against SB3's `predict` on real observations."""

import logging
import warnings
from typing import Any

import numpy as np
import onnxruntime
import torch
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import (
    VecEnv,
    VecEnvWrapper,
    VecFrameStack,
    VecNormalize,
    VecTransposeImage,
)
from torch import Tensor, nn

from ..algorithms.observation_groups import unseen_by_actor
from ..config.schema import Config
from ..envs.arrays import Array, copy_of
from ..envs.protocols import Pool
from ..envs.state import layers_of
from ..envs.vecenv import OUT_OF_REACH
from ..envs.wrappers import MASKS
from ..errors import RequestError, describe
from ..runs.replacing import MARK
from ..terminal import columns
from .episodes import EvaluationEnvs

_STEPS = 100
_TOLERANCE = 1e-4  # of the largest action, or of 1
_TIES = 0.01  # the share of discrete actions that rounding may tip the other way
WHOLE = "observation"  # the name of an observation that is not a dict
PAST, NEXT = "past_", "next_past_"


def named_parts(value: Any) -> dict[str, Any]:
    """Return the parts of a dict or a `Dict` space by name. Anything else is one part."""
    return dict(value) if isinstance(value, dict | spaces.Dict) else {WHOLE: value}


class ExportedPolicy(nn.Module):
    """A policy together with its normalisation, frame stacking and action scaling, for tracing.

    With a frame stack, it also takes the earlier frames, and returns them for the next call.
    """

    def __init__(self, policy: BasePolicy, envs: VecEnv, masked: bool) -> None:
        super().__init__()
        self.policy, self.masked = policy, masked
        self._layers: list[VecEnvWrapper] = []
        while isinstance(envs, VecEnvWrapper):
            self._layers.insert(0, envs)
            envs = envs.venv
        self._spaces, self.unseen = named_parts(envs.observation_space), unseen_by_actor(policy)
        if any(map(_stacks, self._layers)):
            self.unseen = []  # a stack's earlier frames are kept for every key

    def blank_past(self, count: int) -> dict[str, Array]:
        """Return the earlier frames for `count` envs at the start of an episode: all zeros."""
        past = {}
        for layer in self._layers:
            for key, stack in _stacks(layer).items():
                frames = _drop_oldest(torch.from_numpy(stack.stacked_obs[:1]), stack)
                past[PAST + key] = np.repeat(np.zeros_like(frames), count, 0)
        return past

    def forward(self, inputs: dict[str, Tensor]) -> tuple[Tensor, ...]:
        """Return the deterministic actions for raw observations, then any frames to keep."""
        seen, past = {key: inputs[key] for key in self._spaces if key not in self.unseen}, []
        count = next(iter(seen.values())).shape[0]
        seen |= {key: torch.zeros(count, *self._spaces[key].shape) for key in self.unseen}
        for layer in self._layers:
            if isinstance(layer, VecNormalize):
                for key, moments in named_parts(layer.obs_rms).items() if layer.norm_obs else ():
                    seen[key] = _normalised(seen[key], layer, moments)
            elif isinstance(layer, VecFrameStack):
                for key, stack in _stacks(layer).items():
                    earlier = inputs[PAST + key]
                    seen[key] = torch.cat(
                        [earlier, seen[key].to(earlier.dtype)], stack.stack_dimension
                    )
                    past.append(_drop_oldest(seen[key], stack))
            elif isinstance(layer, VecTransposeImage):  # SB3 turns images channels first
                for key, space in named_parts(layer.venv.observation_space).items():
                    if is_image_space(space):
                        seen[key] = seen[key].permute(0, 3, 1, 2)
        is_dict = isinstance(self.policy.observation_space, spaces.Dict)
        masks = {MASKS: inputs[MASKS]} if self.masked else {}
        actions = self.policy._predict(
            seen if is_dict else seen[WHOLE], deterministic=True, **masks
        )
        return self._scaled(actions), *past

    def _scaled(self, actions: Tensor) -> Tensor:
        space = self.policy.action_space
        actions = actions.reshape(-1, *(space.shape or ()))
        if not isinstance(space, spaces.Box):
            return actions
        low, high = (torch.tensor(end, dtype=actions.dtype) for end in (space.low, space.high))
        if self.policy.squash_output:
            return low + 0.5 * (actions + 1) * (high - low)
        return torch.minimum(torch.maximum(actions, low), high)


def _normalised(values: Tensor, layer: VecNormalize, moments: RunningMeanStd) -> Tensor:
    mean, spread = torch.tensor(moments.mean), torch.tensor(np.sqrt(moments.var + layer.epsilon))
    return ((values.double() - mean) / spread).float().clamp(-layer.clip_obs, layer.clip_obs)


def _stacks(layer: VecEnvWrapper) -> dict[str, Any]:
    if not isinstance(layer, VecFrameStack):
        return {}
    return named_parts(getattr(layer.stacked_obs, "sub_stacked_observations", layer.stacked_obs))


def _drop_oldest(frames: Tensor, stack: Any) -> Tensor:
    size = frames.shape[stack.stack_dimension]
    one = size // stack.n_stack
    return frames.narrow(stack.stack_dimension, one, size - one)


def export(
    config: Config, pool: Pool, policy: BasePolicy, normalizer: VecNormalize | None
) -> tuple[bytes, str]:
    """Return the policy as a checked ONNX graph, and a description of it for the user."""
    eval_envs = EvaluationEnvs(config, pool)
    eval_envs.prepare(policy, normalizer)
    envs = BaseAlgorithm._wrap_env(eval_envs.envs)
    for wrapper in layers_of(envs, "venv")[:-1]:
        known = isinstance(wrapper, VecNormalize | VecFrameStack | VecTransposeImage)
        if not known and _changes_the_interface(wrapper):
            raise RequestError(
                f"{type(wrapper).__name__} in vecenv.wrappers changes the actions or the spaces, "
                "which the graph would not. Use model.zip with that wrapper."
            )
    policy.set_training_mode(False)
    envs.seed(config.seed)
    envs.reset()
    exported = ExportedPolicy(policy, envs, masked=bool(eval_envs.masks())).eval()
    example = _inputs(pool, eval_envs, exported) | exported.blank_past(envs.num_envs)
    try:
        graph = _trace(exported, {name: value[[0, 0]] for name, value in example.items()})
        session = onnxruntime.InferenceSession(graph, providers=["CPUExecutionProvider"])
    except Exception as error:
        cause = describe(error.__cause__ or error).strip().splitlines()[0]
        raise RequestError(
            f"This {_name(policy)} cannot be written as ONNX ({cause}). Its forward must use "
            "torch's operations alone, and not branch on their values."
        ) from None
    error_size = _compare_actions(session, exported, envs, pool, eval_envs)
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


def _changes_the_interface(wrapper: VecEnvWrapper) -> bool:
    outer, inner = ((each.observation_space, each.action_space) for each in (wrapper, wrapper.venv))
    return outer != inner or type(wrapper).step_async is not VecEnvWrapper.step_async


def _inputs(pool: Pool, eval_envs: EvaluationEnvs, exported: ExportedPolicy) -> dict[str, Array]:
    parts = named_parts(copy_of(pool.arrays.observations))
    return {k: part for k, part in parts.items() if k not in exported.unseen} | eval_envs.masks()


def _trace(exported: ExportedPolicy, example: dict[str, Array]) -> bytes:
    torch.distributions.Distribution.set_default_validate_args(
        False
    )  # those checks branch on values
    action = "next_action" if "action" in example else "action"  # an observation may have that key
    batch = torch.export.Dim("batch")
    for noisy in ("torch.onnx", "torch._export", "torch.export", "onnxscript", "onnx_ir"):
        logging.getLogger(noisy).setLevel(logging.ERROR)
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        program = torch.onnx.export(
            exported,
            (),
            kwargs={"inputs": {name: torch.from_numpy(value) for name, value in example.items()}},
            input_names=list(example),
            output_names=[action, *(f"{NEXT}{n[len(PAST) :]}" for n in exported.blank_past(1))],
            dynamic_shapes={"inputs": {name: {0: batch} for name in example}},
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    model.doc_string = MARK
    return bytes(model.SerializeToString())


def _compare_actions(
    session: Any, exported: ExportedPolicy, envs: VecEnv, pool: Pool, eval_envs: EvaluationEnvs
) -> float:
    """Return the largest difference from SB3's actions or, if discrete, the share that differ."""
    observations: Any = envs.reset()
    past, differences = exported.blank_past(envs.num_envs), []
    for _ in range(_STEPS):
        inputs = _inputs(pool, eval_envs, exported) | past
        masks: dict[str, Any] = {MASKS: inputs[MASKS]} if exported.masked else {}
        wanted, _ = exported.policy.predict(observations, deterministic=True, **masks)
        found, *later = session.run(None, inputs)
        alone, *_ = session.run(None, {name: value[:1] for name, value in inputs.items()})
        differences += [*np.ravel(found - wanted), *np.ravel(alone - wanted[:1])]
        observations, _, dones, _ = envs.step(wanted)
        past = dict(zip(past, later, strict=True))
        for frames in past.values():
            frames[dones] = 0
    if isinstance(space := envs.action_space, spaces.Box):
        largest = float(np.abs([space.low, space.high]).max())
        largest = float(np.abs(wanted).max()) if largest == OUT_OF_REACH else largest
        size, limit = float(np.abs(differences).max()), _TOLERANCE * max(largest, 1)
    else:
        size, limit = np.count_nonzero(differences) / len(differences), _TIES
    if not size <= limit:
        raise RequestError(
            f"This {_name(exported.policy)} acts differently as ONNX (by {size:.2g}), so nothing "
            "is written. Its forward must not be random, or keep state between calls, and no "
            "wrapper in vecenv.wrappers may change the observations."
        )
    return size


def _name(policy: BasePolicy) -> str:
    return f"{type(policy).__name__} with {policy.features_extractor_class.__name__}"
