import errno
import json
import zipfile

import pytest

from berth.errors import BerthError
from berth.stored.checkpoints import Checkpoints
from berth.stored.run_status import run_status


@pytest.mark.parametrize(
    ("own", "began", "journal", "sweep_alive", "status"),
    [
        ("running", "1", "running", False, "dead"),
        ("stopped", "3", "finished", False, "stopped"),
        ("failed", "3", "pruned", False, "failed"),
        ("stopped", "1", "pruned", False, "pruned"),
        ("finished", "3", "failed", False, "finished"),
        ("finished", "1", "queued", True, "queued"),
        ("finished", "1", "cancelled", False, "finished"),
        (None, "", "running", False, "dead"),
    ],
)
def test_a_job_stands_as_the_later_word_says(tmp_path, own, began, journal, sweep_alive, status):
    if own:
        (tmp_path / "run.json").write_text(json.dumps({"status": own, "stays": [{"from": began}]}))
    assert run_status(tmp_path, {"status": journal, "time": "2"}, sweep_alive).status == status


@pytest.mark.parametrize("failures", [1, 99])
def test_an_io_error_does_not_mark_a_checkpoint_as_damaged(tmp_path, monkeypatch, failures):
    checkpoints, left, read = Checkpoints(tmp_path), [failures], zipfile.ZipExtFile.read
    checkpoints.write_config({})
    for steps in (1, 2):
        checkpoints.save(steps, {"steps": steps}, keep=2)

    def failing(*arguments):
        left[0] -= 1
        if left[0] >= 0:
            raise OSError(errno.ESTALE, "Stale file handle")
        return read(*arguments)

    monkeypatch.setattr(zipfile.ZipExtFile, "read", failing)
    if failures > 1:
        with pytest.raises(BerthError, match="cannot be read just now"):
            checkpoints.latest()
        monkeypatch.undo()
    assert (checkpoints.latest()["steps"], len(checkpoints.files())) == (2, 2)
