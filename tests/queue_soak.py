"""Six launchers share three simulated cards, while jobs and launchers are killed and stopped.

Usage: python -m tests.queue_soak [JOBS]
"""

import collections
import contextlib
import json
import os
import random
import signal
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil

from berth.devices.leases import FOLDER_VARIABLE, read_holders
from berth.stored.folder import now, read_record
from berth.stored.journal import JOURNAL, read_jobs
from tests import simgpu
from tests.running import SHORT, Berth, weights

CARDS = [simgpu.card(n) for n in range(3)]
JOB = (*SHORT, "env=my_tasks:Alone", "device=cuda", "device.learner=cpu", "device.threads=1")
JOB += ("total_timesteps=192", "checkpoint.every=32", "eval.every=0", "hydra.launcher.retries=1")
JOB += ("vecenv=dummy",)  # so that one process has all of a job's envs
# The preemptible launchers have a head start, and the others come and go as they are stopped.
LAUNCHERS = {
    "spare": ["hydra.launcher.preemptible=true"],
    "spare-too": ["hydra.launcher.preemptible=true"],
    "any": [],
    "picky": ["hydra.launcher.gpus=[0]"],
    "wide": ["device.count=2"],
    "wide-spare": ["device.count=2", "hydra.launcher.preemptible=true"],
}
FAULTS = ("kill a job", "stop a job", "stop a job", "kill a launcher", "stop a sweep", "suspend")


class Soak:
    def __init__(self, berth, jobs):
        self.berth, self.each = berth, jobs // len(LAUNCHERS)
        self.live, self.asleep = {}, set()  # each launcher's process, and when it began
        self.longest_idle, self.doubled, self.over = 0.0, [], False

    def jobs(self, name):
        folder = self.berth.cwd / name
        return read_jobs(folder) if (folder / JOURNAL).exists() else []

    def launch(self, name):
        new = ["-m", *JOB, f"seed=range({self.each})", *LAUNCHERS[name], f"hydra.sweep.dir={name}"]
        with (self.berth.cwd / f"{name}.out").open("a") as out:
            command = ["resume", name] if self.jobs(name) else new
            self.live[name] = self.berth.start(*command, stdout=out, stderr=out), now()

    def running(self):
        return [name for name, (process, _) in list(self.live.items()) if process.poll() is None]

    def watch(self):
        idle_since = {}
        while not self.over:
            wanted, gathering = set(), False
            for name in set(self.running()) - self.asleep:
                began = self.live[name][1]
                if any(j["status"] == "queued" and j["time"] > began for j in self.jobs(name)):
                    wanted |= set(CARDS[:1] if name == "picky" else CARDS)
                    gathering |= name.startswith("wide")
            holders, moment = read_holders(), time.monotonic()
            if gathering and len(holders) > len(CARDS) - 2:  # one card may be kept for such a job
                wanted = set()
            self.doubled += [held for held in holders.values() if len(held) > 1]
            idle_since = {c: idle_since.get(c, moment) for c in wanted - set(holders)}
            self.longest_idle = max([self.longest_idle, *(moment - t for t in idle_since.values())])
            time.sleep(0.1)

    def strike(self, fault, name, chance):
        process, jobs = self.live[name][0], self.jobs(name)
        if fault == "kill a job":
            with contextlib.suppress(psutil.Error, IndexError):
                chance.choice(psutil.Process(process.pid).children()).kill()
        elif fault == "stop a job":
            status = chance.choice(["queued", "running"])
            for job in [job for job in jobs if job["status"] == status][:1]:
                self.berth("stop", f"{name}/{job['job']}")
        elif fault == "kill a launcher":
            process.kill()
        elif fault == "stop a sweep":
            self.berth("stop", name)
        else:
            self.asleep.add(name)
            process.send_signal(signal.SIGSTOP)
            time.sleep(4)
            process.send_signal(signal.SIGCONT)
            self.asleep.clear()

    def unfinished(self, name):
        folders = (self.berth.cwd / name / str(n) for n in range(self.each))
        return any(read_record(folder).get("status") != "finished" for folder in folders)


def soak(berth, jobs, seed=0):
    """Returns how often each thing happened, and the longest time for which a card idled."""
    berth.on_node(gpus=len(CARDS))
    os.environ[FOLDER_VARIABLE] = berth.env[FOLDER_VARIABLE]
    state, chance, happened = Soak(berth, jobs), random.Random(seed), collections.Counter()
    watcher = threading.Thread(target=state.watch, daemon=True)
    watcher.start()
    while (left := list(filter(state.unfinished, LAUNCHERS))) or state.running():
        for name in [name for name in left if name not in state.running()][:1]:
            state.launch(name)
        time.sleep(chance.uniform(4, 16))
        if targets := [name for name in state.running() if state.jobs(name)]:
            happened[fault := chance.choice(FAULTS)] += 1
            state.strike(fault, chance.choice(targets), chance)
    state.over = True
    watcher.join()
    print(f"A free card waited at most {state.longest_idle:.2f} s for a job that could use it.")

    assert not state.doubled, state.doubled
    assert not (berth.cwd / "held-twice").exists()
    for name in LAUNCHERS:
        lines = (berth.cwd / name / JOURNAL).read_text().splitlines()[1:]
        events = list(map(json.loads, lines))
        ends = collections.Counter(e["job"] for e in events if e.get("status") == "finished")
        assert max(ends.values()) == 1
        happened["gave way"] += sum("preemptions" in event for event in events)
        alike = "wide" if name.startswith("wide") else "any"
        for number in range(state.each):
            folder = berth.cwd / name / str(number)
            assert (folder / "output.log").read_text().count("Finished 192 steps") <= 1
            assert weights(folder) == weights(berth.cwd / alike / str(number))
    return happened, state.longest_idle


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name, Berth(Path(name), simgpu.build(Path(name))) as user:
        counts, idle = soak(user, int(sys.argv[1]) if sys.argv[1:] else 200)
    print(f"No card was held twice, and every job finished once, after: {dict(counts)}")
    assert idle <= 2
