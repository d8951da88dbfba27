import json
import math
from types import SimpleNamespace

import pytest
from optuna.distributions import FloatDistribution

from berth.errors import BerthError
from berth.stored.folder import read_record
from berth.stored.journal import read_jobs
from berth.sweeps.search import SearchSettings, Trials, configure, open_study
from berth.sweeps.space import Space
from tests.running import SHORT, assert_all_end, wait_until, weights

SEARCH = ("-m", "hydra/sweeper=optuna", *SHORT, "hydra.sweep.dir=search")


def states(berth):
    exists = (berth.cwd / "search/sweep.jsonl").exists()
    return [job["status"] for job in read_jobs(berth.cwd / "search")] if exists else []


def trials(berth):
    return open_study(berth.cwd / "search").trials


def test_uneven_trials_fill_the_cards_are_pruned_and_survive_a_kill(berth):
    """Trial 0 holds its card throughout, so all the others must flow through the second one."""
    node = berth.on_node(gpus=2)
    space = (
        "env=my_tasks:Paying-v0",
        "env.kwargs.pay=interval(0,1)",
        "device.learner=cpu",
        "vecenv=dummy",
    )
    rules = ("hydra.sweeper.n_trials=6", "hydra.sweeper.n_startup_trials=1", "eval.every=32")
    search = berth.start(*SEARCH, *space, *rules, "total_timesteps=96", "checkpoint.every=32")
    wait_until(lambda: len(states(berth)) == 5)
    assert states(berth)[0] == "running"
    search.kill()
    assert_all_end([pid for pids in node.contexts().values() for pid in pids])
    events = list(map(json.loads, (berth.cwd / "search/sweep.jsonl").read_text().splitlines()))[1:]
    second = [e["status"] for e in events if e["job"] in (1, 2, 3)]
    assert second[0::3] + second[1::3] == ["queued"] * 3 + ["running"] * 3
    assert len({e["gpus"][0] for e in events if e["job"] and "gpus" in e}) == 1
    drawn = [trial.params for trial in trials(berth)]

    with (berth.cwd / "search/study.jsonl").open("a") as file:
        file.write('{"op_code": 5, "torn')
    (berth.cwd / "go").touch()
    said = berth("resume", "search").stdout
    found = trials(berth)
    assert [trial.params for trial in found[:5]] == drawn
    assert len({trial.params["++env.kwargs.pay"] for trial in found}) == 6
    assert {trial.state.name for trial in found} == {"COMPLETE", "PRUNED"}
    assert set(states(berth)) == {"finished", "pruned"}
    pruned = states(berth).index("pruned")
    assert read_record(berth.cwd / f"search/{pruned}")["timesteps"] < 96
    best = max(found, key=lambda trial: (trial.state.name == "COMPLETE", trial.value))
    assert f"The best is trial {best.number}" in said
    berth("experiment=search/best.yaml", "device=cpu", "hydra.run.dir=run")
    assert weights(berth.out) == weights(berth.cwd / f"search/{best.number}")


def test_a_trials_seeds_are_averaged_and_a_crashed_trial_fails(berth):
    space = ("env=my_envs:Faulty-v0", "env.kwargs.fault=choice(none,segfault)", "seed=5")
    berth(*SEARCH, *space, "hydra.sweeper.seeds=2", "hydra.sweeper.n_trials=3", code=1)
    found = trials(berth)
    outcomes = {(trial.params["++env.kwargs.fault"], trial.state.name) for trial in found}
    assert outcomes == {("none", "COMPLETE"), ("segfault", "FAIL")}
    good = next(trial for trial in found if trial.value)
    jobs = read_jobs(berth.cwd / "search")[2 * good.number :][:2]
    assert [job["config"]["seed"] for job in jobs] == [5, 6]
    scores = [read_record(berth.cwd / "search" / job["folder"])["eval_return"] for job in jobs]
    assert good.value == sum(scores) / 2
    assert "would change" in berth("resume", "search", "algo.gamma=0.1", code=2).stderr


