"""Turn an experiment file, as people write one, into a config that Hydra can compose."""

from typing import Any

from omegaconf import OmegaConf

from app.config.device import parse_device
from app.config.overrides import ENV_ID, GROUPS

Values = dict[Any, Any]

# Under these a dot separates keys. Anywhere else it is part of a name, as in `env.kwargs`.
_NESTING = {
    "",
    *GROUPS,
    *("eval", "checkpoint", "hydra"),
    *(f"hydra.{name}" for name in ("job", "launcher", "run", "sweep", "sweeper")),
}
_SEARCH_SPACE = ("hydra", "sweeper", "params")


def arrange(experiment: Values) -> tuple[Values, dict[str, str]]:
    """Its values with dotted keys nested, and the option that it chooses for each group.

    `algo: sac` or `env: {id: ...}` becomes a choice, which the command line can overrule.
    Raises `ValueError`, naming the key at fault.
    """
    chosen = {
        group: _option(group, option)
        for group in GROUPS
        if isinstance(option := _resolved(experiment.get(group), experiment), str | int)
    }
    values: Values = {}
    _nest({key: value for key, value in experiment.items() if key not in chosen}, (), values)
    for group, key in GROUPS.items():
        if not isinstance(node := values.get(group), dict) or group in chosen:
            continue
        option = _resolved(node.get(key), values)
        if isinstance(option, str | int) and (group != "env" or ENV_ID.fullmatch(str(option))):
            chosen[group] = _option(group, option)
            del node[key]
    if chosen:
        overrides = [{f"override /{group}": option} for group, option in chosen.items()]
        values["defaults"] = [*(values.get("defaults") or ()), *overrides]
    return values, chosen


def _resolved(value: object, file: Values) -> object:
    """An option is chosen before composing, so it can refer only to its own file."""
    if isinstance(value, str) and "${" in value:
        return OmegaConf.create({**file, "option": value})["option"]
    return value


def _option(group: str, value: object) -> str:
    try:
        return parse_device(value) if group == "device" else str(value)
    except ValueError as expected:
        raise ValueError(f"device={value}: expected {expected}.") from None


def _nest(node: Values, parents: tuple[Any, ...], into: Values) -> None:
    for key, value in node.items():
        splits = isinstance(key, str) and ".".join(map(str, parents)) in _NESTING
        path = (*parents, *(key.split(".") if splits else [key]))
        if path[:3] == _SEARCH_SPACE and len(path) > 4 and splits:
            path = (*_SEARCH_SPACE, ".".join(path[3:]))
        owner = into
        for part in path[:-1]:
            if not isinstance(owner := owner.setdefault(part, {}), dict):
                raise _twice(path)
        if isinstance(value, dict) and isinstance(owner.setdefault(path[-1], {}), dict):
            _nest(value, path, into)
        elif path[-1] in owner:
            raise _twice(path)
        else:
            owner[path[-1]] = value


def _twice(path: tuple[Any, ...]) -> ValueError:
    return ValueError(f"{'.'.join(map(str, path))} is set twice. Keep one.")
