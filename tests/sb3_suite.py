"""Run SB3's own test suite, with Berth's six algorithms and SubprocVecEnv in place of its own.

The suite comes from SB3's source distribution, which is fetched into the virtual environment.
Arguments go to pytest. This file is also the pytest plugin that swaps the classes.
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
ALGORITHMS = ("A2C", "DDPG", "DQN", "PPO", "SAC", "TD3")


def pytest_configure():
    import stable_baselines3

    import berth

    ours = {name: getattr(berth, name) for name in (*ALGORITHMS, "SubprocVecEnv")}
    homes = [stable_baselines3, *(getattr(stable_baselines3, n.lower()) for n in ALGORITHMS)]
    homes += [
        importlib.import_module(f"stable_baselines3.common.{n}") for n in ("vec_env", "env_util")
    ]
    for home in homes:
        vars(home).update({name: kind for name, kind in ours.items() if name in vars(home)})


def pytest_collection_modifyitems(items):
    """The manual lists the tests that cannot pass. On another machine, some of them may."""
    listed = re.findall(
        r"(?m)^\| `(test_\w+\.py::.+?)` \| (.+) \|$", (ROOT / "docs/python.md").read_text()
    )
    for item in items:
        for name, reason in listed:
            if re.match(rf"tests/{re.escape(name)}(\[|$)", item.nodeid):
                item.add_marker(pytest.mark.xfail(reason=reason))


def fetched():
    version = importlib.metadata.version("stable-baselines3")
    cache = Path(sys.prefix, "sb3-suite")
    source = cache / f"stable_baselines3-{version}"
    if not source.exists():
        pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", cache]
        only_source = ["--no-binary", "stable-baselines3", f"stable-baselines3=={version}"]
        subprocess.run([*pip, *only_source], check=True)
        with tarfile.open(f"{source}.tar.gz") as archive:
            # Not the package itself: the installed one is what is tested.
            wanted = [m for m in archive if re.match(r"[^/]+/(tests/|pyproject\.toml)", m.name)]
            archive.extractall(cache, wanted, filter="data")
    return source


if __name__ == "__main__":
    here = os.pathsep.join([str(ROOT), str(ROOT / "tests")])
    plugin = ["-p", "sb3_suite", "-p", "no:cacheprovider", "-m", "not expensive"]
    variables = os.environ | {
        "PYTHONPATH": here,
        "OMP_NUM_THREADS": "1",
        "SDL_VIDEODRIVER": "dummy",
    }
    command = [sys.executable, "-m", "pytest", *plugin, *sys.argv[1:]]
    sys.exit(subprocess.run(command, cwd=fetched(), env=variables).returncode)
