"""What each real simulator goes through, by the manual's own command."""

import json
import os
import signal
from pathlib import Path

from berth import Run
from tests.manual import commands
from tests.running import finish, metrics, wait_until


def from_the_manual(berth, env):
    """The overrides of the manual's command that has `env`, less its GPU. It writes sims.py."""
    [words] = (line for line in commands("simulators.md", berth.cwd) if f"env={env}" in line)
    return [word for word in words[1:] if not word.startswith("device=")]


def keep_kernels(berth):
    """Simulators compile for minutes, into caches under the real home folder."""
    cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
    berth.env["XDG_CACHE_HOME"] = str(cache)
    berth.env["WARP_CACHE_PATH"] = str(cache / "warp")
    berth.env["JAX_COMPILATION_CACHE_DIR"] = str(cache / "jax")


def stopped_and_resumed(berth, *overrides, more):
    """Stop a run after an evaluation, train it for `more` steps, and evaluate it."""
    output = berth.cwd / "output"
    with output.open("w") as file:
        endless = ("total_timesteps=1e9", "checkpoint.grace=120", "hydra.run.dir=run")
        running = berth.start(*overrides, *endless, stdout=file, stderr=file)
    wait_until(lambda: (berth.out / "best").exists() or running.poll() is not None, 1200)
    running.send_signal(signal.SIGTERM)
    assert running.wait(300) == 143, output.read_text()
    steps = berth.read("run.json")["timesteps"]

    said = finish(berth.start("resume", "run", f"total_timesteps={steps + more}")).stderr
    assert "fresh episodes" in said
    assert "cannot hold" not in said + output.read_text()
    assert Run(berth.out).status == "finished"
    assert berth.read("plan.json")["choices"]["data"]["value"] == "tensors"
    scored = json.loads(berth("evaluate", "--json", "run").stdout)
    assert min(scored["lengths"]) > 1


def logged(berth, name):
    return [row[name] for row in metrics(berth.out) if name in row]
