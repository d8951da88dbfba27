"""Check Berth on this node's cards: tests/gpu, `doctor` and a short benchmark, into one file.

It runs from the checkout, and needs no install and no network. The tests and `doctor` run together,
while the compiler fills its cache. Then the benchmark has the machine to itself. Where mjlab is
installed, the comparison with rsl_rl comes last, with the same time limit again.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from berth.devices import nvml
from berth.devices.gpu import MASK
from berth.devices.inventory import take_inventory
from berth.stored.folder import now, versions
from berth.terminal import columns

ROOT = Path(__file__).parents[1]
_CONTENDERS = ("sb3", "eager", "graphs", "compile")
_WORKLOADS = ("ppo", "sac", "cnn")
_FOR_CHECKS = 0.7  # the share of the time limit that the tests may take


class Step:
    """A Python module, run in the background with all that it starts."""

    def __init__(self, folder: str, *arguments: str, **variables: str) -> None:
        self._out, self._err = (Path(tempfile.mkstemp(dir=folder)[1]) for _ in range(2))
        with self._out.open("wb") as out, self._err.open("wb") as err:
            self._process = subprocess.Popen(
                [sys.executable, "-m", *arguments],
                cwd=ROOT,
                env=os.environ | {"TORCHINDUCTOR_CACHE_DIR": f"{folder}/cache", **variables},
                stdout=out,
                stderr=err,
                start_new_session=True,
            )

    def finish(self, deadline: float) -> str | None:
        """What went wrong, if anything."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(max(0, deadline - time.monotonic()))
        code = self._process.returncode
        self.kill()
        if code == 0:
            return None
        cause = "it ran out of time" if code is None else f"it exited with code {code}"
        return f"{cause}: {(self._out.read_text() + self._err.read_text())[-2000:]}"

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def printed(self) -> Any:
        with contextlib.suppress(ValueError):
            return json.loads(self._out.read_text())
        return {}


def verify(args: argparse.Namespace, cores: int, card: str) -> dict[str, Any]:
    began, limit = time.monotonic(), 60 * args.minutes - 5
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as running:

        def start(*arguments: str, **variables: str) -> Step:
            step = Step(folder, *arguments, **variables)
            running.callback(step.kill)
            return step

        def benchmark(contender: str, seconds: float, *workloads: str) -> Step:
            arguments = (contender, *workloads, f"--seconds={seconds}")
            return start("benchmarks.backends", *arguments, OMP_NUM_THREADS="1", **{MASK: card})

        report = Path(folder, "tests.xml")
        options = ["--require-gpu", f"--junitxml={report}", "-p", "no:cacheprovider", "-k", args.k]
        if importlib.util.find_spec("xdist"):
            options += [f"--numprocesses={min(max(cores - 4, 2), 12)}", "--dist=worksteal"]
        tests = start("pytest", "tests/gpu", *options)
        doctor = start("app", "doctor", "--json")
        warming = [benchmark("compile", 0, workload) for workload in _WORKLOADS]
        checked = began + _FOR_CHECKS * limit
        failures = {"tests": tests.finish(checked), "doctor": doctor.finish(checked)}
        for step in warming:
            step.finish(checked)

        speeds = {}
        for contender in _CONTENDERS:
            step = benchmark(contender, args.seconds)
            failure, speeds[contender] = step.finish(began + limit), step.printed()
            changes = [c for result in speeds[contender].values() for c in result["fallen_back"]]
            failures[contender] = failure or " ".join(changes)
        simulators = None
        if importlib.util.find_spec("mjlab"):
            step = start("benchmarks.simulators", "--device=cuda", "--seeds=1", "--json")
            failures["simulators"] = step.finish(time.monotonic() + 60 * args.minutes)
            simulators = step.printed()
        findings = doctor.printed().get("findings", [])
        trials = [f for f in findings if f["subject"].startswith("training on")]
        doubts = " ".join(f["found"] for f in trials if f["verdict"] != "ok")
        failures["doctor"] = failures["doctor"] or doubts
        return {
            "seconds": round(time.monotonic() - began),
            "failures": {name: failure for name, failure in failures.items() if failure},
            "tests": _outcomes(report),
            "doctor": trials,
            "benchmark": speeds,
            "simulators": simulators,
        }


def _outcomes(report: Path) -> dict[str, Any]:
    outcomes: dict[str, Any] = {"passed": 0, "skipped": {}, "failed": {}}
    for case in ElementTree.parse(report).iter("testcase") if report.exists() else ():
        if (skipped := case.find("skipped")) is not None:
            reason = skipped.get("message")
            outcomes["skipped"][reason] = outcomes["skipped"].get(reason, 0) + 1
        elif faults := [*case.iter("failure"), *case.iter("error")]:
            outcomes["failed"][case.get("name")] = (faults[0].text or "")[-3000:]
        else:
            outcomes["passed"] += 1
    return outcomes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "outputs/verify-gpu.json")
    parser.add_argument("--minutes", type=float, default=8, help="the limit for all of it")
    parser.add_argument("--seconds", type=float, default=4, help="for each figure of the benchmark")
    parser.add_argument("-k", default="", help="only these tests, as pytest reads it")
    args = parser.parse_args()
    inventory = take_inventory()
    if not inventory.usable or not inventory.torch_cuda:
        sys.exit("This needs an NVIDIA GPU and a CUDA build of torch. See `berth doctor`.")
    results = {
        "format": 1,
        "time": now(),
        "gpus": [gpu.name for gpu in inventory.usable],
        "driver": nvml.read_driver(),
        "cores": inventory.cores,
        "versions": versions(),
        **verify(args, inventory.cores, inventory.usable[0].uuid),
    }
    args.out.write_text(json.dumps(results, indent=2) + "\n")
    rows = [["steps a second", *_WORKLOADS]]
    for name, speeds in results["benchmark"].items():
        rows.append([name, *(f"{speed['steps_per_second']:,.0f}" for speed in speeds.values())])
        rows[-1] += ["-"] * (len(rows[0]) - len(rows[-1]))
    tests = results["tests"]
    print(columns(rows), f"\n{tests['passed']} tests passed, and {len(tests['failed'])} failed.")
    print(f"It took {results['seconds']} s. Wrote {args.out}")
    if results["failures"]:
        sys.exit(f"Failed: {', '.join(results['failures'])}. That file says why.")


if __name__ == "__main__":
    main()
