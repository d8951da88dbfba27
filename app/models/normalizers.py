"""Find and read the `VecNormalize` file that belongs to an SB3 model, without running its code."""

import base64
import contextlib
import copy
import io
import json
import logging
import pickle
import re
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import RequestError, describe
from ..stored.checkpoints import State
from ..stored.sb3_file import NORMALIZER

log = logging.getLogger(__name__)

NONE = "none"  # as a value of `vecnormalize=`
WHOLE = "observation"  # the name of an observation that is not a dict
_SETTINGS = (
    *("norm_obs", "norm_reward", "clip_obs", "clip_reward"),
    *("gamma", "epsilon", "norm_obs_keys"),
)
_NUMPYS = ("ndarray", "dtype", "_reconstruct", "_frombuffer", "scalar")
_SB3S_MODULE = b"stable_baselines3.common.vec_env.vec_normalize"
_USUAL_WORDS = re.compile(r"vec_?norm(ali[sz]e)?r?|norm(ali[sz]e)?r?|stats|env|[^a-z0-9]")
_REMEDY = "Name its statistics with vecnormalize=PATH, or give vecnormalize=none if it has none."


@dataclass(frozen=True)
class Normalizer:
    """A `VecNormalize` as plain data. Moments are a `mean`, a `var` and a `count`."""

    settings: State
    observations: dict[str, State] = field(default_factory=dict)  # moments, by key or `WHOLE`
    returns: State = field(default_factory=dict)

    def fits(self, shapes: Mapping[str, tuple[int, ...] | None]) -> bool:
        """Say whether it can normalise observations whose parts have these shapes."""
        return all(shapes.get(key) == each["mean"].shape for key, each in self.observations.items())

    def moments(self, key: str) -> State:
        """Return a copy of one part's moments, which is empty before training."""
        return copy.deepcopy(self.observations.get(key, {}))

    def normalised(self, observations: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Return what it makes of a batch of observations."""
        result, limit = dict(observations), self.settings["clip_obs"]
        for key, each in self.observations.items():
            spread = np.sqrt(each["var"] + self.settings["epsilon"])
            result[key] = np.clip((observations[key] - each["mean"]) / spread, -limit, limit)
        return result


class _Inert:
    """Stands for any class or function in a pickle, and keeps the attributes that it is given."""

    def __init__(self, *_: object, **__: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        if isinstance(state, dict):
            vars(self).update(state)


class _DataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return dict
        if module.partition(".")[0] == "numpy" and name in _NUMPYS:
            return super().find_class(module, name)
        return _Inert


def read_normalizer(path: Path) -> Normalizer:
    """Read a file that `VecNormalize.save` wrote."""
    return _read(path)[0]


def _read(path: Path) -> tuple[Normalizer, dict[str, Any]]:
    """Also return the raw observations that it had last been given."""
    try:
        saved = vars(_DataUnpickler(io.BytesIO(path.read_bytes())).load())
        settings = {name: saved.get(name) for name in _SETTINGS}
        running = _by_key(saved["obs_rms"]) if saved["norm_obs"] else {}
        moments = {key: vars(each) for key, each in running.items()}
        return Normalizer(settings, moments, vars(saved["ret_rms"])), _by_key(saved.get("old_obs"))
    except Exception as error:  # a damaged pickle may raise anything
        raise RequestError(
            f"{path} cannot be read as the statistics of a VecNormalize ({describe(error)}). "
            "Give the file that its `save` wrote."
        ) from None


def _by_key(value: Any) -> dict[str, Any]:
    if value is None:
        return {}
    return value if isinstance(value, dict) else {WHOLE: value}


@dataclass(frozen=True)
class _Traces:
    """What a zip keeps of its last observations."""

    seen: dict[str, np.ndarray] = field(default_factory=dict)  # as the policy saw them
    raw: dict[str, np.ndarray] = field(default_factory=dict)  # as a normaliser was given them
    # An off-policy algorithm without a normaliser has in `raw` the observations one step earlier.
    off_policy: bool = False
    space: Any = None
    started: int | None = None  # when its last `learn` began
    went_on: bool = False  # whether that continued an earlier one

    @classmethod
    def of(cls, model: Path) -> "_Traces":
        with zipfile.ZipFile(model) as archive:
            if "data" not in archive.namelist():  # a policy alone
                return cls()
            data = json.loads(archive.read("data"))

        def unpickled(name: str) -> Any:
            stored = data.get(name)
            if stored is None:
                return None
            return _DataUnpickler(io.BytesIO(base64.b64decode(stored[":serialized:"]))).load()

        seen, raw = _by_key(unpickled("_last_obs")), _by_key(unpickled("_last_original_obs"))
        learning = data.get("start_time"), bool(data.get("_num_timesteps_at_start"))
        return cls(seen, raw, "buffer_size" in data, unpickled("observation_space"), *learning)

    def was_normalised(self) -> bool | None:
        """Say whether the model was trained under `VecNormalize`, or None if these do not tell."""
        if self.seen and not self.raw:
            return False
        if self.raw and not self.off_policy:
            return True
        spaces = getattr(self.space, "spaces", {WHOLE: self.space})
        for key, seen in self.seen.items():
            if seen.dtype != self.raw[key].dtype:
                return True
            if _is_outside(seen, spaces[key]) and not _is_outside(self.raw[key], spaces[key]):
                return True
        return None

    def is_of_same_run(self, other: "_Traces") -> bool:
        """Say whether two zips were saved by one training. On-policy, `raw` is its first reset."""
        has_same_start = _distance(self.raw, other.raw) == 0  # as has any run with its seed
        return self.started == other.started or (has_same_start and (self.went_on or other.went_on))

    def closeness(self, normalizer: Normalizer) -> float:
        """Return how far normalising leaves `raw` from `seen`, as a share of how far it was."""
        before = _distance(self.raw, self.seen)
        return _distance(normalizer.normalised(self.raw), self.seen) / before if before else 1.0


def _is_outside(values: np.ndarray, space: Any) -> bool:
    return hasattr(space, "low") and bool(((values < space.low) | (values > space.high)).any())


def _distance(one: Mapping[str, np.ndarray], other: Mapping[str, np.ndarray]) -> float:
    if any(key not in other or one[key].shape != other[key].shape for key in one):
        return np.inf
    return float(sum(np.abs(one[key].astype(float) - other[key]).sum() for key in one))


def find_normalizer(model: Path, zoo_says: bool | None) -> Path | None:
    """Return the statistics of a model that does not carry them, or None if it needs none.

    `zoo_says` is whether RL Zoo's saved config normalises. Raises unless one answer is clear.
    """
    traces = _Traces.of(model)
    was_normalised = traces.was_normalised() if zoo_says is None else zoo_says
    if was_normalised is False:
        return None
    found = _candidates(model)
    read = {path: _read(path) for path in found}
    shapes = {key: part.shape[1:] for key, part in traces.raw.items()}
    fitting = [path for path in found if not shapes or read[path][0].fits(shapes)]
    if was_normalised is None and traces.seen:  # only a file that explains them can tell
        closeness = {path: traces.closeness(read[path][0]) for path in fitting}
        fitting = [path for path in fitting if closeness[path] < 1]
        was_normalised = any(closeness[path] < 0.5 for path in fitting) or None
    if was_normalised is None:
        if fitting:
            raise RequestError(
                f"{model} does not show whether it was trained under VecNormalize, and "
                f"{fitting[0]} lies beside it. {_REMEDY}"
            )
        log.info("%s shows no sign of VecNormalize. If it had one, give vecnormalize=PATH.", model)
        return None
    strangers = [other for other in _neighbours(model) if not traces.is_of_same_run(other)]
    for path in list(fitting):
        is_theirs = any(_were_saved_together(other, *read[path]) for other in strangers)
        if is_theirs and not _were_saved_together(traces, *read[path]):
            fitting.remove(path)
    named = [
        path for path in fitting if path.parent.name == model.stem or _core(path) == _core(model)
    ]
    together = [path for path in fitting if _were_saved_together(traces, *read[path])]
    of_others = {_core(other) for other in model.parent.glob("*.zip")} - {"", _core(model)}
    free = [path for path in fitting if _core(path) not in of_others]
    for choice in (together, named, free):
        if len({path.read_bytes() for path in choice}) == 1:
            return choice[0]
    beside = f"Beside it: {', '.join(path.name for path in found)}." if found else ""
    problem = "several files beside it fit" if len(free) > 1 else "no file beside it holds its own"
    raise RequestError(
        f"{model} was trained under VecNormalize, and needs those statistics, but {problem}. "
        f"{beside} {_REMEDY}".replace("  ", " ")
    )


def _neighbours(model: Path) -> Iterator[_Traces]:
    for path in model.parent.glob("*.zip"):
        with contextlib.suppress(Exception):  # it need not be a model
            yield _Traces.of(path)


def _candidates(model: Path) -> list[Path]:
    """Look beside the model, and one folder down, as in RL Zoo's, where that has no model."""
    below = model.parent.glob(f"*/{NORMALIZER}")
    paths = [*model.parent.iterdir(), *(p for p in below if not any(p.parent.glob("*.zip")))]
    return sorted(path for path in paths if path.is_file() and _is_sb3s_normalizer(path))


def _is_sb3s_normalizer(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            start = file.read(128)
    except OSError:
        return False
    return start.startswith(pickle.PROTO) and _SB3S_MODULE in start


def _core(path: Path) -> str:
    """Return what is left of a file's name without the words that say what kind of file it is."""
    return _USUAL_WORDS.sub("", path.stem.lower())


def _were_saved_together(traces: _Traces, normalizer: Normalizer, raw: dict[str, Any]) -> bool:
    return bool(raw) and _distance(normalizer.normalised(raw), traces.seen) < 1e-4
