"""Envs that bend Gymnasium's API: their first results, their infos, and what reaches into them."""

import os
import pty
import re

import my_odd
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.logger import Logger

from berth.devices import diagnose as blame
from berth.envs import infos as infos_module
from berth.envs.failures import EnvFailed
from berth.envs.interface import Interface
from berth.envs.pool import start_pool
from berth.errors import RequestError
from berth.evaluation.episodes import EvaluationEnvs, summarise
from tests.making import build, config, exported, node, plan_for, saved_run, vec_env
from tests.running import SHORT, finish

TOY = ("env=my_odd:Toy-v0", "vecenv=dummy", "vecenv.n_envs=2", "algo.n_steps=8", "eval.episodes=2")
TOY += ("algo.batch_size=16", "algo.n_epochs=1")
WORKERS = ("vecenv=subproc", "vecenv.workers=1")
MASKER = "env.wrappers=[{sb3_contrib.common.wrappers.ActionMasker: {action_mask_fn: %s}}]"


def metrics(*overrides):
    """What training and an evaluation would log."""
    model, settings = build(*TOY, *overrides), config(*TOY, *overrides)
    model.set_logger(Logger(None, []))
    model.learn(16)
    with start_pool(settings, 2, training=False) as pool:
        found = summarise(
            EvaluationEnvs(settings, pool).play(
                model.policy, Interface().with_spaces(model.observation_space, model.action_space)
            )
        )
    successes = list(model.ep_success_buffer)
    return found | {"returns": [each["r"] for each in model.ep_info_buffer], "successes": successes}


@pytest.mark.parametrize(
    "override",
    [
        "env.kwargs.result=arrays",
        "env.kwargs.result=lists",
        "env.kwargs.result=late_array",
        "env.wrappers=[my_odd.ArrayRewards]",
    ],
)
def test_a_reward_or_flag_in_an_array_is_its_element(override):
    found = metrics(override)
    assert (found["returns"], found["eval/mean_reward"]) == ([2] * 4, 2)


@pytest.mark.filterwarnings("error")
def test_the_first_check_is_quiet_and_leaves_the_step_path():
    envs = vec_env(config(*TOY))
    envs.reset()
    assert "FirstResults" in str(envs.envs[0])
    envs.step(np.zeros(2, int))
    assert "FirstResults" not in str(envs.envs[0])


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("env=my_odd:OldReset-v0", "old Gym API: its reset does not take seed.*five values"),
        ("env=my_odd:BareReset-v0", "old Gym API: its reset returned one ndarray"),
        ("env.kwargs.result=four", "old Gym API: its step returned 4 values"),
        ("env.wrappers=[my_odd.OldWrapper]", "a wrapper of it seems to have the old Gym API"),
        ("env=my_odd:NoEnv-v0", "is a gymnasium.Env"),
        ("env=my_odd:Spaceless-v0", "Give it an observation_space"),
        ("env.kwargs.result=no_info", "NoneType for the info"),
        ("env.kwargs.result=no_reward", "a reward of type NoneType.*one number as the reward"),
        ("env.kwargs.result=two_rewards", r"a reward of type ndarray and shape \(2,\)"),
        ("env.kwargs.result=two_flags", "a flag of type ndarray.*one bool as each flag"),
        ("env.kwargs.result=short", r"of shape \(2,\).*what its observation_space declares"),
        ("env=my_odd:OffByOne-v0", r"returned 3, where observation is Discrete\(3\)"),
        ("env=my_odd:MissingPart-v0", r"obs keys: \['a'\]"),
    ],
)
def test_first_results_that_cannot_be_trained_on_are_refused(override, message):
    with pytest.raises(RequestError, match=message):
        envs = vec_env(config(*TOY, override))
        envs.reset()
        envs.step(np.zeros(2, int))


