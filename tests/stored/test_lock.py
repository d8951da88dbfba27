"""A folder's lock, where `flock` works, where it fails, and where it binds only one machine."""

import errno
import fcntl
import os
import subprocess
import sys

import pytest

from berth.errors import RequestError
from berth.stored import lock as heartbeat
from berth.stored.lock import in_use, locked
from tests.running import ROOT, wait_until

WRITER = """
import errno, fcntl, pathlib, sys
from berth.stored import lock as heartbeat
from berth.stored.lock import locked

def missing(*_):
    raise OSError(errno.ENOSYS, "Function not implemented")

folder, kind = sys.argv[1:]
heartbeat.BEAT_SECONDS = 0.05
if kind == "no flock":
    fcntl.flock = missing
if kind == "another machine":
    fcntl.flock, heartbeat._machine = lambda *_: None, lambda: "elsewhere"
with locked(pathlib.Path(folder)):
    print("writing", flush=True)
    sys.stdin.read()
"""


def missing(*_):
    raise OSError(errno.ENOLCK, "No locks available")


def writer(folder, kind):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [sys.executable, "-c", WRITER, folder, kind]
    process = subprocess.Popen(command, cwd=ROOT, text=True, **pipes)
    assert process.stdout.readline() == "writing\n"
    return process


@pytest.mark.parametrize("kind", ["flock", "no flock", "another machine"])
def test_a_live_writer_is_seen_and_kept_and_a_killed_one_is_replaced(tmp_path, monkeypatch, kind):
    if kind == "no flock":
        monkeypatch.setattr(fcntl, "flock", missing)
    with writer(tmp_path, kind) as process:
        assert in_use(tmp_path)
        with pytest.raises(RequestError, match="in use by another process"), locked(tmp_path):
            pass
        assert in_use(tmp_path)
        process.kill()
    assert in_use(tmp_path) == (kind == "another machine")  # until its heartbeat is stale
    monkeypatch.setattr(heartbeat, "STALE_SECONDS", 0.5)
    with locked(tmp_path):
        assert in_use(tmp_path)
    assert not in_use(tmp_path)
    assert os.listdir(tmp_path) == [".lock"]


def test_a_writer_that_was_taken_for_dead_ends(tmp_path, monkeypatch):
    monkeypatch.setattr(heartbeat, "STALE_SECONDS", -1)
    with writer(tmp_path, "another machine") as process, locked(tmp_path):
        wait_until(lambda: process.poll() is not None)
        assert process.returncode == 1
        assert "has taken over" in process.stderr.read()
