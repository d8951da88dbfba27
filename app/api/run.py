"""A run's folder, as a script reads it."""

import contextlib
import json
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from ..errors import RequestError
from ..stored.checkpoints import Checkpoints
from ..stored.folder import RECORD
from ..stored.journal import JOURNAL, find_job
from ..stored.latest import resolve_run, usual_folder
from ..stored.metrics import METRICS
from ..stored.run_status import model_timesteps, status_in_sweep

if TYPE_CHECKING:
    from ..config.schema import Config
    from ..envs.api import Env
    from ..evaluation.trained_policy import TrainedPolicy
    from ..sb3.loading import SavedModel


class Values(dict[str, Any]):
    """A config's plain values. `config["algo"]["name"]` may also be written `config.algo.name`."""

    def __getattr__(self, key: str) -> Any:
        if key not in self:
            raise AttributeError(key)
        return self[key]


def _as_values(value: Any) -> Any:
    if isinstance(value, dict):
        return Values({key: _as_values(part) for key, part in value.items()})
    return list(map(_as_values, value)) if isinstance(value, list) else value


class Run:
    """A run, or one job of a sweep. The folder is read anew each time, so it may be running."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.path = resolve_run(folder).expanduser().absolute()
        if not (self.path / RECORD).exists() and find_job(self.path) is None:
            found = "is a sweep. Name one of its jobs" if (self.path / JOURNAL).exists() else None
            raise RequestError(f"{self.path} {found or 'holds no run. Check the path'}.")

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    @property
    def status(self) -> str:
        """How it stands, as `berth status` says: "finished", "failed", "stopped" and so on."""
        return status_in_sweep(self.path).status

    @property
    def error(self) -> str | None:
        """Why it failed, if it did."""
        return status_in_sweep(self.path).error

    @property
    def name(self) -> str | None:
        """What `name=` has called it."""
        name = self._stored().get("name")
        return None if name is None else str(name)

    @property
    def tags(self) -> list[str]:
        """What `tags=` has marked it with."""
        from ..config.schema import parse_tags

        return list(parse_tags(self._stored().get("tags", [])))

    @property
    def config(self) -> Values:
        """Its resolved config, as nested dicts."""
        from ..config.schema import with_folder

        values: Values = _as_values(with_folder(self._stored(), self.path))
        return values

    def metrics(self) -> list[dict[str, float | None]]:
        """Return its logged rows. Each has `timesteps`, and metrics under SB3's names."""
        rows = []
        with contextlib.suppress(FileNotFoundError):
            for line in (self.path / METRICS).read_bytes().splitlines():
                with contextlib.suppress(ValueError):  # the last may be half written
                    rows.append(json.loads(line))
        return rows

    def policy(
        self,
        model: str | int = "last",
        device: str = "cpu",
        wrappers: Literal["inside", "outside"] | None = None,
    ) -> "TrainedPolicy":
        """Load its "last" or "best" policy, or that of a checkpoint by its timesteps.

        If wrappers change its observations or actions, say whether they go `inside` the policy, or
        stay `outside` it, as in `make_env`.
        """
        from ..evaluation.trained_policy import trained_policy

        with self._loaded(model, device, makes_env=wrappers == "inside") as (saved, config):
            return trained_policy(saved, config, wrappers)

    def make_env(self, model: str | int = "last", **kwargs: Any) -> "Env":
        """Make one env as the run was evaluated on, with that policy's statistics frozen in it.

        `kwargs`, such as `render_mode`, are laid over the env's own.
        """
        from ..evaluation.single_env import single_env

        with self._loaded(model, "cpu", makes_env=True) as (saved, config):
            evaluation = replace(config.eval, kwargs=config.eval.kwargs | kwargs)
            return single_env(replace(config, eval=evaluation), saved.interface)

    @contextlib.contextmanager
    def _loaded(
        self, model: str | int, device: str, *, makes_env: bool
    ) -> Iterator[tuple["SavedModel", "Config"]]:
        """Within the block the run's own modules are found, and no global generator is used up."""
        from ..config.changes import values_at
        from ..config.rules import checked_config
        from ..config.schema import with_folder
        from ..hydra_adapter.job_settings import look_where_it_ran
        from ..jit.rng import separate_rng
        from ..sb3.custom import described
        from ..sb3.loading import load_saved
        from ..sb3.torch_device import checked_device

        steps = int(model) if str(model).isdecimal() else model_timesteps(self.path)
        values = with_folder(values_at(self._stored(), steps - 1), self.path)
        # Only an env needs the variables that the config refers to.
        config = checked_config(values, self.path if makes_env else None)
        path = list(sys.path)
        try:
            look_where_it_ran(self.path)
            with separate_rng(0):  # SB3's `load` seeds them
                config = described(config)
                yield load_saved(self.path, str(model), config, str(checked_device(device))), config
        finally:
            sys.path[:] = path

    def _stored(self) -> dict[str, Any]:
        stored = Checkpoints(self.path).read_config()
        if stored is None and (found := find_job(self.path)):  # it has not started
            stored = found[1].get("config")
        if stored is None:
            from ..config.files import read_hydras_copy

            if (stored := read_hydras_copy(self.path)) is None:
                raise RequestError(f"{self.path} has lost its config.json. Restore it from a copy.")
        return stored


class _Found(Run):
    """A run that is known to be one. To check a queued job would read its sweep's whole journal."""

    def __init__(self, folder: str) -> None:
        self.path = Path(folder).absolute()


def runs(
    folder: str | os.PathLike[str] | None = None,
    *filters: str,
    tag: str | Sequence[str] = (),
    status: str | Sequence[str] = (),
    sort: str = "started",
    **values: object,
) -> list[Run]:
    """List the runs under a folder as `berth ls` does: the newest first, unless `sort` says.

    A filter is a text such as "algo.gamma=0.9", or a keyword such as `algo="sac"`.
    """
    from ..reports.listing import list_runs

    top = usual_folder() if folder is None else Path(folder).expanduser()
    texts = {key: v if isinstance(v, str) else json.dumps(v) for key, v in values.items()}
    wanted = [*filters, *(f"{key}={text}" for key, text in texts.items())]
    tags, statuses = ([each] if isinstance(each, str) else each for each in (tag, status))
    found = list_runs(top, wanted, tags=tags, statuses=statuses, sort=sort)
    return [_Found(run.columns["path"]) for run in found]