@pytest.mark.parametrize("lost", [math.nan, math.inf, None])
def test_a_trial_is_not_scored_on_the_seeds_that_kept_a_finite_return(tmp_path, lost):
    returns = [900, lost, 1, 2]  # two seeds each of two trials, all of which have finished
    config = SimpleNamespace(total_timesteps=64, eval=SimpleNamespace(every=64))

    def make_job(number, overrides):
        (folder := tmp_path / str(number)).mkdir()
        record = {"status": "finished", "eval_return": returns[number]}
        (folder / "run.json").write_text(json.dumps(record))
        row = {"timesteps": 64, "eval/mean_reward": returns[number], "eval/capped_episodes": 1}
        (folder / "metrics.jsonl").write_text(json.dumps(row))
        return SimpleNamespace(folder=folder, task=SimpleNamespace(config=config), settled=True)

    said = []
    queue = SimpleNamespace(room=1, add=said.extend, display=SimpleNamespace(say=said.append))
    study = open_study(tmp_path)
    space = Space([], {"algo.gamma": FloatDistribution(0, 1)})
    search = Trials(
        study, SearchSettings(2, 2, "none", 1, 0, None), space, 0, tmp_path, make_job, []
    )
    search.feed(queue)
    assert [(t.state.name, t.value) for t in study.trials] == [("FAIL", None), ("COMPLETE", 1.5)]
    assert said == ["Trial 0 failed: a seed has no finite score."]
    assert "trial 1, with a return of 1.5 (cut episodes)" in search.summary()
    with pytest.raises(BerthError, match="NaN or infinite"):
        search.check_finished()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("algo.gamma=interval(0.9,1.1)", "algo.gamma=1.1"),
        ("algo.gama=interval(0,1)", "Did you mean algo.gamma"),
        ("algo.n_epochs=interval(3,20)", "int(interval("),
        ("seed=1,2", "hydra.sweeper.seeds"),
        ("algo.gamma=0.5,0.6 eval.every=0", "Set eval.every"),
    ],
)
def test_a_wrong_space_is_refused_before_any_trial(berth, overrides, message):
    assert message in berth(*SEARCH, *overrides.split(), code=2).stderr
    assert not (berth.cwd / "search").exists()


def test_a_resume_composes_from_the_submitted_file_and_the_winner_keeps_its_text(berth):
    experiment = berth.cwd / "mine.yaml"
    experiment.write_text("algo.gamma: 0.5\nenv: my_state:labelled\nenv.kwargs: {label: '1e3'}")
    space = ("experiment=mine.yaml", "algo.ent_coef=interval(0,0.1)", "vecenv=dummy")
    berth(*SEARCH, *space, "hydra.sweeper.n_trials=1")
    experiment.write_text(experiment.read_text().replace("0.5", "0.9"))
    berth("resume", "search", "hydra.sweeper.n_trials=2")
    assert [job["config"]["algo"]["gamma"] for job in read_jobs(berth.cwd / "search")] == [0.5] * 2
    shown = berth("--cfg", "job", "experiment=search/best.yaml").stdout
    assert "label: '1e3'" in shown


def test_hyperband_minimises_a_cost(berth):
    space = ("env=my_branches:Dial", "vecenv=dummy", "env.kwargs.pay=interval(0,1)")
    score = ("eval.metric=info/cost", "eval.lower_is_better=true", "eval.every=32")
    rules = ("hydra.sweeper.pruner=hyperband", "hydra.sweeper.n_trials=3")
    said = berth(*SEARCH, *space, *score, *rules).stdout
    complete = [trial for trial in trials(berth) if trial.state.name == "COMPLETE"]
    best = min(complete, key=lambda trial: trial.params["++env.kwargs.pay"])
    assert f"The best is trial {best.number}, with eval/info/cost of {best.value:.6g}" in said
    assert best.value == pytest.approx(best.params["++env.kwargs.pay"])


def test_hyperband_compares_trials_at_its_rungs_however_late_it_looks(tmp_path):
    study, settings = open_study(tmp_path), SearchSettings(40, 1, "hyperband", 99, 0, None)
    config = SimpleNamespace(total_timesteps=2700, eval=SimpleNamespace(every=100))
    configure(study, settings, [config])
    source = Trials(study, settings, Space([], {}), 0, tmp_path, None, [])
    verdicts = []
    for number in range(40):
        scores = [(step, step - number) for step in range(100, 1000 + 100 * (number % 7), 100)]
        evaluations = SimpleNamespace(new=scores.copy)
        trial = SimpleNamespace(asked=study.ask(), jobs=[], config=config, evaluations=evaluations)
        verdicts.append(source._is_poor(trial))
        study.tell(trial.asked, -number)
    rungs = [trial.system_attrs.get("completed_rung_0") for trial in study.trials]
    assert {value + n for n, value in enumerate(rungs) if value is not None} == {100, 300, 900}
    assert not verdicts[0] and sum(verdicts) > 20
