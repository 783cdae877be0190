"""Threads under OpenMP's variables, in Python and in C++."""

import os
import subprocess

import pytest

from tessera_tvm.base import config

CPUS = sorted(os.sched_getaffinity(0))[:2]
BOTH = ",".join(map(str, CPUS))

# It prints what embedded.cpp does: how many CPUs the caller may use, and then each worker.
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
