import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3.common.running_mean_std import RunningMeanStd

from berth.config.resume_overrides import with_resume_overrides
from berth.config.rules import checked_config
from berth.devices.allocation import request_devices
from berth.errors import RequestError
from berth.hydra_adapter.overrides import parse_overrides
from berth.process.launch import Launch
from berth.sweeps.executors.slurm import _times
from berth.training.pooled_progress import _change, _changed
from tests.making import cards, config, node, plan_for
from tests.simgpu import card

WORKERS = ("vecenv=subproc", "vecenv.n_envs=8", "vecenv.workers=4")


def processes(*overrides, **changes):
    plan = plan_for(config(*overrides), node(**changes))
    return plan.as_json(plan.expected)["processes"]


@pytest.mark.parametrize(
    "typed",
    [
        "device=[cuda:3,cuda:1]",
        "device=[3, 1]",
        "device=['cuda:3','CUDA:1']",
        f"device=[{card(3)},1]",
        "device.spec=[3,1]",
    ],
)
def test_each_rank_and_its_workers_see_one_card(typed):
    found = processes(typed, *WORKERS)
    assert [(p["role"], p["planned"]["mask"]) for p in found[:2]] == [
        ("learner", card(3)),
        ("learner", card(1)),
    ]
    workers = [(p["planned"]["mask"], p["planned"]["envs"]) for p in found if p["role"] == "env"]
    assert workers == [(card(3), [0, 1]), (card(3), [2, 3]), (card(1), [4, 5]), (card(1), [6, 7])]
    assert [p["rank"] for p in found if p["role"] == "eval"] == [0]


def test_an_experiment_file_may_list_the_cards(tmp_path):
    (tmp_path / "two.yaml").write_text("device: [1, cuda:3]\n")
    assert config(f"experiment={tmp_path}/two.yaml").device.spec == "[cuda:1,cuda:3]"


@given(st.sampled_from([2, 4]), st.integers(1, 5), st.integers(1, 16), st.integers(4, 6))
def test_ranks_share_out_the_envs_the_cores_and_the_cards(count, share, cores, gpus):
    overrides = f"device.count={count}", f"vecenv.n_envs={count * share}", "vecenv=subproc"
    found = processes("device=cuda", *overrides, gpus=cards(gpus), cores=cores)
    masks = [p["planned"]["mask"] for p in found if p["role"] == "learner"]
    workers = [p for p in found if p["role"] == "env"]
    assert len(set(masks)) == count
    assert all(p["planned"]["mask"] == masks[p["rank"]] for p in found)
    assert [env for p in workers for env in p["planned"]["envs"]] == list(range(count * share))
    assert len(workers) <= max(cores, count)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("device=[0,1] vecenv.n_envs=3", "vecenv.n_envs=3 is a total"),
        ("device=[0,1,2] vecenv.n_envs=3", "algo.batch_size=256 is a total"),
        ("device=[0,0]", "names a GPU twice"),
        ("device=[0,9]", "no such GPU"),
        ("device=[cpu,cpu]", "device.count=2"),
        ("device=[]", "GPUs by number"),
        ("device=[0,1] device.count=4", "has 2 GPUs"),
        ("device=cuda:1 device.count=2", "is one GPU"),
        ("device=cuda device.count=8", "is allowed 4"),
        ("device=[0,1] device.envs=cuda:2", "each rank has a GPU of its own"),
        ("device.count=0", "a whole number"),
        ("device.collectives=mpi", "auto or nccl or gloo"),
        ("device=[0,1] algo=trpo vecenv.n_envs=2", "Train algo=trpo on one device"),
        ("device=[0,1] engine=sb3", "Train engine=sb3 on one device"),
        ("device=[0,1] algo=custom algo.class=a.B vecenv.n_envs=2", "algo=custom"),
    ],
)
def test_what_ranks_cannot_do_is_refused_in_the_plan(overrides, message):
    with pytest.raises(RequestError, match=message):
        processes(*overrides.split())


def test_a_launched_rank_asks_only_for_its_own_card():
    here = node(launch=Launch(3, 4, 1, 2, "localhost", 1))
    settings = config("device=[0,2]", "device.count=4")
    assert [gpu.uuid for gpu in request_devices(settings, here).needs.named] == [card(2)]
    assert plan_for(settings, here).rank.first_env == 6


@pytest.mark.parametrize(
    ("first", "then", "spec", "ranks"),
    [
        ("device=[0,1]", "device=cuda:2", "cuda:2", 1),
        ("device=[0,1]", "device=cpu", "cpu", 1),
        ("device=[0,1]", "device.count=4", "cuda", 4),
        ("device=cuda device.count=2", "device=[0,1,2,3]", "[cuda:0,cuda:1,cuda:2,cuda:3]", 4),
        ("device=cuda device.count=2", "device=cpu", "cpu", 2),
    ],
)
def test_a_resume_may_move_the_ranks(first, then, spec, ranks):
    stored = config(*first.split()).written
    moved = checked_config(with_resume_overrides(stored, parse_overrides([then]))).device
    assert (moved.spec, moved.ranks) == (spec, ranks)


@pytest.mark.parametrize(
    ("gres", "asked"),
    [
        ("gpu", "gpu:2"),
        ("gpu:1", "gpu:2"),
        ("gpu:a100", "gpu:a100:2"),
        ("gpu:a100:1,tmp:9", "gpu:a100:2,tmp:9"),
    ],
)
def test_slurm_is_asked_for_each_rank_s_gpu(gres, asked):
    assert _times(gres, 2) == asked


@given(st.integers(0, 1000), st.integers(1, 5))
def test_pooled_moments_are_those_of_all_the_samples(seed, count):
    def rows(moments):
        return np.array(np.broadcast_arrays(moments.count, moments.mean, moments.var))

    chance, whole = np.random.default_rng(seed), RunningMeanStd(shape=(3,))
    for _ in range(3):
        base, changes = whole.copy(), []
        for rank in range(count):
            samples, own = chance.normal(1000 * rank, 1 + rank, (7, 3)), base.copy()
            own.update(samples)
            whole.update(samples)
            changes.append(_change(rows(base), rows(own)))
        np.testing.assert_allclose(_changed(rows(base), sum(changes)), rows(whole), rtol=1e-7)
