"""Time `ls` and `report` over 1,000 runs, copied from one real run of the bare command.

Usage: python -m benchmarks.report [FOLDER to keep them in]
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from datetime import datetime, timedelta
from pathlib import Path

from berth.metric_names import EVAL_RETURN, TRAIN_RETURN
from berth.stored.folder import RECORD, read_record
from berth.stored.metrics import METRICS

RUNS, SEEDS, GPUS = 1000, 5, 8


def multiply(source: Path, top: Path) -> None:
    stored = json.loads((source / "checkpoints/config.json").read_text())
    rows = list(map(json.loads, (source / METRICS).read_text().splitlines()))
    record, chance = read_record(source), random.Random(0)
    for number in range(RUNS):
        folder, luck = top / str(number), chance.random()
        (folder / "checkpoints").mkdir(parents=True)
        stored["config"]["seed"] = number % SEEDS
        stored["config"]["algo"]["learning_rate"] = 1e-5 * (1 + number // SEEDS)
        (folder / "checkpoints/config.json").write_text(json.dumps(stored))
        start = datetime.fromisoformat(record["started"]) + timedelta(minutes=number // GPUS)
        times = {"from": start.isoformat(), "until": (start + timedelta(seconds=50)).isoformat()}
        stays = [{"host": "node", "gpus": [f"GPU {number % GPUS}"], **times}]
        (folder / RECORD).write_text(
            json.dumps(record | {"eval_return": 500 * luck, "stays": stays})
        )
        scaled = (
            row | {name: luck * row[name] for name in (EVAL_RETURN, TRAIN_RETURN) if name in row}
            for row in rows
        )
        (folder / METRICS).write_text("\n".join(map(json.dumps, scaled)))


def main() -> None:
    berth = [sys.executable, "-m", "app"]
    with tempfile.TemporaryDirectory() as scratch:
        source, top = (
            Path(scratch, "source"),
            Path(sys.argv[1] if sys.argv[1:] else f"{scratch}/runs"),
        )
        subprocess.run([*berth, f"hydra.run.dir={source}"], check=True, stdout=subprocess.DEVNULL)
        multiply(source, top)
        start = time.perf_counter()
        subprocess.run([*berth, "ls", str(top)], check=True, stdout=subprocess.DEVNULL)
        print(f"ls: {time.perf_counter() - start:.2f} s")
        start = time.perf_counter()
        report = subprocess.Popen([*berth, "report", str(top)], stdout=subprocess.DEVNULL)
        _, report.returncode, usage = os.wait4(report.pid, 0)
        seconds, size = time.perf_counter() - start, (top / "report.html").stat().st_size
    print(f"{RUNS:,} runs: {seconds:.1f} s, {usage.ru_maxrss / 1024:.0f} MiB, {size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
