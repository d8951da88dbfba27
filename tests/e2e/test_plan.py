import pytest

from tests.simgpu import card

SIMULATOR = ("env=my_envs:Simulator-v0", "device.learner=cpu")


def test_plan_imports_neither_torch_nor_user_code_and_writes_nothing(berth):
    berth.on_node()
    berth.with_cuda_torch()
    (berth.cwd / "trap.py").write_text("raise SystemExit('user code was imported')")
    before = set(berth.cwd.rglob("*"))
    shown = berth("plan", "env=trap:Env-v0", "policy.activation_fn=trap.Fn").stdout
    assert "learner decided at start GPU 0" in " ".join(shown.split())
    assert set(berth.cwd.rglob("*")) == before
    assert berth.node.contexts() == {}


def test_json_is_alone_on_standard_output(berth):
    berth.on_node(exclusive=[3])
    berth.with_cuda_torch()
    plan = berth.plan("device=cuda:3", "vecenv=subproc", "vecenv.workers=2")
    assert [(p["role"], p["planned"]["mask"], p["observed"]) for p in plan["processes"]] == [
        (role, card(3), None) for role in ("learner", "env", "env", "eval")
    ]
    assert "exclusive" in plan["warnings"][0]


@pytest.mark.parametrize(("cuda_ids", "expected"), [({}, "3"), ({"SIMGPU_EGL_CUDA_IDS": "1"}, "0")])
def test_the_rendering_device_is_found_by_uuid(berth, cuda_ids, expected):
    berth.on_node()
    berth.env |= cuda_ids
    variables = berth.plan(*SIMULATOR, "device=1")["processes"][1]["planned"]["variables"]
    assert (variables["EGL_DEVICE_ID"], variables["MUJOCO_EGL_DEVICE_ID"]) == ("3", expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("device=cuda:9", "no such GPU"),
        ("device=cuda:259", "no such GPU"),
        ("device=gpu", "You may mean cuda"),
        ("device=cuda:3", "built without CUDA"),
        ("env=CartPol-v1", "Did you mean CartPole-v1"),
        ("env=LunarLander-v9", "Did you mean LunarLander-v3"),
        ("plan env=my_env:Shapes-v0", "Did you mean my_envs"),
        ("plna", "Did you mean plan"),
        ("hydra.run.dir=my_envs.py/run", "Cannot write to"),
    ],
)
def test_bad_requests_exit_2_and_leave_no_folder(berth, arguments, message):
    berth.on_node()
    berth.with_cpu_torch()
    assert message in berth(*arguments.split(), code=2).stderr
    assert not (berth.cwd / "outputs").exists()


@pytest.mark.parametrize(
    ("override", "module", "extra"),
    [
        ("env=ALE/Pong-v5", "ale_py", "atari"),
        ("env=Hopper-v5", "mujoco", "mujoco"),
        ("tracker=tensorboard", "tensorboard", "tensorboard"),
    ],
)
def test_a_missing_extra_names_its_install_command(berth, override, module, extra):
    (berth.cwd / "sitecustomize.py").write_text(f"import sys; sys.modules['{module}'] = None")
    berth.env["PYTHONPATH"] += f":{berth.cwd}"
    assert f"pip install 'berth-rl[{extra}]'" in berth(override, code=2).stderr


def test_users_text_cannot_drive_the_terminal(berth):
    stderr = berth("algo.gamma='[red]\x1b[2J'", code=2).stderr
    assert r"algo.gamma=[red]\x1b[2J" in stderr


def test_hydras_own_flags(berth):
    assert "Examples" in berth("--help").stdout
    assert "spec: cuda:3" in berth("--cfg", "job", "device=3").stdout
    berth.env["COMP_LINE"] = "berth algo.gam"
    assert berth("-sc", "query=bash").stdout.split() == ["algo.gamma="]


def test_sweeps_over_groups_presets_and_experiments(berth):
    (berth.cwd / "my zoo").mkdir()
    (berth.cwd / "my zoo/sac.yml").write_text("Pendulum-v1: {tau: 0.5}\nHopper-v4: {tau: 0.1}")
    (berth.cwd / "experiment").mkdir()
    for algo in ("a2c", "dqn"):
        (berth.cwd / f"experiment/{algo}.yaml").write_text(f"algo: {algo}")

    def presets(*overrides):
        return [job["choices"]["preset"]["why"] for job in berth.plan("-m", *overrides)["jobs"]]

    found = presets("algo=sac", "env=Pendulum-v1,Hopper-v5", "preset=my zoo/sac.yml,tuned")
    assert [why.split()[-1] for why in found] == ["sac.yml", "Pendulum", "sac.yml", "Hopper"]
    for swept in ("algo=a2c,dqn", "experiment=a2c,dqn"):
        assert [why.split()[1] for why in presets(swept)] == ["a2c", "dqn"]
    for command in (["plan"], []):
        assert "Add -m" in berth(*command, "hydra/launcher=slurm", code=2).stderr


def test_a_card_in_mig_mode_with_no_slice_is_not_used(berth):
    berth.on_node(gpus=2, busy=[0], mig=-1)
    berth.with_cuda_torch()
    assert "MIG mode with no slice" in berth("plan", "device=cuda:1", code=2).stderr
    assert berth.plan("device=cuda")["processes"][0]["planned"]["gpu"]["index"] == 0


def test_under_mps_many_processes_may_use_an_exclusive_card(berth, tmp_path):
    berth.on_node(gpus=1, exclusive=[0])
    berth.with_cuda_torch()
    berth.env["CUDA_MPS_PIPE_DIRECTORY"] = str(tmp_path)
    assert "exclusive mode" in berth.plan("device=cuda:0")["warnings"][0]
    (tmp_path / "control").touch()
    assert berth.plan("device=cuda:0")["warnings"] == []
