"""How quickly a sweep starts, hands on a card, gives way, and gets through six seeds on the CPU.

Run it on the simulated node: python -m tests.simgpu --gpus 1 -- python -m benchmarks.sweep
"""

import argparse
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from datetime import datetime
from pathlib import Path

import psutil

from berth.devices.gpu import MIB
from berth.devices.host import usable_cores
from berth.stored.folder import read_record
from berth.stored.journal import JOURNAL

HERE = Path(__file__).parent
QUIET = subprocess.DEVNULL


def hand_over(folder: Path) -> None:
    command = [sys.executable, str(HERE / "stamp_app.py"), "-m", "hydra/launcher=gpu"]
    command += ["hydra.launcher.gpus=[0]", "+x=range(20)", f"hydra.sweep.dir={folder}"]
    subprocess.run(command, check=True, stdout=QUIET)
    stamps = [json.loads((folder / f"{n}/stamp.json").read_text()) for n in range(20)]
    events = map(json.loads, (folder / JOURNAL).read_text().splitlines())
    born = [datetime.fromisoformat(e["time"]).timestamp() for e in events if e.get("gpus")]
    to_process = [start - stamp for stamp, start in zip(stamps, born[1:], strict=False)]
    to_task = [after - before for before, after in itertools.pairwise(stamps)]
    for name, gaps in (("process", to_process), ("task", to_task)):
        print(
            f"from a task's last line to the next {name}: "
            f"median {statistics.median(gaps):.2f} s, most {max(gaps):.2f} s"
        )


def giving_way(folder: Path) -> None:
    berth = [sys.executable, "-m", "app"]
    spare = ["algo=sac", "env=Pendulum-v1", "total_timesteps=1e8", "eval.every=0", "device=cuda"]
    spare += ["device.learner=cpu", "hydra.launcher.preemptible=true", "hydra.launcher.gpus=[0]"]
    detach = [*berth, "--detach", "-m", *spare, f"hydra.sweep.dir={folder / 'spare'}"]
    subprocess.run(detach, check=True, stdout=QUIET, stderr=QUIET)
    run, waits = folder / "spare/0", []
    try:
        for number in range(5):
            while read_record(run).get("timesteps", 0) <= read_record(run).get(
                "saved_timesteps", 0
            ):
                time.sleep(0.2)
            urgent = [sys.executable, str(HERE / "stamp_app.py"), "-m", "hydra/launcher=gpu"]
            urgent += ["hydra.launcher.gpus=[0]", f"hydra.sweep.dir={folder / str(number)}"]
            subprocess.run(urgent, check=True, stdout=QUIET)
            events = map(json.loads, (folder / str(number) / JOURNAL).read_text().splitlines()[1:3])
            queued, started = (datetime.fromisoformat(e["time"]).timestamp() for e in events)
            waits.append(started - queued)
    finally:
        subprocess.run([*berth, "stop", str(folder / "spare")], check=True, stdout=QUIET)
    print(
        "from an ordinary job's arrival to its start on a preemptible SAC job's card, saving "
        f"included: median {statistics.median(waits):.2f} s, most {max(waits):.2f} s"
    )


def first_job(folder: Path, jobs: int) -> None:
    command = [
        sys.executable,
        "-m",
        "app",
        "-m",
        f"seed=range({jobs})",
        f"hydra.sweep.dir={folder}",
    ]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=QUIET, stderr=QUIET) as launcher:
        while not (folder / "0").exists() and launcher.poll() is None:
            time.sleep(0.05)
        seconds = time.perf_counter() - start
        memory = psutil.Process(launcher.pid).memory_info().rss / MIB
        launcher.terminate()
    print(
        f"{jobs:,} jobs: the first starts in {seconds:.1f} s; the launcher holds {memory:.0f} MiB"
    )


def six_seeds(folder: Path) -> None:
    joblib = ["hydra/launcher=joblib", f"hydra.launcher.n_jobs={usable_cores()}", "+seed=range(6)"]
    for name, arguments in {
        "berth": ["-m", "app", "-m", "seed=range(6)", "device=cpu", "eval.every=0"],
        "SB3 under joblib": [str(HERE / "stock_app.py"), "-m", *joblib],
    }.items():
        start = time.perf_counter()
        command = [sys.executable, *arguments, f"hydra.sweep.dir={folder / name[:3]}"]
        subprocess.run(command, check=True, stdout=QUIET)
        print(f"six seeds of the CartPole preset, {name}: {time.perf_counter() - start:.0f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["hand-over", "giving-way", "start", "seeds"])
    parts = parser.parse_args().parts
    with tempfile.TemporaryDirectory() as scratch:
        if "hand-over" in parts:
            hand_over(Path(scratch, "hand-over"))
        if "giving-way" in parts:
            giving_way(Path(scratch, "giving-way"))
        if "start" in parts:
            for jobs in (1000, 10_000):
                first_job(Path(scratch, str(jobs)), jobs)
        if "seeds" in parts:
            six_seeds(Path(scratch))


if __name__ == "__main__":
    main()
