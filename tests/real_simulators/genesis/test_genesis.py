"""Genesis on the CPU. The first test compiles kernels for minutes."""

import shutil
import sys
from pathlib import Path

import pytest

from berth.simulators.tasks import make_task
from tests.real_simulators.runs import from_the_manual, logged, stopped_and_resumed
from tests.simulators import contracts

TASK = Path(__file__).parent / "task"


def test_a_task_learns_and_is_stopped_resumed_and_evaluated(berth):
    shutil.copytree(TASK, berth.cwd, dirs_exist_ok=True)
    task = [word.replace("go2", "puck") for word in from_the_manual(berth, "genesis/go2")]
    sizes = ("vecenv.n_envs=64", "policy.net_arch=[64,64]", "eval.every=3072")
    stopped_and_resumed(berth, *task, *sizes, "env.kwargs.reward_cfg.nearness=2.0", more=46080)
    names = [process["name"] for process in berth.read("plan.json")["processes"]]
    assert names == ["learner", "eval worker"]
    distances = logged(berth, "env/distance")
    assert distances[-1] < distances[0] / 4
    assert logged(berth, "eval/mean_reward")[-1] > 45  # of 80; standing still has about 22


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("env=genesis/pack", "needs pack_env.py and pack_train.py"),
        ("env=genesis/puck env.kwargs.env_cfg.forse=1", "Did you mean force"),
    ],
)
def test_a_wrong_name_is_refused(berth, overrides, message):
    shutil.copytree(TASK, berth.cwd, dirs_exist_ok=True)
    assert message in berth(*overrides.split(), "vecenv.n_envs=2", code=2).stderr


class TestGenesis(contracts.RslRls):
    @pytest.fixture(scope="class")
    @classmethod
    def env(cls):
        sys.path.insert(0, str(TASK))
        yield make_task("genesis/puck", 4, 0, {})
        sys.path.remove(str(TASK))
