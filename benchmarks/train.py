"""Train the workloads side by side: stock SB3 at its best, SBX, and Berth."""

import argparse
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from benchmarks.workloads import WORKLOADS
from berth.devices.host import usable_cores
from berth.terminal import columns


@dataclass(frozen=True)
class Contender:
    library: str
    threads: int = 1
    vecenv: str = "dummy"


@dataclass(frozen=True)
class Result:
    speed: float  # steps a second after the warm-up
    seconds: float  # from start to exit
    peak_mib: float
    updates: int


class Bench:
    def __init__(self, device: str, overrides: list[str]) -> None:
        self._device, self._overrides = device, overrides

    def run(self, who: Contender, name: str, timesteps: int) -> Result:
        workload = WORKLOADS[name]
        with tempfile.TemporaryDirectory() as folder:
            if who.library == "berth":
                arguments = ["benchmarks.clocked", folder, *workload.overrides()]
                arguments += [f"total_timesteps={timesteps}", f"device={self._device}"]
                arguments += [f"hydra.run.dir={folder}/run", *self._overrides]
            else:
                arguments = ["benchmarks.peer", who.library, name, str(timesteps)]
                arguments += [str(who.threads), who.vecenv, self._device, folder]
            log = Path(folder, "log")
            start = time.perf_counter()
            with log.open("wb") as output:
                child = subprocess.Popen(
                    [sys.executable, "-m", *arguments], stdout=output, stderr=output
                )
            _, child.returncode, usage = os.wait4(child.pid, 0)
            seconds = time.perf_counter() - start
            if child.returncode:
                sys.exit(f"{who} failed on {name}:\n{log.read_text()}")
            updates, marks = json.loads(Path(folder, "marks.json").read_text())
        timed = [(int(steps), at) for steps, at in marks.items() if int(steps) >= workload.warm_up]
        (first, began), (last, ended) = timed[0], timed[-1]
        return Result((last - first) / (ended - began), seconds, usage.ru_maxrss / 1024, updates)

    def short(self, who: Contender, name: str) -> Result:
        return self.run(who, name, WORKLOADS[name].warm_up + WORKLOADS[name].timed)

    def best_sb3(self, name: str) -> Contender:
        threads = {1, min(usable_cores(), 8)}
        best = max(
            (Contender("stable_baselines3", count) for count in threads),
            key=lambda who: self.short(who, name).speed,
        )
        if WORKLOADS[name].n_envs == 1 or WORKLOADS[name].env.startswith("CartPole"):
            return best  # benchmarks.vecenv shows that its workers only slow these down
        rivals = (best, Contender(best.library, best.threads, "subproc"))
        return max(rivals, key=lambda who: self.short(who, name).speed)

    def steady(self, name: str, sb3: Contender, rounds: int) -> list[str]:
        contenders = [sb3, Contender("berth")]
        if importlib.util.find_spec("sbx") and not WORKLOADS[name].atari:
            contenders.append(Contender("sbx", sb3.threads))
        trials = [[self.short(who, name) for who in contenders] for _ in range(rounds)]
        assert trials[0][0].updates == trials[0][1].updates, "both must make the same updates"
        stock, ours, *sbx = (
            statistics.median(r.speed for r in rs) for rs in zip(*trials, strict=True)
        )
        cells = [
            name,
            f"{sb3.threads} {sb3.vecenv}",
            f"{stock:,.0f}",
            f"{sbx[0]:,.0f}" if sbx else "-",
        ]
        cells += [f"{ours:,.0f}", f"{ours / stock:.2f}x", f"{ours / sbx[0]:.2f}x" if sbx else "-"]
        return [*cells, *(f"{result.seconds:.1f}" for result in trials[0][:2])]

    def whole(self, name: str, sb3: Contender) -> list[str]:
        steps = WORKLOADS[name].minute
        stock, ours = (self.run(who, name, steps) for who in (sb3, Contender("berth")))
        brief = self.run(Contender("berth"), name, max(steps // 10, 2 * WORKLOADS[name].warm_up))
        seconds = [
            f"{stock.seconds:.1f}",
            f"{ours.seconds:.1f}",
            f"{stock.seconds / ours.seconds:.2f}x",
        ]
        return [name, f"{steps:,}", *seconds, *(f"{r.peak_mib:.0f}" for r in (stock, ours, brief))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--device", default="cpu", help="cpu or cuda")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-whole", action="store_true", help="skip the minute-long runs")
    parser.add_argument("--set", action="append", default=[], help="an override for Berth")
    args = parser.parse_args()
    bench = Bench(args.device, args.set)
    steady = [
        ["steps/s", "SB3's best", "SB3", "SBX", "Berth", "/SB3", "/SBX", "SB3, s", "Berth, s"]
    ]
    whole = [
        ["start to exit", "steps", "SB3, s", "Berth, s", "ratio", "SB3, MiB", "Berth", "a tenth"]
    ]
    for name in args.workloads:
        sb3 = bench.best_sb3(name)
        steady.append(bench.steady(name, sb3, args.rounds))
        if not args.no_whole and not WORKLOADS[name].atari:
            whole.append(bench.whole(name, sb3))
        print(*steady[-1], *(whole[-1] if whole[-1][0] == name else ()), file=sys.stderr)
    print(columns(steady), columns(whole), sep="\n\n")


if __name__ == "__main__":
    main()
