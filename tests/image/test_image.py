"""Build the real Dockerfile, and use the image. `make test-image` runs this.

With a Docker engine it uses that. Otherwise it needs root, buildah and debootstrap, and lends the
build this machine's pip settings.
"""

import ast
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
import yaml

from berth.stored.folder import read_record
from tests.running import ROOT, wait_until, weights

TAG, BASE, USER = "localhost/berth-test", "localhost/berth-test-base", "4321:4321"
STORE = Path(os.environ.get("BERTH_IMAGE_STORE", Path(tempfile.gettempdir(), "berth-image")))
BUILDAH = ["buildah", "--root", STORE / "root", "--runroot", STORE / "run", "--storage-driver=vfs"]
VARIANT = {
    "TORCH": "cpu",
    "EXTRAS": "mujoco,video",
    "TORCH_INDEX": os.environ.get("TORCH_INDEX", ""),
}


def call(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def has_engine():
    return (
        shutil.which("docker")
        and not subprocess.run(["docker", "info"], capture_output=True).returncode
    )


def bootstrap_base():
    if subprocess.run([*BUILDAH, "inspect", BASE], capture_output=True).returncode:
        container = call(*BUILDAH, "from", "scratch")
        call("debootstrap", "--variant=minbase", "bookworm", call(*BUILDAH, "mount", container))
        call(*BUILDAH, "commit", "--rm", container, BASE)


def lent_pip_settings(folder):
    lines = (
        line.partition("=")
        for line in call(sys.executable, "-m", "pip", "config", "list").splitlines()
    )
    settings = {key.rpartition(".")[2]: ast.literal_eval(value) for key, _, value in lines}
    kept = {key: settings[key] for key in ("index-url", "find-links", "cert") if key in settings}
    flags, text = [], "[global]\n"
    for number, (key, value) in enumerate(kept.items()):
        if Path(value).exists():
            flags.append(f"--volume={value}:/mnt/lent-{number}:ro")
            value = f"/mnt/lent-{number}"
        text += f"{key} = {value}\n"
    (folder / "pip.conf").write_text(text)
    return [*flags, f"--secret=id=pip.conf,src={folder / 'pip.conf'}"]


@pytest.fixture(scope="module")
def run_in_image(tmp_path_factory):
    """Gives the command that runs the image's entry point under an arbitrary user id."""
    arguments = [f"--build-arg={name}={value}" for name, value in VARIANT.items()]
    if has_engine():
        call("docker", "build", *arguments, "--tag", TAG, ROOT)
        yield lambda volume: [
            "docker",
            "run",
            "--rm",
            "--network=none",
            f"--user={USER}",
            volume,
            TAG,
        ]
        return
    bootstrap_base()
    arguments += [f"--build-arg=BASE={BASE}", *lent_pip_settings(tmp_path_factory.mktemp("pip"))]
    call(*BUILDAH, "bud", "--isolation=chroot", "--pull-never", *arguments, "--tag", TAG, ROOT)
    image = json.loads(call(*BUILDAH, "inspect", "--type=image", TAG))["OCIv1"]["config"]
    assert image["User"] not in ("", "0", "root")
    assert list(image["Volumes"]) == ["/leases"]
    container = call(*BUILDAH, "from", "--pull-never", TAG)
    secret = Path(call(*BUILDAH, "mount", container), "etc/pip.conf")
    assert not secret.exists() or not secret.read_text()
    run = ["unshare", "--net", *BUILDAH, "run", "--isolation=chroot", f"--user={USER}"]
    yield lambda volume: [*run, volume, container, "--", *image["Entrypoint"]]
    call(*BUILDAH, "rm", container)
    call(*BUILDAH, "rmi", TAG)


def test_hadolint_passes():
    assert call(Path(sys.executable).with_name("hadolint"), ROOT / "Dockerfile") == ""


def test_it_trains_stops_on_a_signal_and_resumes(run_in_image, tmp_path):
    """With the arguments of the Kubernetes example, made small and kept off the GPU.

    The folder is mounted as the manual shows, and the results must outlast the container.
    """
    tmp_path.chmod(0o777)
    berth = run_in_image(f"--volume={tmp_path}:/work")
    job = yaml.safe_load((ROOT / "docs/examples/job.yaml").read_text())
    arguments = [
        a for a in job["spec"]["template"]["spec"]["containers"][0]["args"] if a != "device=cuda"
    ]
    arguments += ["total_timesteps=6000", "algo.learning_starts=100", "policy.net_arch=[32]"]
    arguments += ["vecenv=subproc", "eval.episodes=1", "eval.max_steps=30"]
    run = tmp_path / "outputs/hopper"
    with subprocess.Popen([*berth, *arguments]) as container:
        wait_until(lambda: read_record(run).get("timesteps", 0) > 100)
        started = psutil.Process(container.pid).children(recursive=True)
        # As `docker stop` does. Docker's own client passes it on.
        next((p for p in started if p.name() == "tini"), container).send_signal(signal.SIGTERM)
    stopped = read_record(run)
    assert stopped["status"] == "stopped"
    assert 100 < stopped["saved_timesteps"] < 6000
    assert "Resuming exactly" in call(*berth, *arguments)
    call(*berth, *arguments, "hydra.run.dir=outputs/calm")
    assert weights(run) == weights(tmp_path / "outputs/calm")
    owners = {(path.stat().st_uid, path.stat().st_gid) for path in tmp_path.rglob("*")}
    assert owners == {(4321, 4321)}

    call(*berth, "evaluate", "outputs/hopper", "video=true")
    assert (run / "videos/last.mp4").stat().st_size > 1000
    call(*berth, "-m", "seed=1,2", "total_timesteps=256", "hydra.sweep.dir=outputs/sweep")
    assert read_record(tmp_path / "outputs/sweep/1")["status"] == "finished"
    findings = json.loads(call(*berth, "doctor", "--json"))["findings"]
    assert {f["subject"]: f["found"] for f in findings}["software rendering"] == "osmesa"
