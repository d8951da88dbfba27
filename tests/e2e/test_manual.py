import csv
import json
import re

import pytest

from tests.manual import commands
from tests.running import ROOT, SHORT, finish

# The script must need nothing but what it imports itself.
ALONE = (
    "import runpy, sys; sys.modules.update(dict.fromkeys(['berth', 'torch', 'stable_baselines3']));"
    "sys.argv.pop(0); runpy.run_path(sys.argv[0])"
)


def test_the_first_steps_lead_from_an_env_to_a_figure(berth):
    train, sweep, ls, report = (words[1:] for words in commands("first-steps.md", berth.cwd))
    short = ("total_timesteps=128", "algo.n_steps=16", "eval.every=64", "eval.episodes=1")
    berth(*train, *short)
    assert list(berth.cwd.glob("outputs/**/model.zip"))
    berth(*sweep, *short)
    listed = berth(*ls).stdout
    assert all(f"corridor/{job}" in listed for job in range(6))
    berth(*report)
    figures = berth.cwd / "figures"
    [curves] = figures.glob("curves-*.pdf")
    assert curves.read_bytes().startswith(b"%PDF")
    assert all("a2c" in (figures / name).read_text() for name in ("report.html", "table.tex"))


@pytest.mark.parametrize(
    ("page", "section"), [("your-own-env.md", None), ("configuration.md", "Coming from RL Zoo")]
)
def test_its_commands_run(berth, page, section):
    """Cut short, and with the swarm's tensors on the CPU; tests/gpu has it as it is."""
    commands("first-steps.md", berth.cwd)  # for its corridor.py
    for program, *words in commands(page, berth.cwd, section):
        assert program == "berth"
        more = ["eval.episodes=1", "eval.max_steps=10"]
        if words[0] != "evaluate":
            more += ["total_timesteps=100", *["algo.n_steps=16"] * ("algo=" not in " ".join(words))]
        if "env=swarm:Swarm-v0" in words:
            berth.on_node()
            more.append("env.kwargs.device=cpu")
        assert "Traceback" not in berth(*words, *more).stderr


def test_from_a_sweep_to_a_deployed_policy(berth):
    sweep, report, *rest = commands("models.md", berth.cwd)
    berth(*sweep[1:])
    said = berth(*report[1:]).stdout
    [winner] = re.findall(r"The best run is (outputs/lr/\d)", said)
    rows = list(csv.DictReader((berth.cwd / "outputs/lr/report.csv").open()))
    assert [row["row"] for row in rows] == ["group", "run", "run", "run"] * 2
    assert rows[0]["settings"] == "algo.learning_rate=0.001"
    film, score, export, play = ([w.replace("outputs/lr/3", winner) for w in c[1:]] for c in rest)
    assert "videos/last.mp4" in berth(*film).stdout
    assert (berth.cwd / winner / "videos/last.mp4").read_bytes()[4:8] == b"ftyp"
    (berth.cwd / score[-1]).write_text(berth(*score[:-2]).stdout)
    berth(*export)
    played = finish(berth.start(*play, program=["-c", ALONE])).stdout
    returns = json.loads((berth.cwd / "scores.json").read_text())["returns"]
    assert list(map(float, played.split())) == returns
    best = json.loads((berth.cwd / winner / "run.json").read_text())["eval_return"]
    assert best == pytest.approx(max(float(row["return"]) for row in rows[1:4]))


def test_a_day_on_a_shared_node(berth):
    berth.on_node(gpus=2)
    said = []
    for _, *words in commands("sweeps.md", berth.cwd, "A day on a shared node"):
        said.append(berth(*words, *[*SHORT, "device.learner=cpu"] * ("--detach" in words)).stdout)
    assert "preemptible" in said[2] and "3 finished" in said[-2] and "3 finished run" in said[-1]


def test_every_link_leads_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            titles = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor else []
            anchors = [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
            assert not anchor or anchor in anchors, (page, anchor)


def test_finding_repeating_and_branching(berth):
    said = []
    for _, *words in commands("branching.md", berth.cwd):
        short = ["eval.episodes=1", "eval.max_steps=10"] * ("=" in words[0])
        said.append(berth(*words, *short).stdout)
    _, again, _, _, diff, listing, scheduled = said
    assert "bit for bit" in again and "algo.learning_rate" in diff
    assert len(listing.splitlines()) == 6 and "(fork of base at 2,048)" in listing
    assert "Going on from 1,024 steps with algo.learning_rate=0.0001" in scheduled


def test_tuning(berth):
    few = {"optuna": ["n_trials=1"], "pbt": ["population=2", "every=32"]}
    for _, *words in commands("tuning.md", berth.cwd):
        if words[0] == "-m":
            words += [f"hydra.sweeper.{key}" for key in few[words[1].partition("=")[2]]]
            words += [*(o for o in SHORT if "n_epochs" not in o), "callbacks=[self_play.SelfPlay]"]
        assert "Traceback" not in berth(*words).stderr
