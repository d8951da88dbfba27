"""Which version of the user's code a run has used."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any


@dataclass(frozen=True)
class CodeVersion:
    """What a run has imported and read of the user's project. None is for what is not known."""

    code_hash: str | None = None
    git_commit: str | None = None
    git_dirty: bool | None = None
    snapshot: str | None = None  # the name of the copy that it ran from
    code_files: dict[str, str] | None = None  # the digest of each file, by name

    def agrees_with(self, files: Mapping[str, str]) -> bool:
        """Say whether every file that both have used was the same."""
        return all(files.get(name, ours) == ours for name, ours in (self.code_files or {}).items())


def digest_of(content: bytes) -> str:
    """Return a short hash of a file's contents."""
    return hashlib.sha256(content).hexdigest()[:16]


def hash_of(files: Mapping[str, str]) -> str:
    """Return one hash for some files' names and digests."""
    return digest_of(ascii(sorted(files.items())).encode())


def code_history(record: Mapping[str, Any]) -> list[CodeVersion]:
    """List the versions of the user's code that have trained a run, from its record."""
    entries = record.get("code_history") or ([record] if record else [])
    # In format 1 the hash is of the whole project, and is the name of its copy.
    upgraded = ({"snapshot": entry.get("code_hash")} | entry for entry in entries)
    return [CodeVersion(*(entry.get(f.name) for f in fields(CodeVersion))) for entry in upgraded]
