"""Failed seeds, runs that must not be pooled, last values, and cut episodes."""

import csv
import io
import json
import math
from pathlib import Path

import pytest

from berth.cli import status
from berth.config.spelling import as_seen, defining, flat
from berth.errors import RequestError
from berth.metric_names import CAPPED, EVAL_RETURN, TRAIN_RETURN
from berth.reports.latex import aggregate_table, scores_table
from berth.reports.page import as_html
from berth.reports.report import make_report
from berth.reports.scoring import STEPS, Scoring
from berth.reports.tables import as_csv, curves_as_csv, for_terminal
from berth.stored.evaluations import Evaluation, keep_evaluation
from berth.stored.journal import append_event
from berth.stored.metrics import last_evaluation
from berth.stored.run_status import find_runs_and_sweeps
from tests.reports.written_runs import POLE, SWING, config_of, groups


def evaluation(timesteps, score, capped=0, **more):
    return {"timesteps": timesteps, EVAL_RETURN: score, CAPPED: capped, **more}


def ranking(report):
    return [(group.label, group.iqm, group.note) for group in report.sections[0].groups]


def only_run(report):
    [section] = report.sections
    [group] = section.groups
    [run] = group.runs
    return run


def every_table(report):
    tables = [for_terminal(report), as_html("", report), json.dumps(report.as_json())]
    tables += [as_csv(report.sections), curves_as_csv(report)]
    return [*tables, scores_table(report), aggregate_table(report)]


def keep(folder, score, changes=(), time="1", code=None, **metrics):
    metrics[EVAL_RETURN] = score
    kept = Evaluation("last", None, 7, True, dict(changes), metrics, [score], time, code)
    keep_evaluation(folder, kept)


def test_a_failed_seed_counts_against_its_group_everywhere(runs):
    for env in (POLE, SWING):
        runs(env, [10, 20, 30, 40], "a2c")
        runs(env, [50, 50, 50])
    runs(POLE, [99], seed=3, status="failed", rows=[evaluation(100, 0), evaluation(200, 99)])
    report = runs.report()
    assert ranking(report) == [("a2c", 25, ""), ("ppo", 50, "1 of 4 failed")]
    ppo = report.sections[0].groups[1]
    assert (ppo.mean, ppo.success_rate) == (40, 0.75 * 3 / 4)
    assert ppo.curve(EVAL_RETURN, STEPS)[1, [0, -1]].tolist() == [0, 40]
    described = report.as_json()
    second = described["aggregate"][1]
    assert (second["label"], second["failed"], second["mean"]) == ("ppo", 1, (0.75 + 1) / 2)
    assert described["improvement"][0]["probability"] == (1 / 4 + 0) / 2
    assert described["profiles"][1]["share_above"][80] == (0.75 + 1) / 2
    for table in every_table(report):
        assert "1 of 4 failed" in table or "1 of 7 failed" in table


def test_a_failed_seed_is_no_better_than_the_baseline(runs, tmp_path):
    runs(POLE, [100]), runs(POLE, [100], seed=1, status="failed")
    assert runs.report().as_json()["aggregate"][0]["scores"] == {POLE: [1, 0]}
    (baselines := tmp_path / "b.csv").write_text(f"env,low,high\n{POLE},20,500")
    report = runs.report(baselines=baselines)
    assert groups(report) == {"ppo": [100, 20]}
    assert report.as_json()["efficiency"][0]["iqm"][-1] == pytest.approx(80 / 480 / 2)


def test_a_method_or_an_env_on_which_every_seed_failed_stays_in_the_tables(runs):
    runs(POLE, [5, 5], status="failed", rows=[])
    assert "2 of 2 failed" in scores_table(runs.report())
    runs(POLE, [1, 2], "a2c"), runs(SWING, [0], "a2c", status="failed")
    report = runs.report()
    assert ranking(report) == [("a2c", 1.5, ""), ("ppo", None, "2 of 2 failed")]
    assert SWING in scores_table(report) and "1 of 1 failed" in scores_table(report)
    assert all("ppo" in table for table in every_table(report) if "seconds,value" not in table)


@pytest.mark.parametrize(
    ("record", "note", "first"),
    [
        ({"status": "running"}, "1 of 2 failed", "a2c"),  # and no process holds it
        ({"eval_return": math.nan}, "1 of 2 failed", "a2c"),
        ({"eval_return": math.inf}, "1 of 2 failed", "a2c"),
        ({"eval_return": None, "rows": []}, "1 of 2 unscored", "a2c"),
        ({"status": "stopped"}, "1 of 2 unfinished", "ppo"),
    ],
)
def test_each_way_for_a_seed_to_have_no_score(runs, record, note, first):
    runs(POLE, [1, 2], "a2c"), runs(POLE, [9]), runs(POLE, [9], seed=1, **record)
    notes = {label: note for label, _, note in ranking(runs.report())}
    assert (next(iter(notes)), notes["ppo"]) == (first, note)


