"""Installed, and run from a folder outside the checkout. Dependencies come from this Python."""

import os
import shutil
import subprocess
import sys
import sysconfig

import pytest

from tests.manual import commands
from tests.running import ROOT, SHORT
from tests.simgpu import card

PIP = [sys.executable, "-m", "pip", "--quiet"]
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index"]


def install(tmp_path, source):
    """A new environment's `bin` folder, with Berth in it from a wheel or a git URL."""
    project, venv = tmp_path / "project", tmp_path / "venv"
    skipped = shutil.ignore_patterns(".*", "outputs", "build", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, project, ignore=skipped)
    if source == "wheel":
        subprocess.run([*PIP, "wheel", *OFFLINE, "-w", tmp_path, project], check=True)
        [target] = tmp_path.glob("berth_rl-*.whl")
    else:
        git = ["git", "-C", project, "-c", "user.name=Test", "-c", "user.email=test@localhost"]
        for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "Test"]):
            subprocess.run([*git, *command], check=True)
        target = f"git+file://{project}"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    # A plain path lends the packages without running their .pth files, the editable Berth's too.
    [site] = venv.glob("lib/*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    pip = [venv / "bin/python", *PIP[1:]]
    subprocess.run([*pip, "install", *OFFLINE, "--ignore-installed", target], check=True)
    shutil.rmtree(project)
    return venv / "bin"


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    return install(tmp_path_factory.mktemp("installed"), "wheel")


def test_it_trains_when_installed_from_git(berth, tmp_path):
    programs = install(tmp_path, "git")
    env = {name: value for name, value in berth.env.items() if name != "PYTHONPATH"}
    overrides = (*SHORT, "env=my_envs:Telltale-v0", "vecenv=subproc", "hydra.run.dir=run")
    subprocess.run([programs / "berth", *overrides], cwd=berth.cwd, env=env, check=True)
    assert berth.read("run.json")["status"] == "finished"
    assert os.fspath(programs.parent) in (berth.out / ".hydra/hydra.yaml").read_text()
    plan = subprocess.check_output([programs / "berth", "plan"], cwd=berth.cwd, env=env, text=True)
    assert "RL Baselines3 Zoo" in plan


TEN_LINES = """
import ctypes, hydra

@hydra.main(version_base=None)
def main(config):
    cuda = ctypes.CDLL("libcuda.so.1")
    cuda.cuInit(0)
    cuda.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), 0)

main()
"""


def test_another_hydra_app_gets_a_gpu_for_each_job_from_the_wheel(berth, programs):
    node = berth.on_node()
    (berth.cwd / "app.py").write_text(TEN_LINES)  # the name of our own package
    del berth.env["PYTHONPATH"]
    command = [programs / "python", "app.py", "-m", "hydra/launcher=gpu", "+x=1,2,3,4"]
    subprocess.run(command, cwd=berth.cwd, env=berth.env, check=True)
    assert [len(pids) for pids in node.contexts().values()] == [1, 1, 1, 1]


@pytest.mark.parametrize("theirs", ["app.py", "app/__init__.py"])
def test_a_project_with_an_app_of_its_own_can_use_berth(berth, programs, theirs):
    del berth.env["PYTHONPATH"]

    def run(program, *arguments):
        command = [programs / program, *arguments]
        return subprocess.check_output(command, cwd=berth.cwd, env=berth.env, text=True)

    assert "learner" in run("python", "-m", "app", "plan")
    (berth.cwd / theirs).parent.mkdir(exist_ok=True)
    (berth.cwd / theirs).write_text("import my_envs\nMINE = True\n")
    assert run("python", "-c", "import app, berth.errors; print(app.MINE)") == "True\n"
    task = (*SHORT, "env=app:Telltale-v0", "vecenv=subproc", "vecenv.workers=1", "eval.every=0")
    run("berth", "-m", *task, "hydra.sweep.dir=run")
    assert berth.read("0/run.json")["status"] == "finished"


def test_the_python_pages_examples_run_from_the_wheel_beside_an_app_py(berth, tmp_path, programs):
    command, *_ = commands("your-own-method.md", berth.cwd)
    commands("python.md", berth.cwd)
    (berth.cwd / "app.py").write_text("raise SystemExit('this is not Berth')")
    berth.on_node(compute=True)
    # The simulated cards, without the checkout that holds them.
    (simulated := tmp_path / "simulated").mkdir()
    (simulated / "tests").symlink_to(ROOT / "tests")
    berth.env["PYTHONPATH"] = f"{ROOT / 'tests/simgpu/site'}:{simulated}"

    def run(program, *arguments):
        command = [programs / program, *arguments]
        return subprocess.check_output(command, cwd=berth.cwd, env=berth.env, text=True)

    run("python", "changed_import.py")
    alone = "import sys; sys.modules['berth'] = None; import stable_baselines3 as s"
    assert (
        run(
            "python", "-W", "error", "-c", f"{alone}; print(s.PPO.load('ppo', device='cpu').n_envs)"
        )
        == "4\n"
    )
    assert (run("python", "placed.py"), set(berth.node.contexts())) == ("cuda:0\n", {card(3)})
    assert "recorded your code (SmoothPPO.extra_loss)" in run(*command)
    assert run("python", "runs.py").count("finished") >= 3
    assert list(programs.parent.glob("lib/*/site-packages/berth/py.typed"))
