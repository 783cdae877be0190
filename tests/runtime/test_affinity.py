"""The default threads and their cores, under OpenMP's variables and cgroup quotas."""

import os
import subprocess

import pytest

from tessera_tvm.base import config

CPUS = sorted(os.sched_getaffinity(0))[:2]
BOTH = ",".join(map(str, CPUS))

# Like embedded.cpp, this prints how many CPUs the caller may use, and likewise for each worker.
SCRIPT = """
import os, sys, numpy, tessera_tvm
earlier = set(os.listdir("/proc/self/task"))
model = tessera_tvm.load(sys.argv[1])
model(numpy.ones(20000, "int64"))
workers = set(os.listdir("/proc/self/task")) - earlier
assert model.threads == 1 + len(workers)
print(*(len(os.sched_getaffinity(int(thread))) for thread in (0, *workers)))
"""


@pytest.mark.skipif(config.usable_cores() < 2, reason="needs two cores")
@pytest.mark.parametrize(
    ("variables", "taskset", "expected"),
    [
        (["OMP_PROC_BIND=close", "OMP_PLACES=threads"], BOTH, [1, 2]),
        ([f"GOMP_CPU_AFFINITY={BOTH}"], BOTH, [1, 2]),
        (["OMP_PROC_BIND=spread"], str(CPUS[-1]), [1]),
        ([f"GOMP_CPU_AFFINITY={BOTH}"], str(CPUS[0]), [1]),
        (["OMP_NUM_THREADS=1"], BOTH, [2]),
        (["OMP_NUM_THREADS=64"], BOTH, [2, 2]),
    ],
)
def test_workers_get_every_place_within_taskset(
    programs, bare_python, samples, variables, taskset, expected
):
    settings = ["LD_PRELOAD=libgomp.so.1", *variables]
    python = [*bare_python[:2], *settings, *bare_python[2:], "-c", SCRIPT]
    for command in (python, ["env", "-i", *settings, programs / "embedded", "threads"]):
        printed = subprocess.check_output(["taskset", "-c", taskset, *command, samples[1]])
        assert list(map(int, printed.split())) == expected


@pytest.mark.parametrize(
    ("text", "expected"), [("3", 3), (" 2,1", 2), ("99", 8), ("", 8), ("0", 8), ("2x", 8)]
)
def test_omp_num_threads_lowers_the_default(monkeypatch, text, expected):
    monkeypatch.setattr(config, "usable_cores", lambda: 8)
    monkeypatch.setenv("OMP_NUM_THREADS", text)
    assert config.default_threads() == expected


def test_quotas_come_from_both_cgroup_versions_and_from_ancestors(tmp_path):
    files = {
        "membership": "0::/pod/box\n3:cpu,cpuacct:/job\n2:memory:/job\n",
        "pod/box/cpu.max": "max 100000\n",
        "pod/cpu.max": "150000 100000\n",
        "cpu/job/cpu.cfs_quota_us": "300000\n",
        "cpu/job/cpu.cfs_period_us": "100000\n",
        "cpu/cpu.cfs_quota_us": "-1\n",
        "cpu/cpu.cfs_period_us": "100000\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(config.cpu_quotas(tmp_path / "membership", tmp_path)) == [1.5, 3.0]
