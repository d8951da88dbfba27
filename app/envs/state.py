"""What a checkpoint holds of an env and its wrappers."""

from collections.abc import Callable, Sequence

from ..state.graph import View
from ..state.kinds import SCALARS
from ..state.users_code import TRANSPARENT, is_installed, is_transparent, package_of
from ..state.wrappers import layers_of
from ..trees import Tree

# The links between layers, what Gymnasium notes of how an env was made, and clocks.
_NOT_STATE = (
    *("env", "venv", "class_attributes", "spec", "_cached_spec", "_saved_kwargs"),
    *("_ezpickle_args", "_ezpickle_kwargs"),
)
_LIBRARIES_NOT_STATE = (
    *("t_start", "episode_start_time", "_started", "recorder", "latest", "finished"),
    *("has_ended", "refuses_reset"),
    *("mujoco_renderer", "screen", "clock", "surf"),
)


def wrappers_in(env: object) -> tuple[list[object], list[object]]:
    """List the wrappers that are a part of what `env=` names, and then those added to it.

    Both lists run from the inside out. `env` is whatever a group's `apply` gives, or a `VecEnv`.
    """
    if method := getattr(type(env), "wrappers_in", None):
        own, added = method(env)
        return own, added
    _, *wrappers = reversed(layers_of(env, "venv" if "venv" in vars(env) else "env"))
    names = [type(wrapper).__name__ for wrapper in wrappers]
    count = names.index("EpisodeMeter") if "EpisodeMeter" in names else 0
    return wrappers[:count], wrappers[count:]


def wrappers_of_member(batch: object, index: int) -> list[object]:
    """List the wrappers of one env, from the inside out, in a batch that is a list of envs."""
    envs = vars(batch).get("envs")
    return layers_of(envs[index])[-2::-1] if isinstance(envs, list) and index < len(envs) else []


def not_state(layer: object) -> set[str]:
    """Name the attributes of an env or a wrapper that no checkpoint should hold."""
    names = set(_NOT_STATE)
    if not any(base.__name__.endswith("Wrapper") for base in type(layer).__mro__):
        names -= {"env", "venv"}  # a bare env may drive another, which is then its state
    if is_transparent(layer):
        names.update(_LIBRARIES_NOT_STATE)
    return names


def view_of(layers: Sequence[object]) -> View:
    """Return an env's layers as the roots of a `Keeper`."""
    names = (vars(type(layer)).get("stored_name", type(layer).__name__) for layer in layers)
    roots = {f"{number} {name}": layers[number] for number, name in enumerate(names)}
    return View(roots, skipped={id(layer): not_state(layer) for layer in layers})


def view_of_batch(layers: Sequence[object]) -> Callable[[], View]:
    """Do as `view_of` does, but of a simulator and its adapters take only the plain settings.

    The view is renewed at each call, since they gain attributes as they run.
    """
    whole = view_of(layers)
    saved: dict[int, set[str]] = {}  # by layer: the attributes that were settings when it was made
    for layer in layers:
        package = package_of(type(layer).__module__)
        if package == "berth":
            saved[id(layer)] = set()
        elif is_installed(package) and package not in TRANSPARENT:
            saved[id(layer)] = {name for name, value in vars(layer).items() if _is_setting(value)}

    def view() -> View:
        skipped = dict(whole.skipped)
        for layer in layers:
            if id(layer) in saved:
                skipped[id(layer)] = vars(layer).keys() - saved[id(layer)]
        return View(whole.roots, skipped=skipped)

    return view


def _is_setting(value: Tree) -> bool:
    parts = value.values() if type(value) is dict else value if type(value) is list else [value]
    return SCALARS.issuperset(map(type, parts))
