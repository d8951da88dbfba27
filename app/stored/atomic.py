"""Write files atomically: if the writer dies, each is either complete or as it was."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def atomic_files(*paths: Path) -> Iterator[list[BinaryIO]]:
    """Open files of one folder for writing. None gets its name until all are on the disk.

    They are written into that folder even if it is renamed meanwhile.
    """
    with contextlib.ExitStack() as stack:
        folder = os.open(paths[0].parent, os.O_RDONLY | os.O_DIRECTORY)
        stack.callback(os.close, folder)
        partials = [f".{path.name}.partial" for path in paths]
        with contextlib.ExitStack() as opened:
            files = []
            for partial, path in zip(partials, paths, strict=True):
                stack.callback(_remove, partial, folder)
                files.append(opened.enter_context(_create(partial, folder, path)))
            yield files
            for file in files:
                file.flush()
                os.fsync(file.fileno())
        for partial, path in zip(partials, paths, strict=True):
            os.replace(partial, path.name, src_dir_fd=folder, dst_dir_fd=folder)
        with contextlib.suppress(OSError):  # some file systems cannot
            os.fsync(folder)


def _create(name: str, folder: int, path: Path) -> BinaryIO:
    flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
    try:
        return os.fdopen(os.open(name, flags, 0o666, dir_fd=folder), "wb")
    except OSError as error:
        error.filename = str(path)
        raise


def _remove(name: str, folder: int) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(name, dir_fd=folder)
