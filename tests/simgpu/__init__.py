"""A multi-GPU node without GPUs: small C libraries stand in for NVIDIA's at the driver boundary.

    python -m tests.simgpu --mixed -- python -m app plan device=cuda:3 device.learner=cpu
    python -m tests.simgpu --compute -- python -m app device=cuda:3 vecenv=subproc

The libraries prove where processes are placed. With `--compute`, torch computes on the cards too:
on the CPU, under a GPU's rules (device.py). That says nothing of speed, streams or CUDA's kernels.
"""

import os
import subprocess
import uuid
from pathlib import Path

HERE = Path(__file__).resolve().parent
LIBRARIES = {"nvml.c": "libnvidia-ml.so.1", "cuda.c": "libcuda.so.1", "egl.c": "libEGL.so.1"}


def card(index):
    return _uuid("GPU", index)


def mig_slice(index):
    return _uuid("MIG", index)


def _uuid(kind, index):
    return f"{kind}-{uuid.uuid5(uuid.NAMESPACE_OID, f'{kind}{index}')}"


def python_path(*folders):
    return os.pathsep.join(filter(None, [*map(str, folders), os.environ.get("PYTHONPATH")]))


def build(folder):
    for source, name in LIBRARIES.items():
        flags = ["-shared", "-fPIC", f"-Wl,-soname,{name}"]
        subprocess.run(["cc", *flags, "-o", folder / name, HERE / source], check=True)
    return folder


class Node:
    """`mixed` makes card 0 slow, so that CUDA lists it last. `mig` slices the last card.

    With `mig=-1`, that card is in MIG mode and has no slice. torch has no kernels for `old` ones.
    """

    def __init__(
        self,
        folder,
        libraries,
        gpus=4,
        mixed=False,
        busy=(),
        exclusive=(),
        old=(),
        mig=0,
        compute=False,
    ):
        self.folder = folder
        rows = []
        for index in range(gpus):
            slow = mixed and index == 0
            total, name = (16384, "Simulated T4") if slow else (81920, "Simulated A100")
            used = total * 9 // 10 if index in busy else 0
            mode = 3 if index in exclusive else 0
            capability, name = (70, "Simulated V100") if index in old else (80, name)
            state = f"{int(not slow)} {mode} {capability} {int(mig != 0 and index == gpus - 1)}"
            rows.append(f"{card(index)} {total} {used} {state} -1 {name}\n")
        rows += [f"{mig_slice(i)} 10240 0 1 0 80 0 {gpus - 1} Simulated MIG\n" for i in range(mig)]
        (folder / "contexts").mkdir(parents=True, exist_ok=True)
        (folder / "next").write_text("".join(rows))
        (folder / "next").replace(folder / "gpus")
        search = os.pathsep.join(filter(None, [str(libraries), os.environ.get("LD_LIBRARY_PATH")]))
        self.env = {"SIMGPU_DIR": str(folder), "LD_LIBRARY_PATH": search}
        if compute:
            self.env["PYTHONPATH"] = python_path(HERE / "site", HERE.parents[1])

    def contexts(self):
        """The PIDs that have ever opened a context, by card."""
        opened = {}
        for file in (self.folder / "contexts").iterdir():
            opened.setdefault(file.stem, set()).add(int(file.suffix[1:]))
        return opened

    def lose_driver(self):
        (self.folder / "gpus").unlink()
