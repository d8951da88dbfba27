import os
import stat
import subprocess
import tempfile
from pathlib import Path

import pytest

from berth.devices import leases, waiters
from berth.errors import RequestError
from tests.making import cards

GPU = cards()[0]


@pytest.fixture(autouse=True)
def folder(monkeypatch):
    with tempfile.TemporaryDirectory() as name:  # pytest's own folders are closed to other users
        os.chmod(name, 0o755)
        monkeypatch.setenv(leases.FOLDER_VARIABLE, f"{name}/leases")
        yield Path(name, "leases")


def take(sharers=1):
    with leases.taking_turn():
        return leases.take_lease(GPU, Path("/runs/a"), sharers)


def test_a_lease_lasts_while_any_process_has_it_open(folder):
    lease = take()
    with subprocess.Popen(["sleep", "60"], pass_fds=[lease]) as job:
        os.close(lease)
        [holder] = leases.read_holders()[GPU.uuid]
        job.kill()
    assert (holder.pid, holder.folder) == (os.getpid(), "/runs/a")
    with leases.taking_turn() as holders:
        assert holders == {}
    assert list(folder.iterdir()) == []


@pytest.mark.parametrize(
    ("held", "sharers", "room"),
    [([], 1, True), ([1], 2, False), ([2], 1, False), ([2], 2, True), ([3, 3], 3, True)],
)
def test_sharing_takes_everyones_consent(held, sharers, room):
    assert leases.has_room([leases.Holder("", 0, "", "", n) for n in held], sharers) == room


@pytest.mark.skipif(os.geteuid() != 0, reason="needs to become another user")
def test_another_user_sees_a_lease_and_can_take_one(folder):
    umask = os.umask(0o077)
    lease = take()
    os.umask(umask)
    os.seteuid(65534)
    try:
        theirs = take()
        count = len(leases.read_holders()[GPU.uuid])
    finally:
        os.seteuid(0)
    os.close(lease)
    os.close(theirs)
    assert (count, stat.S_IMODE(folder.stat().st_mode)) == (2, 0o1777)


def test_planted_files_are_harmless(folder):
    lease = take()
    [real] = folder.iterdir()
    real.write_text('{"sharers": [[[')
    precious = folder.parent / "precious"
    precious.write_text("kept")
    (folder / f"{GPU.uuid}.link.lease").symlink_to(precious)
    os.mkfifo(folder / f"{GPU.uuid}.pipe.lease")
    (folder / f"{GPU.uuid}.folder.lease").mkdir()
    with leases.taking_turn() as holders:
        assert [holder.sharers for holder in holders[GPU.uuid]] == [1]
    os.close(lease)
    assert precious.read_text() == "kept"


def test_an_unusable_folder_names_the_remedy(folder):
    folder.write_text("")
    with pytest.raises(RequestError, match="BERTH_LEASE_DIR"):
        take()


def test_a_lease_that_was_decided_on_before_a_suspension_is_not_taken(folder):
    with leases.taking_turn() as seen:
        pass
    other = take()
    assert leases.take_leases_if_unchanged([GPU], seen, folder, 1, False) is None
    assert len(leases.read_holders()[GPU.uuid]) == 1
    os.close(other)


@pytest.mark.parametrize(
    "text", ["", "[1]", '{"user": 1}', '{"jobs": 1e999}', "[" * 50_000, '{"since": NaN}']
)
def test_a_garbled_place_is_no_waiter(folder, text):
    place = waiters.Place([], [GPU])
    with leases.taking_turn():
        place.wait(Path("/runs/a"))
    [real] = folder.iterdir()
    assert [waiter.folder for waiter in waiters.read_waiters()] == ["/runs/a"]
    real.write_text(text)
    os.mkfifo(folder / "pipe.wait")
    (folder / "link.wait").symlink_to(real)
    assert waiters.read_waiters() == []
    place.close()
