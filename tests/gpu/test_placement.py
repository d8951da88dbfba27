"""The placement checks of tests/e2e, with the learner on a card."""

import json

import pytest

from tests.manual import commands
from tests.running import SHORT

SIMULATOR = ("env=my_envs:Simulator-v0", "vecenv=subproc", "vecenv.workers=2")


def contexts(berth):
    return {p["name"]: p["observed"]["contexts"] for p in berth.read("plan.json")["processes"]}


@pytest.mark.parametrize("form", ["label", "uuid", "inherited"])
def test_sb3_2116_every_process_opens_its_context_on_the_card(berth, inventory, last, form):
    if form == "inherited":
        berth.start_afresh()
        berth.env["CUDA_VISIBLE_DEVICES"] = last.uuid
    device = {"label": inventory.label(last), "uuid": last.uuid, "inherited": "cuda:0"}[form]
    berth.train(*SIMULATOR, f"device={device}")
    assert list(contexts(berth).values()) == [[last.uuid]] * 5


def test_a_learner_on_the_cpu_opens_none(berth, last):
    berth.train(*SIMULATOR, f"device={last.uuid}", "device.learner=cpu")
    assert list(contexts(berth).values()) == [[], *[[last.uuid]] * 4]


def test_seeing_a_card_opens_no_context_on_it(berth, last):
    berth.train("vecenv=subproc", "vecenv.workers=2", f"device={last.uuid}")
    assert list(contexts(berth).values()) == [[last.uuid], [], [], []]


def test_an_evaluator_on_the_card(berth, last):
    berth.train("device=cpu", f"device.eval={last.uuid}")
    assert contexts(berth) == {"learner": [], "evaluator": [last.uuid]}


def test_an_env_that_escapes_its_mask_stops_the_run(berth, last):
    stderr = berth.train(*SIMULATOR, "device=cpu", f"env.kwargs.mask={last.uuid}", code=1).stderr
    assert "opened a CUDA context" in stderr


def test_ray_50053_an_absent_card_is_an_error(berth, inventory):
    assert (
        "no such GPU" in berth(*SHORT, f"device=cuda:{max(inventory.allowed) + 1}", code=2).stderr
    )


def test_sb3_111_a_hidden_module_is_an_error(berth, last):
    untidy = "policy.features_extractor_class=my_nets.Untidy"
    assert "blocks[0] is a hidden" in berth.train(untidy, f"device={last.uuid}", code=2).stderr


def test_mujoco_renders_on_the_card(berth, last, simulated):
    if simulated:
        pytest.skip("the simulated EGL draws nothing")
    overrides = ("env=InvertedPendulum-v5", f"device={last.uuid}", "vecenv=subproc")
    if (
        "EGL_DEVICE_ID"
        not in berth.plan(*overrides, "env.kwargs.render_mode=rgb_array")["processes"][1][
            "planned"
        ]["variables"]
    ):
        pytest.skip("needs NVIDIA's EGL driver")
    (berth.cwd / "pixels.py").write_text(
        "import gymnasium, pathlib\n"
        "class Pixels(gymnasium.wrappers.AddRenderObservation):\n"
        "    def observation(self, observation):\n"
        "        image = super().observation(observation)\n"
        "        from OpenGL import GL\n"
        "        pathlib.Path('vendor').write_bytes(GL.glGetString(GL.GL_VENDOR))\n"
        "        return image\n"
    )
    pixels = (
        "env.kwargs={render_mode: rgb_array, width: 64, height: 64}",
        "env.wrappers=[pixels.Pixels]",
    )
    assert "seems to render on" not in berth.train(*overrides, *pixels).stderr
    assert "NVIDIA" in (berth.cwd / "vendor").read_text()  # and not a software renderer
    observed = berth.read("plan.json")["processes"][1]["observed"]
    # Inside a container, NVML may list the worker under a PID that is not known there.
    if observed["nvml_pids_trusted"] or observed["graphics"]:
        assert observed["graphics"] == [last.uuid]


def test_doctor_proves_a_card(berth, last):
    berth.env["CUDA_VISIBLE_DEVICES"] = last.uuid
    findings = json.loads(berth("doctor", "--json").stdout)["findings"]
    trials = [finding for finding in findings if finding["subject"].startswith("training on")]
    kinds = [trial["subject"].partition(", ")[2] for trial in trials]
    assert kinds == ["", "CUDA graphs", "SAC", "two ranks by gloo"]
    assert [trial for trial in trials if trial["verdict"] != "ok"] == []


def test_the_manuals_gpu_env(berth):
    [(_, *words)] = (c for c in commands("your-own-env.md", berth.cwd) if "env=swarm:Swarm-v0" in c)
    berth(*words, "total_timesteps=4096", "hydra.run.dir=run")
    assert [len(contexts(berth)[name]) for name in ("learner", "env worker 0")] == [0, 1]
