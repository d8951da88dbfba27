"""Export a policy to ONNX, and check the result against SB3's `predict` in real episodes."""

import contextlib
import logging
import sys
import warnings
from collections.abc import Iterator, Sized
from typing import Any

import numpy as np
import onnxruntime
import torch
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.vec_env import VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn
from torch.distributions import Distribution

from ..config.schema import Config
from ..envs.arrays import copy_of
from ..envs.protocols import Pool
from ..envs.seeds import SeedFor, derive_seed
from ..envs.spaces import parts, parts_of
from ..envs.vecenv import OUT_OF_REACH
from ..envs.wrappers import MASKS
from ..errors import RequestError, describe
from ..sb3.custom import described
from ..sb3.loading import SavedModel
from ..sb3.memory import Memory
from ..state.users_code import is_library
from ..stored.replacing import MARK
from ..terminal import columns
from ..trees import Array
from .episodes import EvaluationEnvs
from .exported_policy import NEXT, PAST, ExportedPolicy, input_name
from .inside import STEPS, InsideWrappers, goes_inside
from .trained_policy import checked_wrappers

_TOLERANCE = 1e-4  # of the largest action, or of 1
_TIES = 0.01  # the share of discrete actions that rounding may tip the other way


class _Boundary(VecEnvWrapper):
    """Keeps the latest observations and actions where the graph meets the envs.

    That is here, or beneath any wrappers that go inside.
    """

    inside: InsideWrappers | None = None

    def reset(self) -> VecEnvObs:
        observations = self.venv.reset()
        self._observations = copy_of(observations)
        return observations

    def step_async(self, actions: Array) -> None:
        self._actions = actions.copy()
        self.venv.step_async(actions)

    def step_wait(self) -> VecEnvStepReturn:
        result = self.venv.step_wait()
        self._observations = copy_of(result[0])
        return result

    def observed(self) -> dict[str, Array]:
        """Return the latest observations, as the graph's inputs."""
        if self.inside is None:
            batch = parts_of(self.observation_space, self._observations)
            return {input_name(path): part for path, part in batch.items()}
        space, event = self.inside.bottom.observation_space, self.inside.bottom.events[-1]
        one = parts_of(space, event.observation)
        return {
            input_name(path): np.array(one[path], part.dtype).reshape(1, *part.shape)
            for path, part in parts(space)
        }

    def acted(self) -> list[Array]:
        """Return the latest actions, as the graph's outputs."""
        if self.inside is None:
            return [self._actions]
        action = next(e.action for e in reversed(self.inside.bottom.events) if not e.is_reset)
        one = parts_of(self.inside.bottom.action_space, action)
        return [np.array([part]) for part in one.values()]


def export(config: Config, pool: Pool, saved: SavedModel, wrappers: object) -> tuple[bytes, str]:
    """Return the policy as a checked ONNX graph, and a description of it for the user."""
    config = described(config)
    has_inside = goes_inside(wrappers, saved.interface, config)
    eval_envs = EvaluationEnvs(config, pool)
    boundary = eval_envs.wrapped.envs = _Boundary(eval_envs.wrapped.envs)
    eval_envs.prepare(saved.interface)
    eval_envs.envs = envs = BaseAlgorithm._wrap_env(eval_envs.envs)
    if has_inside:
        [env] = pool.live_envs() or []
        boundary.inside = checked_wrappers(saved, config, env)
    saved.policy.set_training_mode(False)
    masked = config.algo.uses_masks
    exported = ExportedPolicy(saved, envs, boundary, boundary.inside, masked).eval()
    _start(eval_envs, 0)
    example = _inputs(boundary, eval_envs, exported)
    past = exported.blank_past(envs.num_envs)
    if taken := example.keys() & past.keys():
        raise RequestError(
            f"The graph needs the name {min(taken)} for what it remembers, and an observation has "
            "it. Rename that key in a wrapper."
        )
    example |= past
    session, graph = _session(exported, {name: value[[0, 0]] for name, value in example.items()})
    error_size = _compare_actions(session, exported, boundary, eval_envs)
    rows = [
        (kind, port.name, port.type, str(port.shape).replace("'", ""))
        for kind, ports in (("input", session.get_inputs()), ("output", session.get_outputs()))
        for port in ports
    ]
    names = ", ".join(layer.name for layer in saved.interface.outside()) or "the wrappers"
    where = f" It has {names} inside." if has_inside else ""
    if not has_inside and saved.interface.outside():
        where = f" Put {names} around it yourself."
    return graph, (
        f"{columns(rows)}\n\nOn {STEPS * envs.num_envs:,} real observations, onnxruntime's actions "
        f"are within {error_size:.1g} of SB3's.{where}"
    )


def _start(eval_envs: EvaluationEnvs, step: int) -> Any:
    count = eval_envs.envs.num_envs
    numbers = range(step * count, (step + 1) * count)
    return eval_envs.start([derive_seed(0, SeedFor.EVALUATION, number) for number in numbers])


def _inputs(
    boundary: _Boundary, eval_envs: EvaluationEnvs, exported: ExportedPolicy
) -> dict[str, Array]:
    observed = {
        key: part for key, part in boundary.observed().items() if key not in exported.unseen
    }
    return observed | eval_envs.masks()


