import json
import shutil

import pytest

from berth.stored.checkpoints import Checkpoints
from berth.stored.cleaning import clean
from berth.stored.lock import locked
from tests.running import ROOT


@pytest.fixture
def sweep(tmp_path):
    """As the first release left it: job 0 has finished, and job 1 was stopped."""
    return shutil.copytree(ROOT / "tests/fixtures/format-1-sweep", tmp_path / "sweep")


def kept(sweep):
    return [bool(Checkpoints(sweep / name).files()) for name in "01"]


def test_only_the_finished_run_is_cleaned(sweep):
    size = Checkpoints(sweep / "0").files()[0].stat().st_size
    before = set(sweep.rglob("*"))
    assert [run.size for run in clean(sweep, dry_run=True) if not run.kept_because] == [size]
    assert set(sweep.rglob("*")) == before
    assert [run.kept_because for run in clean(sweep, dry_run=False)] == [None, "stopped"]
    assert [path.name for path in before - set(sweep.rglob("*"))] == ["000000008192.zip"]
    assert Checkpoints(sweep / "0").cleaned and Checkpoints(sweep / "0").read_config()


def test_a_run_that_is_being_resumed_is_kept(sweep):
    with locked(sweep / "0"):
        list(clean(sweep, dry_run=False))
    assert kept(sweep) == [True, True]


def test_a_run_that_waits_to_train_further_is_kept(sweep):
    stored = json.loads((path := sweep / "0/checkpoints/config.json").read_text())
    stored["config"]["total_timesteps"] = 1e6
    path.write_text(json.dumps(stored))
    list(clean(sweep / "0", dry_run=False))
    assert kept(sweep) == [True, True]


def test_checkpoints_are_kept_when_they_are_all_that_is_left(sweep):
    (sweep / "0/model.zip").write_bytes(b"")
    assert "model.zip" in next(clean(sweep, dry_run=False)).kept_because
    assert kept(sweep) == [True, True]
