"""Pooling, methods and a paper's files, on run folders that are written here."""

import csv
import io
import itertools
import shutil
import subprocess

import pytest

from berth.errors import RequestError
from berth.reports.figures import figures
from berth.reports.latex import aggregate_table, scores_table
from berth.reports.page import as_html
from berth.reports.scoring import Scoring
from berth.reports.tables import curves_as_csv, for_terminal
from tests.reports.written_runs import POLE, SWING, groups

RATE = "algo.learning_rate"


def methods(report):
    return {each["label"]: each["missing"] for each in report.as_json()["aggregate"]}


def test_a_seed_in_two_folders_counts_once(runs):
    runs(POLE, [1, 2])
    runs(POLE, [20, 3], seed=1, changes={"device.spec": "cpu"})
    report = runs.report()
    assert groups(report) == {"ppo": [1, 2, 3]}
    assert "left out: run 2." in report.notices[0]


def test_other_code_and_envpool_are_kept_apart_unless_merged(runs):
    runs(POLE, [5], code_hash="a" * 16, git_commit="1" * 40, git_dirty=False)
    runs(POLE, [6], seed=1, git_commit="1" * 40)  # of the first release, which had no hash
    runs(POLE, [4], seed=2, code_hash="b" * 16, git_commit="1" * 40, git_dirty=True)
    runs(POLE, [3], seed=3, git_commit="2" * 40)
    runs(POLE, [2], seed=4, code_history=[{"code_hash": "a" * 16}, {"code_hash": "b" * 16}])
    runs(POLE, [1], seed=5, code_hash="a" * 16, changes={"vecenv.name": "envpool"})
    assert groups(runs.report()) == {
        "code=aaaaaaaa  envs=Gymnasium": [5, 6],
        "code=bbbbbbbb  envs=Gymnasium": [4],
        "code=commit-22222222  envs=Gymnasium": [3],
        "code=aaaaaaaa+bbbbbbbb  envs=Gymnasium": [2],
        "code=aaaaaaaa  envs=EnvPool": [1],
    }
    assert groups(runs.report(merge=True)) == {"ppo": [5, 6, 4, 3, 2, 1]}


def test_presets_do_not_split_a_method_and_a_missing_env_is_shown(runs, tmp_path):
    runs(POLE, [100, 200, 300, 400]), runs(SWING, [-900, -700, -500, -300])
    runs(POLE, [0, 0, 100, 100], "a2c"), runs(SWING, [-1000] * 4, "a2c")
    runs(POLE, [500], "dqn")
    (baselines := tmp_path / "b.csv").write_text(f"env,low,high\n{POLE},0,200\n{SWING},-1000,0")
    report = runs.report(baselines=baselines)
    assert methods(report) == {"ppo": [], "a2c": [], "dqn": [SWING]}
    ppo, _, dqn = report.as_json()["aggregate"]
    # The scores are 0.5, 1, 1.5, 2 and 0.1, 0.3, 0.5, 0.7.
    figures = [ppo[key] for key in ("iqm", "mean", "median", "optimality_gap")]
    assert figures == pytest.approx([0.675, 0.825, 0.825, 0.3625])
    assert ppo["interval"][0] < 0.675 < ppo["interval"][1] and dqn["iqm"] is None
    assert report.as_json()["efficiency"][0]["iqm"][-1] == pytest.approx(0.675)
    assert report.as_json()["improvement"][0]["probability"] == pytest.approx((15 / 16 + 1) / 2)
    for shown in (for_terminal(report), as_html("", report)):
        assert f"lacks {SWING}" in shown and "baselines in b.csv" in shown
    assert runs.report().aggregate.ranges == {POLE: (0, 500), SWING: (-1000, -300)}
    assert runs.report().as_json() == runs.report().as_json()


def test_a_typed_value_that_is_one_envs_preset(runs):
    """Pendulum's preset has a rate of 0.001, and CartPole's another."""
    for env, rate in itertools.product([POLE, SWING], [1e-3, 1e-4]):
        runs(env, [rate], changes={RATE: rate})
    assert methods(runs.report()) == {f"{RATE}=0.001": [], f"{RATE}=0.0001": []}
    runs(POLE, [0])
    for env in (POLE, SWING):
        runs(env, [0], preset="none")
    labels = (f"{RATE}=0.001", f"{RATE}=0.0001", "ppo", "preset=none")
    assert methods(runs.report()) == {label: [] for label in labels}


