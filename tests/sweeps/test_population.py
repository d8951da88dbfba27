import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from berth.hydra_adapter.searches import parse_space
from berth.stored.folder import read_record
from berth.stored.journal import read_jobs
from berth.sweeps.generations import Generations, Member, PopulationSettings, Result
from tests.running import SHORT, assert_all_end, metrics, wait_until, weights

PBT = ("-m", "hydra/sweeper=pbt", *SHORT, "hydra.sweep.dir=pbt", "hydra.sweeper.every=32")
DIAL = ("env=my_branches:Dial", "vecenv=dummy", "device.learner=cpu")


def events(berth):
    path = berth.cwd / "pbt/sweep.jsonl"
    return list(map(json.loads, path.read_text().splitlines()[1:])) if path.exists() else []


def test_it_survives_kills_on_fewer_cards_and_one_run_replays_the_winner(berth):
    node = berth.on_node(gpus=2)
    (berth.cwd / "kill").touch()
    space = ("env.kwargs.pay=interval(1,2)", "algo.learning_rate=tag(log,interval(1e-4,1e-2))")
    score = ("eval.metric=info/cost", "eval.lower_is_better=true", "hydra.sweeper.population=3")
    killing = "callbacks=[{my_branches.Killed: {at: 40}}]"
    launcher = berth.start(*PBT, *DIAL, *space, *score, killing, "total_timesteps=96", "name=p")
    wait_until(lambda: sum(event["status"] == "running" for event in events(berth)) >= 7)
    launcher.kill()
    for pids in node.contexts().values():
        assert_all_end(pids)
    said = (berth.cwd / "pbt/output.log").read_text()
    assert "goes on from its last checkpoint" in said
    said += berth("resume", "pbt").stdout

    runs = json.loads(berth("ls", "pbt", "--json").stdout)
    assert [(run["status"], run["timesteps"], run["name"]) for run in runs] == [
        ("finished", 96, "p")
    ] * 3
    assert " copies member " in said and not list((berth.cwd / "pbt/generations").iterdir())
    state = Generations.read(berth.cwd / "pbt")
    for member in state.members:
        rows = metrics(berth.cwd / f"pbt/{member.number}")
        scores = [row for row in rows if "eval/score" in row]
        rates = [row["train/learning_rate"] for row in rows if "train/learning_rate" in row]
        assert [row["timesteps"] for row in scores] == [32, 64, 96]
        assert scores[-1]["eval/score"] == member.chosen["++env.kwargs.pay"]
        assert rates[-1] == member.chosen["algo.learning_rate"]
    best = min(runs, key=lambda run: (run["eval_score"], run["path"]))
    assert f"The best member is {best['path'][-1]}" in said
    berth("experiment=pbt/best.yaml", "device=cpu", "hydra.run.dir=run")
    assert weights(berth.out) == weights(berth.cwd / best["path"])


def test_a_member_that_fails_copies_another_and_one_that_is_stopped_waits(berth):
    berth.on_node(gpus=1)
    space = ("env.kwargs.pay=choice(1,2,9)", "env.kwargs.breaks_above=5", "total_timesteps=64")
    rules = ("hydra.sweeper.population=3", "hydra.sweeper.seed=1", "hydra.sweeper.resample=0")
    launcher = berth.start(*PBT, *DIAL, *space, *rules)
    wait_until(lambda: any(event.get("gpus") == [] for event in events(berth)))
    berth("stop", "pbt/0")
    launcher.communicate(timeout=300)
    assert launcher.returncode == 1
    assert [job["status"] for job in read_jobs(berth.cwd / "pbt")] == [
        "stopped",
        "finished",
        "finished",
    ]
    assert "failed" in [event["status"] for event in events(berth) if event["job"] == 1]
    assert read_record(berth.cwd / "pbt/1")["parent"]["timesteps"] == 32
    berth("resume", "pbt")
    assert read_record(berth.cwd / "pbt/0")["timesteps"] == 64


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (["policy.net_arch=choice([8],[16])"], "policy.net_arch cannot change"),
        (["algo.n_steps=choice(16,64)"], "less than one rollout"),
        (["total_timesteps=64,128"], "cannot vary total_timesteps"),
    ],
)
def test_what_members_could_not_copy_is_refused(berth, overrides, cause):
    assert cause in berth(*PBT, *overrides, code=2).stderr
    assert not (berth.cwd / "pbt").exists()


SPACE = [
    "algo.learning_rate=tag(log,interval(1e-5,1e-2))",
    "algo.gamma=interval(0.9,0.9999)",
    "algo.gae_lambda=interval(0.8,1)",
    "algo.ent_coef=interval(0,0.1)",
    "env.kwargs.tilt=interval(-2,-1)",
    "algo.n_epochs=int(interval(1,3))",
    "algo.batch_size=range(32,257,32)",
    "algo.clip_range=choice(0.1,0.2,0.3)",
]


@given(st.integers(), st.sampled_from([0, 0.25]))
def test_values_stay_in_their_bounds_and_never_stick(seed, resample):
    space, generator = parse_space(SPACE), random.Random(seed)
    path = [space.drawn(generator)]
    for _ in range(60):
        path.append(space.perturbed(path[-1], resample, generator))
    for key, distribution in space.searched.items():
        values = [chosen[key] for chosen in path]
        assert all(distribution._contains(distribution.to_internal_repr(v)) for v in values)
        assert len(set(values[20:])) > 1 and len(set(map(type, values))) == 1


@given(st.lists(st.none() | st.integers(0, 3), min_size=2, max_size=12), st.sampled_from([1, -1]))
def test_only_the_worst_copy_and_only_from_better_ones_that_are_still_kept(scores, sign):
    settings = PopulationSettings(len(scores), 1, 0.25, 0.25, 0, None)
    members = [Member(number, {}) for number in range(len(scores))]
    state = Generations(settings, [], {}, {}, sign, members)
    for number, score in enumerate(scores):
        state.note(Result(number, 1, score, is_kept=score is not None))
        for result in state.unneeded(1):
            result.is_kept = False
    merits = [-9 if score is None else sign * score for score in scores]
    count = settings.share_of(len(scores))
    donors = [state.donor_for(member, random.Random(0)) for member in members]
    for own, donor in zip(merits, donors, strict=True):
        if donor:
            assert donor.is_kept and own < merits[donor.member] >= sorted(merits)[-count]
            assert own == -9 or own <= sorted(merits)[count - 1]
    assert any(donors) == (len(set(merits)) > 1)