@pytest.mark.parametrize("state", ["failed", "pruned"])
def test_a_job_that_wrote_no_record_counts_against_its_group(runs, tmp_path, state):
    runs(POLE, [1], "a2c"), runs(POLE, [9])
    jobs = [("finished", 0, "a2c"), ("finished", 0, "ppo"), (state, 1, "ppo")]
    for job, (ending, seed, algo) in enumerate(jobs):
        config = config_of(POLE, seed, algo)
        append_event(tmp_path, job, status=ending, folder=str(job), config=config)
    for folders in ([tmp_path], [tmp_path / str(job) for job in range(3)]):
        notes = [note for _, _, note in ranking(make_report(folders, Scoring()))]
        assert notes == ["", f"1 of 2 {state}"]


def test_a_failure_counts_once_and_until_its_seed_has_a_score(runs):
    runs(POLE, [4, 8])
    for state in ("failed", "stopped", "failed"):
        runs(POLE, [0], seed=2, status=state)
    assert ranking(runs.report()) == [("ppo", pytest.approx(16 / 3), "1 of 3 failed")]
    runs(POLE, [9], seed=2)
    report = runs.report()
    assert ranking(report) == [("ppo", 7, "")] and "runs 2, 3, 4." in report.notices[0]


def test_a_failed_seed_stays_with_seeds_that_later_code_has_evaluated(runs):
    keep(runs(POLE, [1], "a2c", code_hash="a" * 16), 1, code="a" * 16)
    keep(runs(POLE, [9], code_hash="a" * 16), 9, code="b" * 16)
    runs(POLE, [0], seed=1, status="failed", code_hash="a" * 16)
    assert list(groups(runs.report(Scoring(which="unseen"))).values()) == [[1], [9, 1]]


def test_a_job_that_was_not_extended_is_not_pooled_with_one_that_was(runs):
    asked = {"total_timesteps": 1024}
    runs(POLE, [9], changes=asked, timesteps=1024, total_timesteps=1024)
    runs(POLE, [1], changes=asked, seed=1, timesteps=128, total_timesteps=128)
    for merge in (False, True):
        report = runs.report(merge=merge)
        assert groups(report) == {"total_timesteps=1024": [9], "total_timesteps=128": [1]}
        assert "run 1." in report.notices[0]


def test_runs_that_a_callback_ended_are_kept_apart_unless_merged(runs):
    asked = {"changes": {"total_timesteps": 1000}, "total_timesteps": 1000}
    runs(POLE, [8, 9], timesteps=1024, **asked), runs(SWING, [1, 2], timesteps=1024, **asked)
    runs(POLE, [7], seed=2, timesteps=70, **asked)
    report = runs.report()
    assert [label for label, _, _ in ranking(report)] == ["ppo", "trained=70"]
    missing = {each["label"]: each["missing"] for each in report.as_json()["aggregate"]}
    assert missing == {"ppo": [], "trained=70": [SWING]}
    assert ranking(runs.report(merge=True)) == [("ppo", 8, "")]


def test_runs_that_pass_their_total_by_part_of_an_episode_are_pooled(runs):
    changes = {"total_timesteps": 1000, "algo.train_freq": [1, "episode"]}
    for seed, timesteps in enumerate([1003, 1190]):
        runs(SWING, [seed], "td3", changes, seed, timesteps=timesteps, total_timesteps=1000)
    assert groups(runs.report()) == {"td3": [0, 1]}


ALIKE = [
    *(1, "1", True, "true", "True", None, "None", "null", "unset", "", " ", math.nan, "nan"),
    *({}, "{}", [], "[]", [1], "[1]", ["1"], (1,), {1: 2}, {"1": 2}, {"a.b": 2}, {"a": {"b": 2}}),
    *(2**53, 2**53 + 1, 0.10001, 0.10002, "a b", "a  b", "a\tb", "é", "e\u0301", "a", '"a"'),
    *(b"a", "b'a'", Path("a"), "\x1b", r"\x1b", "=a", "'=a"),
]


def test_arguments_that_differ_only_as_text_are_spelt_apart():
    given = [{}, *({"x": value} for value in ALIKE)]
    spelt = [defining(dict(flat({"env": {"kwargs": kwargs}}))) for kwargs in given]
    seen = {tuple((key, as_seen(value)) for key, value in each.items()) for each in spelt}
    assert len(seen) == len(given)
    assert defining({"algo.n_steps": "1e3"}) == defining({"algo.n_steps": 1000})
    assert defining({"init_from": "007"}) != defining({"init_from": "7"})


def test_such_groups_and_methods_have_labels_of_their_own(runs):
    values = {"true": True, '"true"': "true", "null": None, '"null"': "null", "1": 1, '"1"': "1"}
    for env in (POLE, SWING):
        runs(env, [0])
        for value in values.values():
            runs(env, [0], changes={"env.kwargs.x": value})
    report = runs.report()
    expected = {f"env.kwargs.x={text}" for text in values}
    assert set(groups(report)) == {"env.kwargs.x=unset", *expected}
    assert {result.method.label for result in report.aggregate.leading} == {"ppo", *expected}


