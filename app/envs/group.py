"""Make the group of envs that one process holds, and serve it to the learner from a worker.

This is all that a worker imports, so it must not lead to torch, rich or OmegaConf.
"""

import copyreg
import importlib
from collections.abc import Mapping
from operator import attrgetter

import numpy as np

from ..devices.cuda import observe
from ..process.signals import Handlers
from ..trees import Array, Tree
from .api import EnvView, ResetArguments
from .arrays import StepArrays
from .batched import BatchedEnvs
from .failures import Phase, explain_failure
from .infos import Info, Packed, StepInfos, pack
from .make import GroupSpec, Purpose
from .naming import is_sb3s
from .protocols import EnvGroup
from .sb3_adapter import Sb3EnvView, Sb3VecEnvAdapter
from .script import ScriptEnvs, ScriptSpec
from .seeds import SeedFor, derive_seed, seed_globals
from .single import SingleEnvs
from .spaces import key_order
from .state import wrappers_in
from .vector import EnvPool, NumpyVector, make_batch


def make_group(spec: GroupSpec, indices: range) -> EnvGroup:
    """Make the envs `indices` in this process, as one batch if `spec` asks for that."""
    with spec.guarding_files():
        return _make_group(spec, indices)


def _make_group(spec: GroupSpec, indices: range) -> EnvGroup:
    if spec.vecenv not in ("native", "envpool"):
        return SingleEnvs(spec, indices)
    seed_globals(derive_seed(spec.seed, SeedFor.GLOBALS, spec.rank.first_env))
    try:
        if spec.vecenv == "envpool":
            return BatchedEnvs(spec, EnvPool(spec.env, len(indices), spec.threads))
        made = make_batch(spec, len(indices))
        if is_sb3s(made):
            return Sb3VecEnvAdapter(spec, made)
        return BatchedEnvs(spec, NumpyVector(made, spec.env.id))
    except Exception as error:
        raise explain_failure(error, spec, 0, Phase.MAKE, 0, first=True) from None


class EnvWorker:
    """The object in a worker process: an `EnvGroup`, with what it needs to talk to the learner."""

    _answer: StepInfos | dict[int, Info]  # of the latest step or reset
    observe = staticmethod(observe)

    def __init__(self, spec: GroupSpec | ScriptSpec, indices: range) -> None:
        self._group: EnvGroup | ScriptEnvs
        # A signal to the whole job must not reach a simulator's handler, which would close it.
        self._handlers = Handlers()
        self._has_stepped = False
        if isinstance(spec, ScriptSpec):
            self._group = ScriptEnvs(spec, indices)
        else:
            if spec.rank_files:
                spec.rank_files.keep_apart()
            self._group = make_group(spec, indices)
            if spec.purpose is not Purpose.TRAINING:  # for as long as the worker lives
                self._guard = spec.guarding_files()
                self._guard.__enter__()
        self._handlers.reinstall()
        self._rows = slice(indices.start, indices.start + len(self._group.spaces()))

    def __getattr__(self, name: str) -> object:
        return getattr(self._group, name)

    def attach(self, n_envs: int, fd: int) -> None:
        """Map the shared memory `fd`, and have the envs write their results into it."""
        arrays = StepArrays(*self._group.spaces()[0], n_envs, fd)
        self._group.attach(arrays)
        self._actions = {dtype: array[self._rows] for dtype, array in arrays.actions.items()}
        # Infos are full of these types, and NumPy's own ways to pickle them are slow.
        copyreg.pickle(np.ndarray, _reduce_array)
        copyreg.pickle(np.float64, lambda value: (np.float64, (float(value),)))

    def reset(self, arguments: Mapping[int, ResetArguments]) -> dict[int, Info]:
        """Reset the envs, and keep their infos for `packed_infos`."""
        self._answer = infos = self._group.reset(arguments)
        self._handlers.reinstall()
        return infos

    def step(self, actions: Array) -> StepInfos:
        """Step the envs, and keep their infos for `packed_infos`."""
        self._answer = infos = self._group.step(actions)
        if not self._has_stepped:  # some start their simulator only now
            self._has_stepped = True
            self._handlers.reinstall()
        return infos

    def step_shared(self, dtype: str) -> StepInfos:
        """Step the envs with the actions that the learner has left in shared memory."""
        return self.step(self._actions[dtype].copy())

    def echo(self, token: bytes) -> bytes:
        """Return the token, which shows the learner where its earlier calls end."""
        return token

    def packed_infos(self) -> Packed:
        """Return the latest infos pickled value by value, after they failed to pickle whole."""
        return pack(self._answer)


def _reduce_array(array: Array) -> str | tuple[Tree, ...]:
    if array.dtype.kind not in "biuf":
        return array.__reduce__()
    return np.ndarray, (array.shape, array.dtype.str, bytearray(array.tobytes()))


# For `EnvGroup.apply`. They are here so that a worker can unpickle them without importing SB3.


def call_method(
    env: EnvView, name: str, arguments: tuple[object, ...], named: dict[str, object]
) -> object:
    """Call the env's method `name`, on whichever wrapper has it."""
    if isinstance(env, Sb3EnvView):  # where the attribute may be a copy from another process
        return env.call(name, arguments, named)
    return env.get_wrapper_attr(name)(*arguments, **named)


def is_wrapped(env: object, module: str, name: str) -> bool:
    """Return whether the env has a wrapper of the named class, or of a subclass of it."""
    if isinstance(env, Sb3EnvView):
        return env.is_wrapped(attrgetter(name)(importlib.import_module(module)))
    while hasattr(env, "env"):
        if any((base.__module__, base.__qualname__) == (module, name) for base in type(env).mro()):
            return True
        env = env.env
    return False


def own_keys(env: object) -> tuple[list[str], list[str]]:
    """Return the order of the parts of the observations and actions that `env=` names."""
    _, added = wrappers_in(env)
    inner = getattr(added[0], "env", None) if added else None
    orders = []
    for name in ("observation_space", "action_space"):
        space = getattr(inner, f"single_{name}", getattr(inner, name, None))
        orders.append(key_order(space) if space is not None else [])
    return orders[0], orders[1]
