"""What a simulator keeps from one episode to the next, as it makes its task harder."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..state.users_code import is_installed, package_of
from ..state.wrappers import stepped_by_reset

_COUNTER = "common_step_counter"  # mjlab's and Isaac Lab's stages advance by it
_TERRAIN = ("terrain_levels", "terrain_types", "env_origins")
_MAP = "terrain_origins"  # (levels, types, 3): where each patch of the terrain lies
_MOVE = "update_env_origins"  # mjlab's and Isaac Lab's; it is called as an episode ends
_MOVES = (_MOVE, "_update_terrain_curriculum")  # the second is legged_gym's
_FAILURES = "bin_failed_count"  # by which mjlab's motion tracking chooses where episodes start


class Curriculum:
    """Saves and restores a simulator's curriculum, and keeps Berth's resets from moving it.

    A terrain curriculum demotes a robot that is reset before it has walked far. Berth's resets say
    nothing of how well it walks.
    """

    def __init__(self, layers: Sequence[Any]) -> None:
        """`layers` are the simulator's wrappers from the outside in, and then itself."""
        self._layers = layers
        self._bare = layers[-1]
        self._is_restored = False  # and not reset since
        self._was_restored = False
        self._spared: Tensor | None = None  # (envs,): those whose episode was shortened
        self._steps_to_spare = 0

    def state_dict(self) -> dict[str, Any]:
        """Return copies of the parts that Berth knows by name."""
        return {key: copy.deepcopy(getattr(*place)) for key, place in self._places().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore them."""
        for key, (owner, name) in self._places().items():
            if key in state and key != _MAP:
                write_in_place(owner, name, state[key])
        terrain = self._terrain()
        patches: Any = getattr(terrain, _MAP, None)
        if _MAP in state and patches is not None:
            # The saved origins may be those of another terrain, and lie beneath this one's ground.
            origins = patches[terrain.terrain_levels, terrain.terrain_types]
            write_in_place(terrain, "env_origins", origins)

    def keep_through_next_reset(self) -> None:
        """Note that it has been restored, with whatever a layer's own `state_dict()` holds."""
        self._is_restored = self._was_restored = True

    @contextlib.contextmanager
    def resetting(self) -> Iterator[None]:
        """Move no env to another level in the block, and undo what it does to a restored state."""
        terrain = self._terrain()
        moves = [name for name in _MOVES if hasattr(terrain, name)]
        owners = [layer for layer in self._layers if _has_state_dict(layer)]
        if not moves:
            owners.append(self)
        kept = [(each, copy.deepcopy(each.state_dict())) for each in owners if self._is_restored]
        levels = self._own_levels() if self._is_restored else []
        self._is_restored = False
        self._steps_to_spare = 0
        with contextlib.ExitStack() as stack:
            for name in moves:
                stack.enter_context(_replaced(terrain, name, _stay))
            yield
        for owner, state in kept:
            owner.load_state_dict(state)
        for layer, name, value in levels:
            write_in_place(layer, name, value)

    def _own_levels(self) -> list[tuple[object, str, object]]:
        """Copy the attributes that a reset of the user's moves on, rather than sets anew."""
        levels: list[tuple[object, str, object]] = []
        for layer in self._layers:
            if is_installed(package_of(type(layer).__module__)):
                continue
            for name, is_also_set in stepped_by_reset(type(layer)).items():
                value = getattr(layer, name, None)
                is_array = isinstance(value, Tensor | np.ndarray)
                if isinstance(value, int | float) or (is_array and not is_also_set):
                    levels.append((layer, name, copy.deepcopy(value)))
        return levels

    def spare_shortened_episodes(self, steps: int) -> None:
        """Demote no restored env for its current episode, which ends within `steps`."""
        terrain = self._terrain()
        if self._was_restored and hasattr(terrain, _MOVE):
            self._spared = torch.ones_like(terrain.terrain_levels, dtype=torch.bool)
            self._steps_to_spare = steps + 1

    def stepping(self) -> contextlib.AbstractContextManager[None]:
        """Return the context for one step."""
        if not self._steps_to_spare:
            return contextlib.nullcontext()
        self._steps_to_spare -= 1
        terrain = self._terrain()
        move = getattr(terrain, _MOVE)
        spared: Any = self._spared

        def move_sparing(env_ids: Tensor, move_up: Tensor, move_down: Tensor) -> None:
            move(env_ids, move_up, move_down & ~spared[env_ids])
            spared[env_ids] = False

        return _replaced(terrain, _MOVE, move_sparing)

    def _terrain(self) -> Any:
        """Return the object that has the terrain's levels, or None."""
        scene = getattr(self._bare, "scene", None)
        # Isaac Lab's direct tasks have it as `_terrain`, and legged_gym's hold the levels.
        holders = getattr(scene, "terrain", None), getattr(self._bare, "_terrain", None), self._bare
        return next((each for each in holders if _has_tensor(each, _TERRAIN[0])), None)

    def _places(self) -> dict[str, tuple[Any, str]]:
        """Return each part's owner and attribute, by its key in a checkpoint."""
        places = {}
        if hasattr(self._bare, _COUNTER):
            places["steps"] = self._bare, _COUNTER
        terrain = self._terrain()
        for name in (*_TERRAIN, _MAP):
            if _has_tensor(terrain, name):
                places[name] = terrain, name
        commands: Any = getattr(self._bare, "command_manager", None)
        for name in getattr(commands, "active_terms", ()):
            if _has_tensor(commands.get_term(name), _FAILURES):
                places[f"{name}.{_FAILURES}"] = commands.get_term(name), _FAILURES
        return places


def _has_tensor(owner: object, name: str) -> bool:
    return isinstance(getattr(owner, name, None), Tensor)


def _has_state_dict(layer: object) -> bool:
    return all(hasattr(type(layer), name) for name in ("state_dict", "load_state_dict"))


def write_in_place(owner: object, name: str, value: Any) -> None:
    """Write a tensor in place, since other parts of the simulator may hold it."""
    if _has_tensor(owner, name):
        tensor = getattr(owner, name)
        with torch.inference_mode(tensor.is_inference()):
            tensor.copy_(torch.as_tensor(value))
    else:
        setattr(owner, name, value)


def _stay(*_: object, **__: object) -> None:
    """Takes the place of the method that moves envs between levels."""


@contextlib.contextmanager
def _replaced(owner: object, name: str, method: Callable[..., None]) -> Iterator[None]:
    own = vars(owner).get(name)
    setattr(owner, name, method)
    try:
        yield
    finally:
        if own is None:
            delattr(owner, name)
        else:
            setattr(owner, name, own)
