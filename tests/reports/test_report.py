import csv
import json
import os
import shutil

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By

from berth.stored.journal import append_event
from berth.stored.lock import locked
from tests.running import ROOT, metrics

MARKUP = "<img src=x onerror=document.title='ran'>"
FORMULA = '=HYPERLINK("x")'


def make_run(folder, seed, score, status="finished", note="plain", env="CartPole-v1", **more):
    """The fixture's run, as if it had gone otherwise."""
    shutil.copytree(
        ROOT / "tests/fixtures/format-1", folder, ignore=shutil.ignore_patterns("*.zip")
    )
    stored = json.loads((folder / "checkpoints/config.json").read_text())
    stored["config"] |= {"seed": seed, "device": {"spec": f"cuda:{seed}"}}
    stored["config"]["env"] |= {"id": env, "kwargs": {"note": note}}
    (folder / "checkpoints/config.json").write_text(json.dumps(stored))
    times = {
        "from": f"2026-01-01T00:0{seed}:00+00:00",
        "until": f"2026-01-01T00:0{seed + 2}:00+00:00",
    }
    record = {"status": status, "eval_return": score, "timesteps": 300, **more}
    record["stays"] = [{"host": "node", "gpus": [f"GPU {seed % 2}"], **times}]
    (folder / "run.json").write_text(json.dumps(record))
    rows = [
        {
            "timesteps": 100 * n,
            "eval/mean_reward": score * n / 3,
            "time/fps": 50,
            "time/time_elapsed": 2 * n,
        }
        for n in (1, 2, 3)
    ]
    (folder / "metrics.jsonl").write_text(
        "\n".join(map(json.dumps, rows)) + '\n{"eval/mean_reward": 1'
    )


@pytest.fixture
def report(berth):
    top = berth.cwd / "runs & more"
    for seed, score in enumerate([1, 2, 3, 100]):
        make_run(top / f"a{seed}", seed, score, note=FORMULA)
    make_run(top / "+b0", 0, 10, note=MARKUP)
    make_run(top / "b1", 1, 999, "failed", MARKUP, error=f"Traceback\n{MARKUP}\x1b[2J")
    make_run(top / "other", 0, -5, env="Pendulum-v1")
    make_run(top / "sweep/0", 0, 50, "running")
    config = json.loads((top / "sweep/0/checkpoints/config.json").read_text())["config"]
    for job, status in enumerate(["running", "queued"]):
        append_event(top / "sweep", job, status=status, folder=str(job), config=config)
    with locked(top / "sweep"), locked(top / "sweep/0"):
        return top, berth("report", top, top / "a0").stdout


def test_the_ranking_in_the_terminal_and_the_csv(report):
    top, said = report
    assert "1 running, 1 queued" in said
    assert "\x1b" not in said
    rows = list(csv.DictReader((top / "report.csv").open()))
    groups = [row for row in rows if row["row"] == "group"]
    assert [(g["env"], g["rank"], g["iqm"], g["mean"], g["finished"]) for g in groups] == [
        ("CartPole-v1", "1", "2.5", "26.5", "4"),
        ("CartPole-v1", "2", "5.5", "5.5", "1"),  # 10, and the env's worst for its failed seed
        ("CartPole-v1", "", "", "", "0"),
        ("Pendulum-v1", "1", "-5.0", "-5.0", "1"),
    ]
    assert groups[1]["settings"] == f"env.kwargs.note={MARKUP}"
    assert groups[0]["env.kwargs.note"] == f"'{FORMULA}"
    runs = {row["run"]: row for row in rows if row["row"] == "run"}
    assert (len(runs), runs["'+b0"]["seconds"], runs["b1"]["status"]) == (9, "6.0", "failed")


def test_the_page_in_a_browser(report, tmp_path):
    if not (driver := shutil.which("chromedriver")):
        pytest.skip("it needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking "
    flags += f"disable-component-update disable-sync user-data-dir={tmp_path / 'browser'}"
    for flag in [
        *flags.split(),
        "host-resolver-rules=MAP * ~NOTFOUND",
        *["no-sandbox"] * (os.geteuid() == 0),
    ]:
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        browser.get((report[0] / "report.html").as_uri())

        def find(selector):
            return browser.find_elements(By.CSS_SELECTOR, selector)

        assert (browser.title, find("img"), browser.get_log("browser")) == (
            "runs & more, a0",
            [],
            [],
        )
        assert find(".ranking .label")[1].text == f"env.kwargs.note={MARKUP}"
        assert [cell.text for cell in find("td.failed")] == ["failed"]
        assert len(find(".timeline rect")) == 8
        assert all(band.rect["height"] > 20 for band in find("polygon"))
        assert (len(find("polygon")), len(find("polyline.unfinished"))) == (4, 2)
        assert find(".ranking .caveat")[0].text == "(1 of 2 failed)"
        webdriver.ActionChains(browser).move_to_element(find(".ranking tbody tr")[1]).perform()
        assert len(find("g.lit polyline")) == 2


def test_nothing_to_report(berth):
    assert "no runs under" in berth("report", ".", code=2).stderr


def test_a_run_with_no_evaluation_is_scored_by_its_training(berth):
    berth.train("eval.every=0")
    berth("report", "run")
    group, _ = csv.DictReader((berth.out / "report.csv").open())
    assert float(group["mean"]) == metrics(berth.out)[-1]["rollout/ep_rew_mean"]
