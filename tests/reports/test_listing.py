import json
import subprocess
import sys

import pytest

import berth as library
from berth.errors import RequestError
from berth.hydra_adapter.overrides import parse_overrides
from berth.reports.listing import list_runs, telling_apart
from tests.reports.written_runs import POLE, SWING, WrittenRuns
from tests.running import ROOT, SHORT, finish, wait_until


@pytest.fixture
def lab(tmp_path):
    (tmp_path / "outputs").mkdir()
    runs = WrittenRuns(tmp_path / "outputs")
    shared = {"total_timesteps": 777}
    runs(POLE, [5, 9], changes=shared | {"algo.gamma": 0.5, "name": "low", "tags": ["a", "b"]})
    runs(POLE, [7], changes=shared | {"env.kwargs.size": 1, "tags": ["a"]}, status="failed")
    runs(SWING, [-3], "sac", changes=shared | {"algo.learning_rate": "1e-2", "name": "\x1b[2Jx\ny"})
    return runs.top


def found(top, *filters, **more):
    return "".join(run.columns["path"][-1] for run in list_runs(top, filters, **more))


def test_filters_and_orders(lab):
    assert found(lab) == "3210"
    assert found(lab, "algo=SAC") == found(lab, "algo.learning_rate=0.01") == "3"
    assert found(lab, "env=Cart*", "seed=0,5") == "20"
    assert found(lab, "total_timesteps=7.77e2", "env.kwargs.size=1") == "2"
    assert found(lab, "env.kwargs.size=true") == found(lab, "name=lo") == ""
    assert found(lab, tags=["a", "b"]) == "10" and found(lab, statuses=["failed"]) == "2"
    assert found(lab, sort="return") == "1203" and found(lab, sort="algo.gamma") == "1023"
    assert [run.name for run in library.runs(lab, tag="b", seed=1)] == ["low"]
    assert len(library.runs(lab, seed=[1, 5])) == 1
    with pytest.raises(RequestError, match=r"Did you mean algo\.gamma\?"):
        found(lab, "gamma=0.5")


def test_a_line_has_what_the_user_chose_and_others_did_not(lab):
    assert telling_apart(list_runs(lab)) == [
        ["algo.learning_rate=0.01"],
        ["env.kwargs.size=1"],
        ["algo.gamma=0.5", "seed=1"],
        ["algo.gamma=0.5"],
    ]


def test_the_command_imports_little_and_keeps_a_run_to_a_line(lab):
    heavy = "sys.modules.update(dict.fromkeys(['torch', 'hydra', 'gymnasium']))"
    code = f"import sys; {heavy}; from berth.cli import main; sys.exit(main())"
    command = [sys.executable, "-c", code, "ls", str(lab)]
    lines = subprocess.check_output(command, text=True, cwd=ROOT).splitlines()
    assert len(lines) == 5 and "\\x1b[2Jx y" in lines[1]


@pytest.mark.parametrize("label", ["1.10", "1e3", "true", "my run (v2)", "é=1", "a:b/c"])
def test_a_label_stays_as_it_was_typed(label):
    typed = parse_overrides([f"name={label}", f"tags=[{label}, x]"])
    assert typed == {"name": label, "tags": [label, "x"]}


def test_a_watched_page_follows_the_latest_sweep_and_status_forgets_it(berth):
    space = ("env=my_tasks:Paying-v0", "env.kwargs.pay=0.5", "vecenv=dummy", "device=cpu")
    berth("--detach", "-m", *SHORT, *space, "seed=1,2", "hydra.sweep.dir=outputs/s")
    watcher = berth.start("report", "latest", "--watch")
    page = berth.cwd / "outputs/s/report.html"
    wait_until(lambda: page.exists() and "1 finished" in page.read_text())
    assert 'http-equiv="refresh"' in page.read_text()
    said = berth("status").stdout
    assert "seed=1" in said and "seed=2" not in said and "Not shown: 1 finished" in said
    (berth.cwd / "go").touch()
    finish(watcher)
    assert "2 finished" in page.read_text() and "refresh" not in page.read_text()
    berth("resume", "latest", "name=paid", "tags=done")
    listed = json.loads(berth("ls", "--tag", "done", "--json").stdout)
    assert [run["name"] for run in listed] == ["paid", "paid"]


def test_help_names_the_program_as_it_was_typed(berth):
    assert "python -m app ls" in berth("--help").stdout
    code = "import sys; from berth.cli import main; sys.argv[0] = '/bin/berth'; main()"
    said = berth.python(code, "--help")
    assert "berth ls" in said and "python -m" not in said
