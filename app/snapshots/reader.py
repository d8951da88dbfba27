"""Decide what a job gets when it reads a file of the user's project, and note what it has used."""

import contextlib
import json
import logging
import os
import re
import time
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..errors import BerthError, RequestError
from ..stored.code_version import digest_of
from ..stored.followed import Followed
from .source import DATA, MODELS, USES, Project, models_in
from .store import Snapshot

log = logging.getLogger(__name__)

_MOST_DATA_BYTES = 2**24  # a larger file is a data set, and is left alone
_MODEL_NAME = re.compile(rf"[\w.-]*(?:{'|'.join(map(re.escape, MODELS))})\b".encode())


@dataclass
class Reader:
    """Stands between one process and the project. Without a `snapshot` it only takes notes."""

    project: Project
    snapshot: Snapshot | None = None
    run: Path | None = None  # the folder that has the notes
    started: int = field(default_factory=time.time_ns)  # the job
    only_reads: bool = False  # whether the snapshot is in another run's folder

    def __post_init__(self) -> None:
        if self.snapshot and not self.snapshot.copy.is_dir():
            copy = self.snapshot.copy
            raise BerthError(f"The copy of your code in {copy} has gone. Use `berth resume`.")
        self._copy = Followed(self.snapshot.copy) if self.snapshot else None
        self._run = Followed(self.run) if self.run else None
        self._used: dict[str, str | None] = {}  # by place; None if the job itself writes it
        self._said: set[str] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        if self._run is None:  # it is on its way to a job that has yet to start
            return Reader, (self.project, self.copy())
        return Reader, (self.project, self.copy(), self._run.path, self.started)

    def copy(self) -> Snapshot | None:
        """Return the snapshot, wherever its folder is now."""
        if self.snapshot is None or self._copy is None:
            return None
        return replace(self.snapshot, copy=self._copy.path)

    def for_run(self, folder: Path) -> "Reader":
        """Return a reader for a run that starts now, and begin that run's notes."""
        (folder / USES).write_bytes(b"")
        reader = Reader(self.project, self.copy(), folder)
        for place, digest in self._used.items():
            if place.endswith(".py"):  # it stays imported
                reader._note(place, digest)
        return reader

    def place_of(self, path: str) -> str | None:
        """Return a path's place in the project, or None if it is not the user's source."""
        forms = map(Path, dict.fromkeys([os.path.abspath(path), os.path.realpath(path)]))
        return next(filter(None, map(self.project.place_of, forms)), None)

    def to_read(self, place: str) -> Path | None:
        """Return the file to read in the place of the project's, or None to read that itself."""
        snapshot, file = self.copy(), self.project.file_at(place)
        if self.is_written(place):
            self._note(place, None)
            return None
        if snapshot and (copy := snapshot.copy_at(place)):
            if place not in self._used:
                self._note(place, digest_of(_read(copy)))
            self._say_if_rewritten(place)
            return copy
        try:
            if not place.endswith((".py", ".so")) and file.stat().st_size > _MOST_DATA_BYTES:
                return None
            content = _read(file)
            changed_at = _changed_at(file)  # after the reading, so that it holds for what was read
        except OSError:
            return None
        if snapshot and snapshot.submitted and changed_at > snapshot.submitted:
            if changed_at < self.started or snapshot.has_left_out(place):
                raise self._refusal(place)
            self.on_write(place)  # a compiler or another program of the job's has made it
            return None
        self._note(place, digest_of(content))
        with contextlib.suppress(OSError):
            if snapshot and not self.only_reads:
                snapshot.write(snapshot.added, place, content)
        return None

    def check_unchanged(self, place: str) -> None:
        """Note a file that native code reads for itself, and refuse it if it has changed."""
        copy, file = self.to_read(place), self.project.file_at(place)
        if copy and (not file.is_file() or _read(file) != _read(copy)):
            raise self._refusal(place)

    def check_named_files(self, config: str) -> None:
        """Check the files that the config or the run's code names, and Berth cannot hand it."""
        notes = self._notes()
        texts = [config.encode(errors="replace"), *map(self._content, notes)]
        self._check_none_deleted(b"".join(texts), notes)
        named = set(notes)
        models: dict[str, None] = {}
        while names := {os.fsdecode(name) for text in texts for name in _MODEL_NAME.findall(text)}:
            # A bare suffix is the end of a name that the code puts together.
            models = models or dict.fromkeys(self._models())
            places = [
                place
                for place in models
                if place not in named and names & {Path(place).name, Path(place).suffix}
            ]
            named.update(places)
            for place in places:
                self.check_unchanged(place)
            texts = list(map(self._content, places))

    def _check_none_deleted(self, text: bytes, read: Collection[str]) -> None:
        """A job that lists a folder, or asks whether a file is there, would go on without it."""
        snapshot = self.copy()
        for copy in snapshot.copy.rglob("*") if snapshot else ():
            assert snapshot is not None
            place = str(copy.relative_to(snapshot.copy))
            if copy.suffix not in DATA or place in read or self.is_written(place):
                continue
            if not (file := self.project.file_at(place)).exists():
                at_top = str(file.parent) in self.project.path
                names = file.name, f"*{file.suffix}" if at_top else file.parent.name
                if any(os.fsencode(name) in text for name in names):
                    raise self._refusal(place)

    def on_write(self, place: str) -> None:
        """Note that the job writes a file, which from now on is its output and not its source."""
        self._note(place, None)
        if (snapshot := self.copy()) and not self.only_reads:
            with contextlib.suppress(OSError):
                _mark(snapshot, place).parent.mkdir(parents=True, exist_ok=True)
                _mark(snapshot, place).touch()

    def note_imported(self, files: Iterable[str]) -> None:
        """Note the modules that were imported before this reader was there."""
        for place in filter(None, map(self.place_of, files)):
            with contextlib.suppress(RequestError):
                self.to_read(place)

    def used(self) -> dict[str, str]:
        """Return the digest of each file that any process of the run has used, by name."""
        notes = self._notes().items()
        return {self.project.name_of(place): digest for place, digest in notes if digest}

    def digests(self, name: str) -> list[str]:
        """Return the digest of each file of that name that a job would get."""
        places = filter(None, map(self.project.place_of, self.project.files_named(name)))
        return [digest_of(self._content(place)) for place in places if self._file(place).is_file()]

    def _file(self, place: str) -> Path:
        snapshot = self.copy()
        return (snapshot and snapshot.copy_at(place)) or self.project.file_at(place)

    def _content(self, place: str) -> bytes:
        try:
            return _read(self._file(place))
        except OSError:
            return b""

    def _models(self) -> Iterator[str]:
        snapshot = self.copy()
        yield from models_in(self.project)
        for folder in (snapshot.copy, snapshot.added) if snapshot else ():
            copies = (path for path in folder.rglob("*") if path.suffix in MODELS)
            yield from (str(path.relative_to(folder)) for path in copies)

    def is_written(self, place: str) -> bool:
        """Say whether a file is the output of this job, or of another of its sweep."""
        snapshot = self.copy()
        own = place in self._used and self._used[place] is None
        return own or bool(snapshot and _mark(snapshot, place).exists())

    def _note(self, place: str, digest: str | None) -> None:
        if place in self._used and self._used[place] in (None, digest):
            return
        self._used[place] = digest
        if self._run:
            with contextlib.suppress(OSError), (self._run.path / USES).open("a") as file:
                file.write(json.dumps([place, digest]) + "\n")

    def _notes(self) -> dict[str, str | None]:
        notes = dict(self._used)
        with contextlib.suppress(OSError):
            for line in _read(self._run.path / USES).splitlines() if self._run else ():
                with contextlib.suppress(ValueError):  # it is being written
                    place, digest = json.loads(line)
                    notes[place] = digest and notes.get(place, digest)
        return notes

    def _say_if_rewritten(self, place: str) -> None:
        """Berth cannot tell an edit from what a program that the job started has written."""
        file = self.project.file_at(place)
        with contextlib.suppress(OSError):
            is_new = place not in self._said and _changed_at(file) > self.started
            if is_new and not place.endswith(".py"):
                self._said.add(place)
                log.warning(
                    "%s has changed while this job ran, and the job reads it as it was submitted. "
                    "If another program makes it for the job, have that write outside the project.",
                    file,
                )

    def _refusal(self, place: str) -> RequestError:
        return RequestError(
            f"{self.project.file_at(place)} has changed since this job was submitted, and the job "
            "cannot be given it as it was. Submit the job again, or take your files as they are "
            "now with `berth resume FOLDER snapshot=current`. If a program that the job starts "
            "writes it, have that write outside the project."
        )


def _mark(snapshot: Snapshot, place: str) -> Path:
    return snapshot.added / "written" / digest_of(os.fsencode(place))


def _changed_at(file: Path) -> int:
    """No copying or moving of a file can set this time back."""
    return max(file.stat().st_ctime_ns, file.lstat().st_ctime_ns)


def _read(file: Path, opened: Any = open) -> bytes:
    """Read with Python's own `open`, which imports.py replaces."""
    with opened(file, "rb") as content:
        return bytes(content.read())