@pytest.mark.parametrize("value", [name for name in my_odd.VALUES if name != "figures"])
def test_no_value_in_an_info_stops_training_or_evaluation(value):
    found = metrics(f"env.kwargs.value='{value}'", "env.info_keys=[other,age]")
    verdict = 1 if value in ("count", "one") else None
    assert (found["returns"], found["eval/mean_reward"], found["eval/info/age"]) == ([2] * 4, 2, 4)
    assert (found.get("eval/success_rate"), found.get("eval/info/other")) == (verdict, verdict)
    assert found["successes"] == ([1] * 4 if verdict else [])


def test_an_envs_own_episode_keeps_its_numbers():
    envs = vec_env(config(*TOY, "env.kwargs.value=figures"))
    envs.reset()
    assert envs.step(np.zeros(2, int))[3][0]["episode"] == {"r": 1, "l": 2}


@pytest.mark.parametrize("value", ["lock", "fussy"])
def test_a_value_that_cannot_leave_its_worker_is_left_out_by_name(value, caplog):
    infos_module._warn_once.cache_clear()
    envs = vec_env(config(*TOY, *WORKERS, f"env.kwargs.value={value}"))
    envs.reset()
    *_, (_, rewards, dones, infos) = [envs.step(np.zeros(2, int)) for _ in range(4)]
    assert (rewards[1], dones[1], infos[1]["age"], infos[1]["episode"]["r"]) == (0.5, True, 4, 2)
    assert envs.reset_infos == [{"age": 0}] * 2
    assert len(re.findall(r"info\['other'\] cannot be pickled.*vecenv=dummy", caplog.text)) == 1


def test_a_batchs_info_is_split_only_where_it_has_a_row_for_each_env():
    batched = ("env=my_odd:Columns-v0", "vecenv=native", "env.info_keys=[mean,half,fewer]")
    envs = vec_env(config(*TOY, *batched, "vecenv.n_envs=3"))
    envs.reset()
    assert envs.reset_infos == [{"level": 2}] * 3
    _, rewards, _, [*_, info] = envs.step(np.zeros(3, int))
    assert (rewards.tolist(), info["mean"], info["each"]) == ([0.5] * 3, 0.25, 2)
    assert (info["fewer"].tolist(), info["more"]) == ([0, 1], [0, 1, 2, 3])
    assert info["env_episode"] == {"reward/speed": 1}
    found = metrics(*batched)
    assert (found["returns"], found["successes"]) == ([2] * 4, [1] * 4)
    assert (found["eval/info/mean"], found["eval/info/half"]) == (0.25, 0.5)


def test_a_callback_gets_the_live_envs_or_is_told_why_not():
    envs = build(*TOY, "env.normalize=true").get_env()
    envs.envs[1].unwrapped.allowed = 1
    assert envs.get_attr("allowed") == [0, 1]
    with pytest.raises(RequestError, match="not replaced"):
        envs.envs[0] = my_odd.Toy()
    for elsewhere in (WORKERS, ("env=my_odd:Columns-v0", "vecenv=native")):
        envs = build(*TOY, "env.normalize=true", *elsewhere).get_env()
        with pytest.raises(RequestError, match=r"vecenv=dummy.*get_attr"):
            hasattr(envs, "envs")


@pytest.mark.parametrize("name", ["legal", "my_odd.legal"])
def test_action_masker_takes_a_method_or_a_function(name):
    model = build(*TOY, "algo=maskable_ppo", MASKER % name).learn(16)
    assert not model.rollout_buffer.actions.any()
    for env in model.env.envs:
        env.unwrapped.allowed = 1
    assert model.learn(16, reset_num_timesteps=False).rollout_buffer.actions.all()


@pytest.mark.parametrize(
    ("name", "message"), [("legl", "Did you mean legal"), ("my_odd.too_long", "return 2 flags")]
)
def test_a_mask_function_that_does_not_fit_is_refused(name, message):
    with pytest.raises(RequestError, match=message):
        vec_env(config(*TOY, "algo=maskable_ppo", MASKER % name)).reset()


