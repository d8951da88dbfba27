"""Pass rank 0's orders to the ranks that torchrun or Slurm has started.

An order is a pickle, and anyone who reaches torch's store may write to it. So the store only names
a private file in the run's folder, which the other ranks read if it is their own user's.
"""

import contextlib
import json
import os
import pickle
import signal
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ..errors import BerthError, RequestError, describe
from ..process.launch import Launch
from ..process.pickling import dumps
from .meeting import Meeting, serve
from .watch import STOP, TOPIC

_TOPIC = "orders"
_PREFIX = ".order-"
_POLL_SECONDS = 0.05
_LATE_SECONDS = 75.0  # NFS may show no file for a minute after another machine has written it
_PARTING_SECONDS = 10.0


@contextlib.contextmanager
def given(launch: Launch, folder: Path, orders: Sequence[object]) -> Iterator[Meeting]:
    """Give ranks 1 and on their orders, and yield where all are to meet."""
    with contextlib.ExitStack() as files:
        for earlier in folder.glob(f"{_PREFIX}*"):  # of a rank 0 that was killed
            earlier.unlink()
        paths = []
        for order in orders:
            file = files.enter_context(tempfile.NamedTemporaryFile(prefix=_PREFIX, dir=folder))
            file.write(dumps(order))
            file.flush()
            os.fsync(file.fileno())
            paths.append(os.path.abspath(file.name))
        yield _post(launch, paths)


def dismiss(launch: Launch, code: int) -> None:
    """Have the other ranks exit with that code. Rank 0 calls it at its end, whatever that is."""
    with contextlib.suppress(BerthError, RuntimeError):
        store = _post(launch, code).open(_TOPIC)
        deadline = time.monotonic() + _PARTING_SECONDS
        while code == 0 and store.add("left", 0) < launch.count - 1 and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)


def _post(launch: Launch, content: object) -> Meeting:
    serve(launch)
    earlier = Meeting(launch=launch).open(_TOPIC).add("rounds", 1) - 1
    meeting = Meeting(launch=launch, round=earlier)
    meeting.open(_TOPIC).set("order", json.dumps(content))
    return meeting


def wait_for_order(meeting: Meeting) -> str | int:
    """Return the file with this rank's order, or the code with which it is to exit."""
    assert meeting.launch is not None
    try:
        store = meeting.open(_TOPIC)
        while not store.check(["order"]):
            time.sleep(_POLL_SECONDS)
        content = json.loads(store.get("order"))
        if isinstance(content, int):
            store.add("left", 1)
            return content
    except RuntimeError as error:
        cause = describe(error).splitlines()[0]
        raise BerthError(f"Rank 0, or its launcher at {meeting}, has gone ({cause}).") from None
    return str(content[meeting.launch.rank - 1])


def read_order(name: str) -> Any:
    """Return the order in a file that `wait_for_order` has named."""
    path = Path(name)
    deadline = time.monotonic() + _LATE_SECONDS
    while not path.exists() and path.parent.parent.exists() and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW), "rb") as file:
            facts = os.fstat(file.fileno())
            is_private = facts.st_uid == os.geteuid() and not facts.st_mode & 0o022
            if not (is_private and path.name.startswith(_PREFIX)):
                raise RequestError(f"{path} is no order of this user's, so it is not followed.")
            return pickle.load(file)
    except OSError as error:
        raise RequestError(
            f"It cannot read {path} ({error.strerror}). Put the run's folder where every machine "
            "sees it, with hydra.run.dir."
        ) from None


def pass_on_stop(meeting: Meeting, number: int) -> None:
    """Have rank 0 treat a signal that this process was sent as its own."""
    meeting.open(TOPIC).set(STOP, str(int(signal.SIGTERM if number == signal.SIGINT else number)))
