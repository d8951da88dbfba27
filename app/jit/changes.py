"""Decide when what the user's code reads changes too often for recording it to pay."""

from .tape import NotRecordable

# In a refusal that depends on what this process has seen, and which a resume may thus not repeat.
TOO_OFTEN = "changes too often for a recording to pay"

_FREE_CHANGES = 3
_REPLAYS_PER_CHANGE = 5000


class Changes:
    """Counts the changes for each program. A checkpoint holds the counts.

    Numbers are told apart by a checksum, so a resumed run gives up on those at the same step.
    """

    def __init__(self) -> None:
        self.checksums: dict[str, int] = {}
        self.of_numbers: dict[str, int] = {}
        self.of_objects: dict[str, int] = {}
        self.noticed: dict[str, str] = {}  # what has made a program's recording stale

    def note(self, name: str, checksum: int, replays: int) -> None:
        """Take the numbers of a program's new recording. It raises `NotRecordable`."""
        noticed = self.noticed.pop(name, None)
        is_same = self.checksums.setdefault(name, checksum) == checksum
        if is_same and not noticed:
            return
        self.checksums[name] = checksum
        counts = self.of_objects if is_same else self.of_numbers
        counts[name] = counts.get(name, 0) + 1
        if counts[name] <= _FREE_CHANGES + replays // _REPLAYS_PER_CHANGE:
            return
        which = f" ({noticed})" if noticed else ""
        if is_same:
            raise NotRecordable(f"what your code reads {TOO_OFTEN}{which}. Change it in place")
        raise NotRecordable(
            f"a number that your code reads keeps changing{which}. Keep it in a "
            "tensor, and change that in place"
        )
