"""The learner's threads follow from the size of its work, in scripts and in runs."""

import json

import pytest
import stable_baselines3 as sb3

from berth.devices.host import usable_cores
from berth.sb3.threads import useful_threads
from tests.running import cut_short, finish, weights

needs_cores = pytest.mark.skipif(usable_cores() < 2, reason="one core leaves no choice")
WIDE = ("policy.net_arch=[256,256]", "vecenv.n_envs=32", "algo.n_steps=32", "algo.batch_size=1024")
SCRIPT = """
import json, threading, torch
from berth import PPO

def seen(width, chosen=None):
    if chosen:
        torch.set_num_threads(chosen)
    kwargs = {"net_arch": [width, width], "ortho_init": False}
    model = PPO("MlpPolicy", "CartPole-v1", n_steps=64, n_epochs=1, policy_kwargs=kwargs)
    inside = []
    def look(*_):
        inside[:] = torch.get_num_threads(), threading.active_count()
        return True
    model.learn(1, look)
    return [*inside, torch.get_num_threads(), threading.active_count()]

print(json.dumps([torch.get_num_threads(), seen(64), seen(1024), seen(64, 1), seen(64, 13)]))
"""


def test_only_large_products_are_shared():
    sac = sb3.SAC("MlpPolicy", "Pendulum-v1", buffer_size=1, device="cpu")
    assert useful_threads(sac, 64) == 1
    sac.batch_size = 2048
    assert (useful_threads(sac, 64), useful_threads(sac, 2)) == (4, 2)


@pytest.mark.slow
def test_a_convolution_counts_once_for_each_place():
    pytest.importorskip("ale_py")
    from stable_baselines3.common.env_util import make_atari_env

    model = sb3.A2C("CnnPolicy", make_atari_env("ale_py:ALE/Pong-v5"), device="cpu")
    assert useful_threads(model, 64) == 1
    model.n_steps = 30
    assert useful_threads(model, 64) == 3


@needs_cores
def test_a_script_has_the_threads_only_within_learn_and_keeps_its_own_choice(berth):
    del berth.env["OMP_WAIT_POLICY"]
    said = finish(berth.start(program=["-c", SCRIPT])).stdout
    default, small, large, one, odd = json.loads(said)
    assert small == [1, 1, default, 1]
    assert large == [2, 2, default, 1]  # with the thread that keeps OpenMP's from spinning
    assert one == [1, 1, 1, 1]
    assert odd == [13, 2, 13, 1]


@needs_cores
def test_a_run_takes_threads_for_its_model_and_resumes_on_them(berth):
    berth.train(*WIDE, "total_timesteps=2048", "checkpoint.every=1024")
    learner = berth.read("plan.json")["processes"][0]
    assert learner["planned"]["threads"] == learner["observed"]["threads"] == 2
    copy = cut_short(berth.out, berth.cwd / "copy", 1)
    assert "Resuming exactly" in berth("resume", copy).stdout
    assert weights(copy) == weights(berth.out)


def test_a_small_network_of_the_users_gets_one(berth):
    berth.train("policy.class=my_algos.Tinted", "policy.kwargs.tint=1")
    assert berth.read("plan.json")["processes"][0]["observed"]["threads"] == 1
