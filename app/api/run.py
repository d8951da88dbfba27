"""A run's folder, as a script reads it."""

import contextlib
import json
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import RequestError
from ..runs.checkpoints import Checkpoints
from ..runs.folder import RECORD
from ..runs.journal import JOURNAL, find_job
from ..runs.metrics import METRICS
from ..runs.run_status import status_in_sweep

if TYPE_CHECKING:
    from ..evaluation.trained_policy import TrainedPolicy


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
        self.path = Path(folder).expanduser().absolute()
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

    def policy(self, model: str | int = "last", device: str = "cpu") -> "TrainedPolicy":
        """Load its "last" or "best" policy, or that of a checkpoint by its timesteps."""
        from ..config.rules import checked_config
        from ..config.schema import with_folder
        from ..evaluation.trained_policy import TrainedPolicy
        from ..hydra_adapter.job_settings import look_where_it_ran

        config, path = checked_config(with_folder(self._stored(), self.path)), list(sys.path)
        try:
            look_where_it_ran(self.path)
            return TrainedPolicy(self.path, str(model), config, device)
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
