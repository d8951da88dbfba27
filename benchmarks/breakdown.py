"""Say where each workload's time goes, by sampling the stack of Berth's own command line."""

import argparse
import collections
import functools
import itertools
import json
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import CodeType, FrameType

from benchmarks import clocked
from benchmarks.workloads import WORKLOADS
from berth.terminal import columns

PARTS = ("env", "vec-env", "acting", "storing", "gradient steps", "batches", "logs and saves")
_COMPILING = "compiling, s"
_PERIOD = 0.002  # seconds


def calls_to(frame: FrameType | None) -> tuple[CodeType, ...]:
    return (frame.f_code, *calls_to(frame.f_back)) if frame else ()


@functools.cache
def part_of(calls: tuple[CodeType, ...]) -> str:
    names = {f"{Path(code.co_filename).stem}.{code.co_name}" for code in calls}
    if "executable.__init__" in names:
        return _COMPILING
    in_program = bool(names & {"program.__call__", "program.on_minibatches"})
    if "learn_steps.update" in names:
        return "gradient steps" if in_program else "batches"
    if "learn_steps.collect" not in names or any(name.endswith(".dump_logs") for name in names):
        return "logs and saves"
    if names & {"make.step", "make.reset"}:
        return "env"
    if "base_vec_env.step" in names:
        return "vec-env"
    return "acting" if in_program or "off_policy_algorithm._sample_action" in names else "storing"


def sample_run() -> None:
    folder, samples = Path(sys.argv[1]), []
    signal.signal(signal.SIGALRM, lambda _, at: samples.append((time.perf_counter(), calls_to(at))))
    signal.setitimer(signal.ITIMER_REAL, _PERIOD, _PERIOD)
    try:
        clocked.main()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        (folder / "samples.json").write_text(json.dumps([(t, part_of(c)) for t, c in samples]))


def row_for(name: str) -> list[str]:
    """A signal waits for native code, so each sample stands for the time since the last."""
    workload = WORKLOADS[name]
    warm_up = workload.steps.warm_up
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-c", f"from {__spec__.name} import sample_run; sample_run()"]
        command += [folder, *workload.overrides(), "device=cpu", f"hydra.run.dir={folder}/run"]
        command += [f"total_timesteps={warm_up + workload.steps.fast}"]
        subprocess.run(command, check=True, capture_output=True)
        _, marks = json.loads(Path(folder, "marks.json").read_text())
        samples = json.loads(Path(folder, "samples.json").read_text())
    timed = [at for steps, at in marks.items() if int(steps) >= warm_up]
    seconds: dict[str, float] = collections.defaultdict(float)
    for (before, _), (at, part) in itertools.pairwise(samples):
        if part == _COMPILING or timed[0] <= at <= timed[-1]:
            seconds[part] += at - before
    total = sum(seconds[part] for part in PARTS)
    return [name, *(f"{seconds[part] / total:.0%}" for part in PARTS), f"{seconds[_COMPILING]:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    rows = [["share of the time", *PARTS, _COMPILING], *map(row_for, parser.parse_args().workloads)]
    print(columns(rows))


if __name__ == "__main__":
    main()
