"""A Hydra application that is not Berth. `job` is a number of seconds to work, or what to do."""

import ctypes
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig


@hydra.main(version_base=None)
def main(config):
    cuda = ctypes.CDLL("libcuda.so.1")
    if cuda.cuInit(0) == 0:
        cuda.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), 0)
    report = Path(f"seen-{os.getpid()}.json")
    seen = {"job": config.job, "start": time.time(), "environ": dict(os.environ)}
    seen["number"] = HydraConfig.get().job.num
    report.write_text(json.dumps(seen))
    os.environ["LEFT_BEHIND"] = "1"
    act(config.job)
    report.write_text(json.dumps({**seen, "end": time.time()}))
    return 10 * seen["number"]


def act(job):
    if job == "raise":
        raise ZeroDivisionError("a job's own bug")
    if job == "segfault":
        ctypes.string_at(0)
    elif job == "_exit":
        os._exit(7)
    elif job == "exit":
        sys.exit(3)
    elif job == "oom":
        os.kill(os.getpid(), signal.SIGKILL)
    elif job == "flaky":
        if not Path("tried").exists():
            Path("tried").touch()
            os._exit(1)
    elif job == "parent":
        Path(f"seen-{subprocess.Popen(['sleep', '300']).pid}.json").write_text("{}")
        time.sleep(300)
    elif str(job).startswith("until_"):
        while not Path(job.removeprefix("until_")).exists():
            time.sleep(0.02)
    else:
        time.sleep(job)


if __name__ == "__main__":
    main()
