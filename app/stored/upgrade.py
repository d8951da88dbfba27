"""Read what is stored in an earlier format as if in today's. No other code knows those formats."""

from typing import Any

import numpy as np

from ..state.graph import Node
from ..state.keeper import nothing_saved

State = dict[str, Any]

_KIND = "berth.kind"  # format 1's tag for a value that JSON lacks
# Berth's own layers around a simulator. What format 1 has of their attributes is scratch.
_ADAPTERS = ("FiveValues", "JaxEnv", "RslRlEnv")
_CLASSES = {
    "dict": "builtins:dict",
    "Counter": "collections:Counter",
    "OrderedDict": "collections:OrderedDict",
    "default": "collections:defaultdict",
    "set": "builtins:set",
    "deque": "collections:deque",
}


def upgrade_config(values: State, version: int) -> State:
    """Return a stored config in today's format."""
    evaluation = values.get("eval")
    if version != 1 or not isinstance(evaluation, dict):
        return values
    defaults = {"max_steps": 27_000, "every": 25_000}  # which meant what `auto` now does
    unset = {key: "auto" for key, default in defaults.items() if evaluation.get(key) == default}
    return values | {"eval": evaluation | unset}


def normalizer_moments(state: State) -> list[State]:
    """Return the moments of the observations in a checkpoint that has no interface."""
    _, *moments = (part for part in state["model"]["wrappers"] if "mean" in part)
    return moments  # the returns' came first


def wrapper_moments(state: State) -> dict[str, list[State]]:
    """Return each env's `NormalizeObservation` moments in a checkpoint that has no interface."""
    found: dict[str, list[State]] = {}
    for snapshots in state.get("env_states", {}).values():
        names = []
        for layer, snapshot in reversed(snapshots.items()):
            attributes = snapshot["attributes"]
            if "obs_rms.mean" in attributes:
                names.append(name := layer.partition(" ")[2])
                name += f" {names.count(name)}" if names.count(name) > 1 else ""
                moments = {key: attributes[f"obs_rms.{key}"] for key in ("mean", "var", "count")}
                found.setdefault(name, []).append(moments)
    return found


def upgrade(state: State) -> State:
    """Return a checkpoint's state in today's format."""
    if state["format"] > 1:
        return state
    # Format 1 has each object's `state_dict()` and a few named attributes. Its first files have
    # neither, nor any key that is read with `get` here.
    model = state["model"]
    episodes, successes = model["episodes"]
    for episode, success in zip(reversed(episodes), reversed(successes), strict=False):
        episode["is_success"] = success
    snapshots = model.get("users", {})
    users = _saved(snapshots)
    frozen = {f"policy.{name}.requires_grad": False for name in model.get("frozen", ())}
    users["assigned"]["the model"] = users["assigned"].get("the model", {}) | frozen
    eval_envs = {name: snapshot.get("eval_env") for name, snapshot in snapshots.items()}
    model = {"excluded": {}} | model | {"users": users, "eval_envs": eval_envs}
    env_states = state.get("env_states", {})
    envs = {
        index: _env(episode, env_states.get(index, {}))
        for index, episode in enumerate(state["envs"])
    }
    cut_short = None
    if state.get("mid_step"):
        cut_short = "a callback ended the run in the middle of a step"
    return state | {"format": 2, "model": model, "envs": envs, "cut_short": cut_short}


def _env(episode: State | None, snapshots: State) -> State:
    state = _saved(snapshots)
    gaps = {"unsaved": state["unsaved"], "unknown": [], "covered": []}
    env = {"state": state, "gaps": gaps, "generators": None, "inner episode": False}
    if episode is None:
        return env | {"episode": None, "end": {}}
    changes = [(-1, episode.get("state", {})), *episode.get("changes", ())]
    replay = {key: episode[key] for key in ("arguments", "random", "actions")}
    replay["changes"] = [(position, _saved(change)) for position, change in changes]
    return env | {"episode": replay, "end": {"return": episode["end"][0], "random": episode["now"]}}


def _saved(snapshots: State) -> State:
    saved: State = nothing_saved() | {"assigned": {}}
    for name, snapshot in snapshots.items():
        is_adapter = name.rpartition(" ")[2] in _ADAPTERS
        attributes = {} if is_adapter else snapshot["attributes"]
        saved["assigned"][name] = {dotted: _copy(value) for dotted, value in attributes.items()}
        if "state" in snapshot:
            saved["state_dicts"][name] = _copy(snapshot["state"])
        if "problem" in snapshot:
            saved["unsaved"].append(snapshot["problem"].replace(" could not be saved", ""))
    return saved


def _copy(value: object) -> State:
    """Write a stored value as `copy_value` would, without loading torch to make it first."""
    nodes: State = {}

    def add(kind: str, class_name: str, **contents: Any) -> State:
        key = str(len(nodes))
        nodes[key] = vars(Node(kind, "", {"code": class_name}, **contents))
        return {"node": key}

    def encode(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(encode, value))
        if isinstance(value, list):
            return add("list", "builtins:list", items=list(map(encode, value)))
        if isinstance(value, np.ndarray):
            form = value.shape, value.dtype.str, False
            return add("array", "numpy:ndarray", form=form, data=_bytes(value))
        if not isinstance(value, dict):
            return value
        if _KIND not in value:
            return add("dict", _CLASSES["dict"], items=list(map(encode, value.items())))
        name, _, factory = value[_KIND].partition(" ")
        if name == "tensor":
            data = _bytes(value["array"])
            if value["dtype"] == "bfloat16":  # it was stored as float32, whose upper half it is
                data = _bytes((value["array"].view(np.uint32) >> 16).astype(np.uint16))
            form = value["array"].shape, value["dtype"], value["gpu"]
            return add("tensor", "torch:Tensor", form=form, data=data)
        items = list(map(encode, value["items"]))
        if name in ("bytes", "frozenset"):
            return {"call": ({"code": f"builtins:{name}"}, (tuple(items),), None)}
        if name in ("set", "deque"):
            return add(name, _CLASSES[name], items=items, form=value["most"])
        attributes = {"default_factory": {"code": f"builtins:{factory}"}} if factory else {}
        return add("dict", _CLASSES[name], items=items, attributes=attributes)

    nodes[""] = vars(Node("list", "", {"code": "builtins:list"}, items=[encode(value)]))
    return nodes


def _bytes(array: np.ndarray) -> np.ndarray:
    return np.frombuffer(array.tobytes(), np.uint8)
