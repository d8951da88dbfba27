import psutil
import pytest

from berth.devices import host

V2, V1 = "0::/job/step\n", "4:memory:/job/step\n1:cpu,cpuacct:/job/step\n"


@pytest.mark.parametrize(
    ("cgroup", "files", "cores", "memory"),
    [
        (V2, {"job/step/cpu.max": "250000 100000", "job/step/memory.max": "4096"}, 3, 4096),
        (V2, {"job/step/cpu.max": "max 100000", "job/cpu.max": "100000 100000"}, 1, None),
        (V2, {"job/step/memory.max": "max", "job/memory.max": "99"}, 16, 99),
        (
            V1,
            {"cpu/job/cpu.cfs_quota_us": "200000", "cpu/job/cpu.cfs_period_us": "100000"},
            2,
            None,
        ),
        (V1, {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16, None),
        (V1, {"memory/memory.limit_in_bytes": "777"}, 16, 777),  # a container's view
        (V1, {"memory/job/memory.limit_in_bytes": "9223372036854771712"}, 16, None),
    ],
)
def test_cgroup_limits(tmp_path, monkeypatch, cgroup, files, cores, memory):
    monkeypatch.setattr(host, "affinity", lambda: range(16))
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": cgroup, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert host.usable_cores(tmp_path) == cores
    assert host.usable_memory(tmp_path) == (memory or psutil.virtual_memory().total)


def test_torchs_build_is_read_from_its_files():
    import torch

    assert host.torch_cuda_version() == torch.version.cuda