def test_a_second_copy_that_cannot_be_made_is_called_that(monkeypatch):
    monkeypatch.setattr(my_odd.OneClient, "connected", False)
    settings = config(*TOY, "env=my_odd:OneClient-v0")
    with pytest.raises(EnvFailed, match=r"vecenv.n_envs=1 eval.every=0"):
        start_pool(settings, 2)
    with pytest.raises(EnvFailed, match=r"(?s)made for evaluation.*eval.every=0.*has a client"):
        start_pool(settings, 1, training=False)


def test_a_breakpoint_in_a_worker_says_how_to_get_a_prompt():
    envs = vec_env(config(*TOY, *WORKERS, "env=my_odd:Debugged-v0"))
    envs.reset()
    with pytest.raises(RequestError, match="in a terminal with vecenv=dummy"):
        envs.step(np.zeros(2, int))


def test_a_breakpoint_under_dummy_gives_a_prompt(berth):
    ours, theirs = pty.openpty()
    berth.env["TERM"] = "xterm"
    arguments = (*SHORT, "env=my_odd:Debugged-v0", "vecenv=dummy")
    process = berth.start(*arguments, stdin=theirs, stdout=theirs)
    os.close(theirs)

    def read_to_prompt():
        shown = b""
        while b"(Pdb) " not in shown:
            shown += os.read(ours, 4096)
        return shown

    shown = read_to_prompt()
    assert shown.endswith(b"(Pdb) ")
    assert shown.rfind(b"\x1b[?25h") >= shown.rfind(b"\x1b[?25l"), "the cursor is hidden"
    os.write(ours, b"p self.age + 4200\n")
    assert b"4200\r\n(Pdb)" in read_to_prompt()
    os.write(ours, b"continue\n")
    finish(process)
    os.close(ours)


def test_an_env_that_logs_to_wandb_from_a_worker_is_told_what_to_do():
    settings = config(*TOY, *WORKERS, "env=my_odd:LogsToWandb-v0")
    envs = vec_env(settings)
    envs.reset()
    with pytest.raises(EnvFailed) as failure:
        envs.step(np.zeros(2, int))
    advice = blame.diagnose(plan_for(settings, node([])), node([]), str(failure.value))
    assert "workers have none" in advice and "env.info_keys" in advice


ROBOSUITE = "assert os.environ.get(ID, '') in os.environ['CUDA_VISIBLE_DEVICES']\n"


def test_robosuites_rule_for_the_egl_id_is_explained_with_a_way_round(berth):
    berth.on_node()
    (berth.cwd / "robosuite.py").write_text(f"import os\nID = 'MUJOCO_EGL_DEVICE_ID'\n{ROBOSUITE}")
    (berth.cwd / "arm.py").write_text("import robosuite, my_odd")
    request = ("env=arm:Toy-v0", "device=cuda:0", "device.learner=cpu", *WORKERS, "eval.every=0")
    way_round = berth.train(*request, code=1).stderr.partition("during that import:")[2]
    lines = ["import os, my_odd", *map(str.strip, way_round.splitlines())]
    assert "import robosuite" in lines
    (berth.cwd / "arm.py").write_text("\n".join(lines))
    berth.train(*request, "hydra.run.dir=again")


@pytest.mark.slow
def test_export_takes_actions_up_to_zero_and_keys_named_like_its_outputs(tmp_path):
    vector = spaces.Box(-1, 1, (2,))
    my_odd.SPACES.update(
        observe=spaces.Dict(action=vector, action_masks=vector), act=spaces.Box(-2, 0, (8,))
    )
    overrides = ("env=my_odd:AnySpaces-v0", "vecenv=dummy", "algo=td3", "algo.buffer_size=8")
    saved_run(tmp_path, *overrides, steps=0)
    _, description = exported(tmp_path)
    assert float(re.search(r"within (\S+) of", description)[1]) < 1e-5
