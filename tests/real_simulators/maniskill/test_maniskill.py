"""ManiSkill on the CPU, where it has one env."""

import os
from pathlib import Path

import pytest

from berth.simulators.tasks import make_task
from tests.real_simulators.runs import from_the_manual, logged, stopped_and_resumed
from tests.simulators import contracts

# A Vulkan driver in software. It suffices for a task that draws nothing.
SWIFTSHADER = Path("/usr/lib/chromium/vk_swiftshader_icd.json")
if SWIFTSHADER.exists():
    os.environ.setdefault("VK_ICD_FILENAMES", str(SWIFTSHADER))

SIZES = ("vecenv.n_envs=1", "eval.episodes=2", "eval.every=120")
FUNCTION = ("env=sims:maniskill", "vecenv=native", "preset=rsl_rl")


@pytest.mark.parametrize("by", ["name", "function"])
def test_a_task_is_trained_stopped_resumed_and_evaluated(berth, by):
    task = from_the_manual(berth, "maniskill/PushCube-v1")
    if by == "function":
        task = [*FUNCTION, "env.kwargs.render_backend=none"]
    stopped_and_resumed(berth, *task, *SIZES, more=120)
    assert set(logged(berth, "env/episode_len")) == {50}
    assert logged(berth, "env/success_once") and logged(berth, "rollout/success_rate")
    assert logged(berth, "eval/success_rate")
    # Its own count of the first episode's return, and Berth's.
    assert logged(berth, "env/return")[0] == pytest.approx(
        logged(berth, "rollout/ep_rew_mean")[0], rel=1e-4
    )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("env=maniskill/PushCub-v1 vecenv.n_envs=1", "Did you mean PushCube-v1"),
        ("env=maniskill/PushCube-v1", "only one env on the CPU"),
    ],
)
def test_what_cannot_be_made_is_refused(berth, overrides, message):
    assert message in berth(*overrides.split(), code=2).stderr


def test_a_missing_vulkan_driver_is_named(berth):
    berth.env["VK_ICD_FILENAMES"] = str(berth.cwd / "none.json")
    assert "needs a Vulkan driver" in berth("env=maniskill/PushCube-v1", *SIZES, code=2).stderr


class TestManiSkill(contracts.ManiSkills):
    @pytest.fixture
    def env(self):
        env = make_task("maniskill/PushCube-v1", 1, 0, {"max_episode_steps": 7})
        yield env
        env.close()
