"""Train the workloads side by side: Berth, stock SB3 at its best, SBX and RLtools."""

import argparse
import compileall
import functools
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path

import berth
from benchmarks.workloads import WORKLOADS
from berth.devices.host import usable_cores
from berth.terminal import columns

_SB3 = "stable_baselines3"
_PATIENCE = 240  # seconds: SB3 is left out of a whole run that would take it longer
_STEADY = ["steps/s", "SB3's best", "Berth", "SB3", "/SB3", "SBX", "/SBX", "RLtools", "/RLtools"]
_WHOLE = ["start to exit", "steps", "Berth, s", "SB3, s", "ratio", "RLtools, s", "ratio"]
_WHOLE += ["Berth, MiB", "SB3, MiB"]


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


class Bench:
    """Runs one workload. Its first run of a library finds that library's compile cache empty."""

    def __init__(
        self,
        name: str,
        device: str = "cpu",
        overrides: tuple[str, ...] = (),
        rltools_python: str | None = None,
    ) -> None:
        self._name = name
        self._workload = WORKLOADS[name]
        self._device = device
        self._overrides = overrides
        self._rltools_python = rltools_python if self._workload.for_rltools else None
        self._cache = tempfile.TemporaryDirectory()

    def whole(self) -> list[str]:
        """Time one run of each from start to exit. Call it first, for the starts to be cold."""
        steps = self._workload.steps.whole
        ours = self._run(Contender("berth"), steps)
        sb3, sb3_speed = self._best_sb3
        stock = self._run(sb3, steps) if steps / sb3_speed < _PATIENCE else None
        rltools = self._run(Contender("rltools"), steps) if self._rltools_python else None
        cells = [self._name, f"{steps:,}", f"{ours.seconds:.1f}"]
        for peer in (stock, rltools):
            if peer:
                cells += [f"{peer.seconds:.1f}", f"{peer.seconds / ours.seconds:.2f}x"]
            else:
                cells += ["-", "-"]
        return [*cells, f"{ours.peak_mib:.0f}", f"{stock.peak_mib:.0f}" if stock else "-"]

    def steady(self, rounds: int) -> list[str]:
        """Give each one's median speed, over rounds in which they take turns."""
        sb3, _ = self._best_sb3
        contenders = [sb3, Contender("berth")]
        if self._rltools_python:
            contenders.append(Contender("rltools"))
        if importlib.util.find_spec("sbx") and not self._workload.atari:
            contenders.append(Contender("sbx", sb3.threads))
        trials = [{who.library: self.speed(who) for who in contenders} for _ in range(rounds)]
        speeds = {name: statistics.median(trial[name] for trial in trials) for name in trials[0]}
        cells = [self._name, f"{sb3.threads} {sb3.vecenv}", f"{speeds['berth']:,.0f}"]
        for peer in (_SB3, "sbx", "rltools"):
            if peer in speeds:
                cells += [f"{speeds[peer]:,.0f}", f"{speeds['berth'] / speeds[peer]:.2f}x"]
            else:
                cells += ["-", "-"]
        return cells

    def speed(self, who: Contender) -> float:
        steps = self._workload.steps
        timed = steps.fast if who.library in ("berth", "rltools") else steps.slow
        return self._run(who, steps.warm_up + timed).speed

    @functools.cached_property
    def _best_sb3(self) -> tuple[Contender, float]:
        """SB3 with its best thread count and vec-env, and its speed."""
        rivals = [Contender(_SB3, count) for count in {1, min(usable_cores(), 8)}]
        speeds = {who: self.speed(who) for who in rivals}
        best = max(speeds, key=speeds.__getitem__)
        # benchmarks.vecenv shows that its workers only slow the cheapest envs down.
        is_cheap = self._workload.env in ("CartPole-v1", "Pendulum-v1")
        if self._workload.n_envs > 1 and not is_cheap:
            with_workers = replace(best, vecenv="subproc")
            speeds[with_workers] = self.speed(with_workers)
            best = max(speeds, key=speeds.__getitem__)
        return best, speeds[best]

    def _run(self, who: Contender, timesteps: int) -> Result:
        cache_variable = "TMPDIR" if who.library == "rltools" else "XDG_CACHE_HOME"
        environ = os.environ | {cache_variable: self._cache.name}
        with tempfile.TemporaryDirectory() as folder:
            command = self._command(who, timesteps, folder)
            log = Path(folder, "log")
            start = time.perf_counter()
            with log.open("wb") as output:
                child = subprocess.Popen(command, env=environ, stdout=output, stderr=output)
            _, child.returncode, usage = os.wait4(child.pid, 0)
            seconds = time.perf_counter() - start
            if child.returncode:
                sys.exit(f"{who} failed on {self._name}:\n{log.read_text()}")
            updates, marks = json.loads(Path(folder, "marks.json").read_text())
        warm_up = self._workload.steps.warm_up
        assert max(map(int, marks)) == timesteps, f"{who} took other steps than {timesteps}"
        assert updates == self._workload.updates_in(timesteps), f"{who} made {updates} updates"
        speed = (timesteps - warm_up) / (marks[str(timesteps)] - marks[str(warm_up)])
        return Result(speed, seconds, usage.ru_maxrss / 1024)

    def _command(self, who: Contender, timesteps: int, folder: str) -> list[str]:
        if who.library == "berth":
            command = [sys.executable, "-m", "benchmarks.clocked", folder]
            command += [*self._workload.overrides(), f"total_timesteps={timesteps}"]
            command += [f"device={self._device}", f"hydra.run.dir={folder}/run"]
            return [*command, *self._overrides]
        if who.library == "rltools":
            assert self._rltools_python
            command = [self._rltools_python, "-m", "benchmarks.rltools_peer"]
            return [*command, self._name, str(timesteps), folder]
        command = [sys.executable, "-m", "benchmarks.peer", who.library, self._name, str(timesteps)]
        return [*command, str(who.threads), who.vecenv, self._device, folder]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    usual = [name for name, workload in WORKLOADS.items() if not workload.atari]
    parser.add_argument("workloads", nargs="*", default=usual, help=", ".join(WORKLOADS))
    parser.add_argument("--device", default="cpu", help="cpu or cuda")
    parser.add_argument("--rounds", type=int, default=3, help="of the steady speeds")
    parser.add_argument("--only", choices=("steady", "whole"), help="whole: from start to exit")
    parser.add_argument("--set", action="append", default=[], help="an override for Berth")
    parser.add_argument(
        "--rltools",
        metavar="PYTHON",
        default=sys.executable if importlib.util.find_spec("rltools") else None,
        help="a Python that has rltools[mkl] and gymnasium (default: this one, if it has them)",
    )
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(WORKLOADS):
        parser.error(f"no workload {unknown.pop()}: choose from {', '.join(WORKLOADS)}")
    # pip has done this for the peers, and a checkout may be set not to do it for itself.
    compileall.compile_dir(Path(berth.__file__).parent, quiet=1)
    steady = [_STEADY]
    whole = [_WHOLE]
    for name in args.workloads:
        bench = Bench(name, args.device, tuple(args.set), args.rltools)
        if args.only != "steady":
            whole.append(bench.whole())
            print(*whole[-1], file=sys.stderr)
        if args.only != "whole":
            steady.append(bench.steady(args.rounds))
            print(*steady[-1], file=sys.stderr)
    print(*(columns(table) for table in (steady, whole) if table[1:]), sep="\n\n")


if __name__ == "__main__":
    main()