def test_a_key_that_was_typed_for_each_env(runs):
    runs(POLE, [1], changes={"total_timesteps": 1, "env.kwargs.size": 3})
    runs(SWING, [1], changes={"total_timesteps": 2})
    assert methods(runs.report()) == {"total_timesteps=1": [SWING], "total_timesteps=2": [POLE]}
    assert methods(runs.report(per_env=["total_timesteps"])) == {"ppo": []}


def test_any_metric_last_or_best(runs):
    runs(POLE, [1, 3]), runs(POLE, [4], "a2c")

    def ranked(*scoring):
        [section] = runs.report(Scoring(*scoring)).sections
        return [(g.label, g.iqm, g.success_rate) for g in section.groups]

    assert ranked() == [("a2c", 4, 0.75), ("ppo", 2, 0.75)]
    assert ranked(None, "best") == [("a2c", 8, 0.5), ("ppo", 4, 0.5)]
    assert ranked("cost") == [("ppo", 8, 0.75), ("a2c", 6, 0.75)]
    assert ranked("cost", "best", True) == [("a2c", 2, 0.5), ("ppo", 6, 0.5)]
    with pytest.raises(RequestError, match="Did you mean eval/success_rate"):
        ranked("success_rate")
    with pytest.raises(RequestError, match="berth evaluate"):
        ranked(None, "unseen")


LABELS = {"ppo": r"_a_b 100% R&D $x$ #1 \input{x}", "a2c": "[λ=0.9]--~^<é>", SWING: "=Pend_ulum"}


@pytest.fixture
def paper(runs):
    for env, algo in itertools.product([POLE, SWING], ["ppo", "a2c"]):
        runs(env, [1000, 2000, 4000] if algo == "ppo" else [-1, 2, 3], algo)
    with pytest.raises(RequestError, match=r"nothing is called 'PPO'\. Did you mean ppo"):
        runs.report(labels={"PPO": ""})
    with pytest.raises(RequestError, match="two methods would be called 'a2c'"):
        runs.report(labels={"ppo": "a2c"})
    return runs.report(labels=LABELS)


@pytest.mark.slow
def test_the_figures_repeat_and_the_curves_are_tidy(paper):
    drawn = figures(paper)
    kinds = {"aggregate", "profiles", "efficiency", "improvement"}
    kinds |= {f"{kind}-{env}" for kind in ("curves", "success") for env in (POLE, SWING)}
    assert set(drawn) == {f"{kind}.pdf" for kind in kinds} and drawn == figures(paper)
    assert not any(
        b"/Image" in pdf.replace(b"/ImageB /ImageC /ImageI", b"") for pdf in drawn.values()
    )
    rows = list(csv.DictReader(io.StringIO(curves_as_csv(paper))))
    assert len(rows) == 12 * 2 * 3
    assert list(rows[1].values()) == [
        POLE,
        LABELS["ppo"],
        "0",
        "0",
        "eval/mean_reward",
        "200",
        "20.0",
        "2000.0",
    ]


@pytest.mark.slow
@pytest.mark.skipif(
    not shutil.which("pdflatex") or not shutil.which("pdftotext"), reason="no LaTeX"
)
def test_the_tables_compile_and_text_stays_text(paper, tmp_path):
    body = f"{scores_table(paper)}\n\n{aggregate_table(paper)}"
    source = rf"\documentclass{{article}}\begin{{document}}\tiny {body}\end{{document}}"
    (tmp_path / "paper.tex").write_text(source)
    command = ["pdflatex", "-halt-on-error", "-no-shell-escape", "paper.tex"]
    subprocess.run(command, cwd=tmp_path, check=True, stdin=subprocess.DEVNULL)
    text = subprocess.check_output(["pdftotext", "paper.pdf", "-"], cwd=tmp_path, text=True)
    assert all(part in text for part in ("100% R&D $x$ #1", "input{x}", "λ=0.9]--", "2,333"))
