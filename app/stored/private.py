"""Make copies that nobody can read who could not read their source."""

import contextlib
import functools
import os
import secrets
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


def write_copy(source: Path, content: bytes, target: Path) -> None:
    """Write the contents of `source` to `target`, which is either whole or as it was."""
    with _writing(source, target) as file:
        file.write(content)


def copy_file(source: Path, target: Path) -> None:
    """Do as `write_copy` does, for a file of any size."""
    with source.open("rb") as original, _writing(source, target) as file:
        shutil.copyfileobj(original, file)
        file.flush()
        os.fsync(file.fileno())


def link_or_copy(source: Path, target: Path) -> None:
    """Give `target` the very same file, where the file system allows that.

    A link is as readable as its source, so both must lie within one sweep's folder.
    """
    target.unlink(missing_ok=True)
    try:
        os.link(source, target)
    except OSError:
        copy_file(source, target)


@contextlib.contextmanager
def _writing(source: Path, target: Path) -> Iterator[BinaryIO]:
    partial = target.with_name(f".{secrets.token_hex(4)}.partial")
    mode = _mode_for(source, _group_of_new_files(target.parent), 0o644)
    try:
        with os.fdopen(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            yield file
        partial.replace(target)
    except BaseException:
        partial.unlink(missing_ok=True)
        raise


def make_folder_like(source: Path, target: Path) -> None:
    """Make the folder `target` for copies from the folder `source`, and likewise those above it."""
    if not target.is_dir():
        make_folder_like(source.parent, target.parent)
        target.mkdir(_mode_for(source, _group_of_new_files(target.parent), 0o777), exist_ok=True)


def _group_of_new_files(folder: Path) -> int:
    status = folder.stat()
    return status.st_gid if status.st_mode & stat.S_ISGID else os.getegid()


def _mode_for(source: Path, group: int, most: int) -> int:
    """Give the group and the others `most`, if they can read `source` and get to it."""
    real = os.path.realpath(source)
    readers = _allowed(real, group, stat.S_IROTH) & _reached(os.path.dirname(real), group)
    return most & (0o700 | readers)


@functools.cache
def _reached(folder: str, group: int) -> int:
    """Return the permission bits of those who may enter a folder and all that are above it."""
    entered = _allowed(folder, group, stat.S_IXOTH)
    parent = os.path.dirname(folder)
    return entered if parent == folder else entered & _reached(parent, group)


def _allowed(path: str, group: int, right: int) -> int:
    """Return the permission bits of those who have a right: 0o070 for `group`, 0o007 for others."""
    try:
        status = os.stat(path)
    except OSError:
        return 0
    with contextlib.suppress(OSError, AttributeError):
        if "system.posix_acl_access" in os.listxattr(path):  # the bits do not tell, then
            return 0
    for_group = bool(status.st_mode & right << 3)
    if status.st_mode & right and for_group:
        return 0o077
    return 0o070 if for_group and status.st_gid == group else 0
