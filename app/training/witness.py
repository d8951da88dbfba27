"""Keep plan.json true while a run goes on, and stop a run that leaves its plan."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

from app.devices.gpu import Gpu
from app.devices.observe import Sighting, observe
from app.devices.plan import EngineChange, Plan
from app.devices.proof import verify
from app.errors import BerthError
from app.runs.folder import RunFolder

log = logging.getLogger(__name__)


class Witness:
    def __init__(
        self,
        plan: Plan,
        gpus: Sequence[Gpu],
        folder: RunFolder,
        sources: Sequence[Callable[[], dict[str, Sighting]]],
    ) -> None:
        self._plan, self._gpus, self._folder, self._sources = plan, gpus, folder, sources
        self._observed: dict[str, dict[str, Any]] = {}
        self._warned: set[str] = set()

    def note(self, change: EngineChange) -> None:
        self._plan = self._plan.after(change)
        self._folder.write_json("plan.json", self._plan.as_json(self._observed))

    def check(self) -> dict[str, Any]:
        """Ask every process what it sees. Returns what plan.json now holds."""
        sightings = {self._plan.learner.name: observe()}
        for source in self._sources:
            sightings |= source()
        verdict = verify(self._plan, sightings, self._gpus)
        observed = self._observed | verdict.observed
        document = self._plan.as_json(observed)
        if observed != self._observed:
            self._observed = observed
            self._folder.write_json("plan.json", document)
        if verdict.violations:
            raise BerthError("\n".join(verdict.violations))
        for doubt in verdict.doubts:
            if doubt not in self._warned:
                self._warned.add(doubt)
                log.warning("%s", doubt)
        return document