def _session(exported: ExportedPolicy, example: dict[str, Array]) -> tuple[Any, bytes]:
    name = _name(exported.policy)
    try:
        with _without_branches(exported):
            graph = _trace(exported, example)
        session = onnxruntime.InferenceSession(graph, providers=["CPUExecutionProvider"])
    except Exception as error:
        cause = describe(error.__cause__ or error).strip().splitlines()[0]
        raise RequestError(
            f"This {name} cannot be written as ONNX ({cause}). Its forward must use "
            "torch's operations alone, take any batch size, and not branch on values."
        ) from None
    for count in (1, 3):
        if not _takes_batch(session, {name: value[[0] * count] for name, value in example.items()}):
            raise RequestError(
                f"This {name} fixes its batch size, so the graph would take no other. Where its "
                "forward has int(x.shape[0]) or a loop over the batch, use x.shape[0] or -1."
            )
    return session, graph


@contextlib.contextmanager
def _without_branches(exported: ExportedPolicy) -> Iterator[None]:
    """Distributions branch to check their values, and a recurrent policy on an episode's start."""
    with contextlib.ExitStack() as stack:
        stack.callback(Distribution.set_default_validate_args, Distribution._validate_args)
        Distribution.set_default_validate_args(False)
        if exported.is_recurrent:
            stack.enter_context(Memory(exported.policy).standing_in())
        yield


def _takes_batch(session: Any, inputs: dict[str, Array]) -> bool:
    quiet = onnxruntime.RunOptions()
    quiet.log_severity_level = 4
    try:
        actions, *_ = session.run(None, inputs, quiet)
    except Exception:  # onnxruntime's have no common base
        return False
    return len(actions) == len(next(iter(inputs.values())))


def _trace(exported: ExportedPolicy, example: dict[str, Array]) -> bytes:
    action = "next_action" if "action" in example else "action"  # an observation may have that key
    actions = ["_".join(map(str, (action, *path))) for path, _ in parts(exported.action_space)]
    batch = torch.export.Dim("batch")
    for noisy in ("torch.onnx", "torch._export", "torch.export", "onnxscript", "onnx_ir"):
        logging.getLogger(noisy).setLevel(logging.ERROR)
    with warnings.catch_warnings(), torch.no_grad(), _symbolic_len(exported):
        warnings.simplefilter("ignore")
        program = torch.onnx.export(
            exported,
            (),
            kwargs={"inputs": {name: torch.from_numpy(value) for name, value in example.items()}},
            input_names=list(example),
            output_names=[*actions, *(f"{NEXT}{n[len(PAST) :]}" for n in exported.blank_past(1))],
            dynamic_shapes={"inputs": {name: {0: batch} for name in example}},
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    model.doc_string = MARK
    return bytes(model.SerializeToString())


@contextlib.contextmanager
def _symbolic_len(network: torch.nn.Module) -> Iterator[None]:
    """In the user's modules, have `len(x)` give `x.shape[0]`, which leaves the batch size open."""

    def length(value: Sized) -> Any:
        return value.shape[0] if isinstance(value, torch.Tensor) else len(value)

    homes = {type(module).__module__ for module in network.modules()}
    modules = [sys.modules.get(home) for home in homes if not is_library(home)]
    patched = [vars(module) for module in modules if module and "len" not in vars(module)]
    try:
        for names in patched:
            names["len"] = length
        yield
    finally:
        for names in patched:
            del names["len"]


def _compare_actions(
    session: Any, exported: ExportedPolicy, boundary: _Boundary, eval_envs: EvaluationEnvs
) -> float:
    """Return the largest difference from the real actions or, if discrete, the share that do."""
    leaves = [part for _, part in parts(exported.action_space)]
    found: list[list[Array]] = []  # by step, and then by part of the action
    taken: list[list[Array]] = []
    has_ended = True
    for step in range(STEPS):
        if has_ended:
            observations = _start(eval_envs, step)
            past = exported.blank_past(boundary.num_envs)
            state = None
            dones = np.ones(boundary.num_envs, bool)
        inputs = _inputs(boundary, eval_envs, exported) | past
        masks: dict[str, Any] = {MASKS: inputs[MASKS]} if exported.masked else {}
        actions, state = exported.policy.predict(observations, state, dones, True, **masks)
        together = session.run(None, inputs)
        alone = session.run(None, {name: value[:1] for name, value in inputs.items()})
        observations, dones, infos = eval_envs.step(actions)
        found += [together, alone]
        taken += [boundary.acted(), [part[:1] for part in boundary.acted()]]
        past = dict(zip(past, together[len(leaves) :], strict=True))
        for frames in past.values():
            frames[dones] = 0
        has_ended = any(done and "episode" in info for done, info in zip(dones, infos, strict=True))
    sizes = []
    for index, space in enumerate(leaves):
        ours = np.concatenate([np.ravel(each[index]) for each in found]).astype(float)
        real = np.concatenate([np.ravel(each[index]) for each in taken]).astype(float)
        sizes.append(_checked_difference(ours, real, space, exported.policy))
    return max(sizes)


def _checked_difference(ours: Array, real: Array, space: Any, policy: BasePolicy) -> float:
    differences = np.abs(ours - real)
    if isinstance(space, spaces.Box) and space.low.dtype.kind == "f":
        largest = float(np.abs([space.low, space.high]).max())
        largest = float(np.abs(real).max()) if largest >= OUT_OF_REACH else largest
        size, limit = float(differences.max()), _TOLERANCE * max(largest, 1)
    else:
        size, limit = np.count_nonzero(differences) / len(differences), _TIES
    if not size <= limit:
        raise RequestError(
            f"This {_name(policy)} acts differently as ONNX (by {size:.2g}), so nothing is "
            "written. Its forward must not be random, or keep state between calls."
        )
    return size


def _name(policy: BasePolicy) -> str:
    return f"{type(policy).__name__} with {policy.features_extractor_class.__name__}"