@pytest.mark.parametrize(
    "labels",
    [{"ppo": "A B", "a2c": "A  B"}, {"dqn": "ppo"}, {POLE: "Task", SWING: "Task"}, {POLE: SWING}],
)
def test_a_label_cannot_give_two_things_one_name(runs, labels):
    runs(POLE, [1]), runs(SWING, [1], "a2c"), runs(POLE, [1], "dqn", status="stopped")
    runs(POLE, [1], "a2c"), runs(SWING, [1])
    with pytest.raises(RequestError, match="would be called"):
        runs.report(labels=labels)


def test_evaluations_whose_overrides_differ_only_as_text_are_not_compared(runs):
    keep(runs(POLE, [0]), 5, {"env.kwargs.x": 1})
    keep(runs(POLE, [0], seed=1), 6, {"env.kwargs.x": "1"}, time="2")
    assert groups(runs.report(Scoring(which="unseen"))) == {"ppo": [6]}


@pytest.mark.parametrize(
    ("metric", "last_rows", "score", "outcome"),
    [
        ("eval/info/x", [evaluation(300, 3, **{"eval/info/x": 7})], 7, "finished"),
        ("eval/info/x", [evaluation(300, 3, **{"eval/info/x": None})], None, "diverged"),
        ("eval/info/x", [evaluation(210, 3)], None, "unscored"),
        (None, [evaluation(300, None)], None, "diverged"),
        ("own", [{"timesteps": 250, TRAIN_RETURN: 1}], 2, "finished"),  # it is not due yet
        ("own", [{"timesteps": 300, TRAIN_RETURN: 1}], None, "unscored"),
        ("own", [{"timesteps": 300, "own": None}], None, "diverged"),
    ],
)
def test_a_last_value_is_the_runs_last_or_is_missing(runs, metric, last_rows, score, outcome):
    rows = []
    for n in (1, 2):
        rows.append({"timesteps": 100 * n, TRAIN_RETURN: n, "own": n})
        rows.append(evaluation(100 * n, n, **{"eval/info/x": n}))
    runs(POLE, [None], rows=[*rows, *last_rows], train_return=1)
    run = only_run(runs.report(Scoring(metric)))
    assert (run.score, run.outcome) == (score, outcome)


def test_a_success_rate_is_the_last_evaluations_or_is_missing(runs):
    earlier = evaluation(100, 1, **{"eval/success_rate": 1})
    runs(
        POLE, [2], rows=[earlier, {"timesteps": 200, "rollout/success_rate": 1}, evaluation(200, 2)]
    )
    runs(POLE, [3], seed=1)
    [group] = runs.report().sections[0].groups
    assert ([run.success_rate for run in group.runs], group.success_rate) == ([None, 0.75], None)


def test_an_evaluation_that_training_has_left_behind_is_no_score(runs, tmp_path):
    runs(POLE, [5], changes={"eval.every": 0}, rows=[evaluation(100, 5)], timesteps=900)
    assert only_run(runs.report()).outcome == "unscored"
    assert find_runs_and_sweeps(tmp_path)[0][0]["eval_return"] is None


def test_status_shows_a_nan_or_cut_return_for_what_it_is(runs, tmp_path, capsys, caplog):
    runs(POLE, [math.nan], rows=[evaluation(100, 77), evaluation(200, None)], train_return=77)
    runs(POLE, [5], rows=[evaluation(100, 5, capped=2)])
    caplog.set_level("INFO", "berth")
    status.main([str(tmp_path), "--all"])
    lines = caplog.messages[-1].splitlines()
    assert lines[1].endswith(" nan") and lines[2].endswith(" 5 (cut episodes)")
    capsys.readouterr()
    status.main([str(tmp_path), "--json"])
    listed = json.loads(capsys.readouterr().out)["runs"]
    assert [(run["eval_return"], run["capped_episodes"]) for run in listed] == [(None, 0), (5, 2)]


def test_the_last_evaluation_is_found_far_from_the_end_and_past_half_a_line(runs):
    last = evaluation(2, 5, long="x" * 100_000)
    folder = runs(POLE, [5], rows=[evaluation(1, 4), last, *[{"timesteps": 3}] * 9000])
    with (folder / "metrics.jsonl").open("a") as file:
        file.write('\n{"timesteps": 4, "eval/mean_reward": 6')
    assert last_evaluation(folder) == last


def test_a_score_with_cut_episodes_is_marked_wherever_it_is_shown(runs):
    folder = runs(POLE, [5], rows=[evaluation(100, 9), evaluation(200, 5, capped=3)], best_return=9)
    assert all("cut episodes" in table for table in every_table(runs.report()))
    points = csv.DictReader(io.StringIO(curves_as_csv(runs.report())))
    assert [point["capped_episodes"] for point in points] == ["0", "3"]
    best = runs.report(Scoring(which="best"))
    assert not any("cut episodes" in table for table in every_table(best))
    for capped in (0, 1):
        keep(folder, 7, **{CAPPED: capped})
        assert only_run(runs.report(Scoring(which="unseen"))).capped_episodes == capped
