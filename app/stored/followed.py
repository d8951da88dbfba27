"""Follow a folder that is renamed or moved while Berth writes into it."""

import contextlib
import os
import weakref
from pathlib import Path


class Followed:
    """A folder, wherever it is now on its file system."""

    def __init__(self, path: Path) -> None:
        self._path = path.absolute()
        self._fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        weakref.finalize(self, os.close, self._fd).atexit = False

    @property
    def path(self) -> Path:
        """Its path. That of a folder which has been deleted is its last."""
        if not self._is_at(self._path):
            with contextlib.suppress(OSError):  # only Linux says where an open folder is
                if self._is_at(moved := Path(os.readlink(f"/proc/self/fd/{self._fd}"))):
                    self._path = moved
        return self._path

    def _is_at(self, path: Path) -> bool:
        try:
            return os.path.samestat(os.fstat(self._fd), path.stat())
        except OSError:
            return False
