"""Give a rerun or a fork the code of a stored run, whose project may have changed or gone."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from ..errors import RequestError
from ..stored.code_version import digest_of
from .choice import Code, StoredCode, is_open, listed, moved_here, read_from, submitted_code
from .imports import read_directly
from .reader import Reader
from .source import MODELS, Project, read_source
from .store import Snapshot, copy_snapshot, copy_tree

UNPACKED = "project"  # in the folder of a run whose own project was no longer to be had


@dataclass
class InheritedCode(Code):
    """A stored run's copy, which the new folder gets a copy of in turn."""

    stored: Snapshot | None = None
    unpacks: bool = False  # whether the project itself is made again, from the copy
    enters: bool = False  # whether the run goes to the folder that the stored one was started in

    def freeze(self, folder: Path) -> None:
        stored, self.stored = self.stored, None
        if stored is None:
            return
        read_directly()
        if self.unpacks:
            stored = replace(stored, project=_unpacked(stored, folder / UNPACKED))
        project = replace(stored.project, is_entered=self.enters)
        snapshot = copy_snapshot(replace(stored, project=project), folder)
        if self.enters:
            os.chdir(snapshot.project.path[0])
        read_from(snapshot)


class CodeToInherit(StoredCode):
    """The code of a stored run, as a new run is to have it."""

    def inherited(self, asked: str | None, *, heeds_edits: bool) -> Code:
        """Choose the code. `asked` is a typed `snapshot`: "original" or "current".

        With `heeds_edits`, a user who stands in an edited copy of the project must choose.
        """
        if asked == "current":
            return Code(read_source(self._project), fresh=True)
        snapshot = self._original() if asked == "original" else self._last()
        versions = self._history[:1] if asked == "original" else self._history[-1:]
        used = {name: digest for v in versions for name, digest in (v.code_files or {}).items()}
        used = {name: digest for name, digest in used.items() if not name.startswith("$")}
        if snapshot is None:
            return self._working_copy(used)
        copied = snapshot.files_by_name()
        if not used and not self._names_any(copied):
            return submitted_code(snapshot=True)
        self._check_copies(snapshot, copied, used)
        if heeds_edits and self._is_here and not asked:
            self._refuse_changes(snapshot)
        return self._placed(snapshot, used)

    def _working_copy(self, used: Mapping[str, str]) -> Code:
        """Take the user's files, if they are still those that the run used."""
        working = Reader(self._project)
        if gone := [name for name in used if not working.digests(name)]:
            raise RequestError(
                f"{self._folder} used {listed(gone)}, and keeps no copy. A sweep keeps its jobs' "
                "code, so copy the whole sweep's folder. Or give the command in the project."
            )
        self._refuse_changes(None)
        return Code(read_source(self._project), fresh=True)

    def _check_copies(
        self, snapshot: Snapshot, copied: Mapping[str, list[bytes]], used: Mapping[str, str]
    ) -> None:
        wrong = [n for n, digest in used.items() if digest not in map(digest_of, copied.get(n, ()))]
        if wrong or not (used or snapshot.is_intact()):
            raise RequestError(
                f"{snapshot.copy} has no readable, intact copy of {listed(wrong) or 'the code'}. "
                "A copy is as private as its source, so its owner may have to let you read it "
                "(chmod -R). Or add snapshot=current to use your working copy."
            )

    def _placed(self, snapshot: Snapshot, used: Mapping[str, str]) -> Code:
        """Run in the project if its data is still there: some data is too large to be copied."""
        here = replace(snapshot, project=moved_here(snapshot.project))
        is_users_own = not snapshot.project.former_roots  # and not a part of the run's folder
        if self._is_here and _has_data(here.project, used):
            code = InheritedCode(fresh=True, stored=here)
        elif is_users_own and is_open(snapshot.project) and _has_data(snapshot.project, used):
            enters = os.access(snapshot.project.path[0], os.R_OK | os.X_OK)
            code = InheritedCode(fresh=True, stored=snapshot, enters=enters)
            here = snapshot
        else:
            code = InheritedCode(fresh=True, stored=snapshot, unpacks=True, enters=True)
        read_from(here, only_reads=True)  # the request is checked before there is a new folder
        return code


def _has_data(project: Project, used: Mapping[str, str]) -> bool:
    """Code may look for a data file before it opens it, and native code reads it in place."""
    reader = Reader(project)
    for name, digest in used.items():
        try:
            found = [digest] if name.endswith(".py") else reader.digests(name)
        except PermissionError:
            return False
        if not found or (name.endswith((*MODELS, ".so")) and digest not in found):
            return False
    return True


def _unpacked(snapshot: Snapshot, top: Path) -> Project:
    """Make the project again under `top`, with a numbered folder for each of its roots."""
    old = snapshot.project
    roots = [str(top / str(number)) for number in range(len(old.roots))]

    def moved(path: str) -> str:
        pairs = zip(old.roots, roots, strict=True)
        before, after = next(pair for pair in pairs if Path(path).is_relative_to(pair[0]))
        return str(after / Path(path).relative_to(before))

    if top.exists():
        raise RequestError(f"{top} is in the way of the run's code. Choose another folder.")
    for number, root in enumerate(roots):
        for copies in (snapshot.added, snapshot.copy):
            copy_tree(copies / str(number), Path(root))
    project = replace(old, roots=roots, path=list(map(moved, old.path)))
    Path(project.path[0]).mkdir(parents=True, exist_ok=True)
    return replace(project, former_roots=old.former_roots or old.roots)
