"""Run SB3's or sb3-contrib's own test suite, with Berth's classes in place of theirs.

The first argument names the distribution, and the rest go to pytest. The suite comes from the
source distribution, which is fetched into the virtual environment. This file is also the pytest
plugin that swaps the classes.
"""

import importlib.metadata
import os
import re
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# By distribution: the classes that are swapped, each with the subpackage that also exports it.
ALGORITHMS = {
    "stable-baselines3": {n: n.lower() for n in ("A2C", "DDPG", "DQN", "PPO", "SAC", "TD3")},
    "sb3-contrib": {
        "CrossQ": "crossq",
        "MaskablePPO": "ppo_mask",
        "QRDQN": "qrdqn",
        "RecurrentPPO": "ppo_recurrent",
        "TQC": "tqc",
    },
}
# By distribution: the tests that cannot pass, and why. On another machine, some of them may.
KNOWN_FAILURES = {
    "stable-baselines3": {
        "test_save_load.py::test_save_load": (
            'It expects device="cuda" to fall to the CPU where there is no GPU. Berth raises.'
        ),
        "test_her.py::test_performance_her": (
            "It asks one seed for a success rate above 0.9, and rounding decides that. Over five "
            "seeds, stock SB3 gets 0.24 to 0.98, and Berth 0.14 to 0.96."
        ),
    },
    "sb3-contrib": {
        "test_save_load.py::test_save_load": (
            'For QRDQN, TQC and CrossQ, it too expects device="cuda" to fall to the CPU.'
        ),
        "test_save_load.py::test_save_load_policy[MlpPolicy-CrossQ]": (
            "It expects random digits to differ from batch renormalisation's step counts. Of 20 "
            "seeds, the same 2 fail on stock sb3-contrib and on Berth."
        ),
    },
}
WHICH = "SB3_SUITE"  # the variable that tells the plugin the distribution


def package_of(distribution):
    return distribution.replace("-", "_")


def pytest_configure():
    import berth

    algorithms = ALGORITHMS[os.environ[WHICH]]
    package = package_of(os.environ[WHICH])
    ours = {name: getattr(berth, name) for name in (*algorithms, "SubprocVecEnv")}
    homes = [package, *(f"{package}.{home}" for home in algorithms.values())]
    homes += [f"stable_baselines3.common.{home}" for home in ("vec_env", "env_util")]
    for home in map(importlib.import_module, homes):
        vars(home).update({name: kind for name, kind in ours.items() if name in vars(home)})


def pytest_collection_modifyitems(items):
    for item in items:
        for name, reason in KNOWN_FAILURES[os.environ[WHICH]].items():
            if re.match(rf"tests/{re.escape(name)}(\[|$)", item.nodeid):
                item.add_marker(pytest.mark.xfail(reason=reason))


def fetched(distribution):
    version = importlib.metadata.version(distribution)
    cache = Path(sys.prefix, "sb3-suite")
    source = cache / f"{package_of(distribution)}-{version}"
    if not source.exists():
        pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", cache]
        only_source = ["--no-binary", distribution, f"{distribution}=={version}"]
        subprocess.run([*pip, *only_source], check=True)
        with tarfile.open(f"{source}.tar.gz") as archive:
            # Not the package itself: the installed one is what is tested.
            wanted = [m for m in archive if re.match(r"[^/]+/(tests/|pyproject\.toml)", m.name)]
            archive.extractall(cache, wanted, filter="data")
    return source


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in ALGORITHMS:
        sys.exit(f"Name the suite first: {' or '.join(ALGORITHMS)}.")
    distribution, *arguments = sys.argv[1:]
    here = os.pathsep.join([str(ROOT), str(ROOT / "tests")])
    plugin = ["-p", "sb3_suite", "-p", "no:cacheprovider", "-m", "not expensive"]
    variables = os.environ | {
        WHICH: distribution,
        "PYTHONPATH": here,
        "OMP_NUM_THREADS": "1",
        "SDL_VIDEODRIVER": "dummy",
    }
    command = [sys.executable, "-m", "pytest", *plugin, *arguments]
    sys.exit(subprocess.run(command, cwd=fetched(distribution), env=variables).returncode)
