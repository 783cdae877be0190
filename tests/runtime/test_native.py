"""The thread pool, the heap and failures, driven by kernels.c."""

import gc
import os
import resource
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from tessera_tvm import errors
from tessera_tvm.runtime.model import CompiledModel

PLAIN, FAIL_CHECK, FAIL_IN_TASK, EXHAUST_IN_TASK, NEGATIVE_SIZE, CHURN, REPEAT, NEST = range(8)


def check(model, n, mode=PLAIN):
    x = (np.arange(n) % 17 - 8).astype(np.float32)
    expected = x * (6000 if mode == REPEAT else 3)
    y, kept = model(x, mode)
    np.testing.assert_array_equal(y, expected)
    np.testing.assert_array_equal(kept, expected[expected > 0])


def threads():
    return set(os.listdir("/proc/self/task"))


def mapped_libraries():
    return Path("/proc/self/maps").read_text().count("tessera-model")


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


@pytest.mark.parametrize("count", [1, 2, 3, 16])
def test_every_task_runs_once(artifact, count):
    model = CompiledModel(artifact, threads=count)
    for n in (0, 1, 2, 5, 100, 4095, 4096, 100_003):
        check(model, n)
    for n in (1, 7, 300):
        check(model, n, REPEAT)
        check(model, n, NEST)


def test_workers_start_late_and_end_with_the_model(artifact):
    gc.collect()
    before, libraries = threads(), mapped_libraries()
    model = CompiledModel(artifact, threads=4)
    assert threads() <= before
    check(model, 100)
    workers = threads() - before
    assert len(workers) == 3
    assert mapped_libraries() > libraries
    del model
    assert mapped_libraries() == libraries
    while workers & threads():  # Linux lists a thread for a moment after it is joined
        time.sleep(0.001)


def test_several_callers_share_a_model(model):
    with ThreadPoolExecutor(6) as callers:
        list(callers.map(lambda n: check(model, n, REPEAT if n % 10 == 0 else PLAIN), range(200)))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_starts_its_own_workers(model):
    check(model, 1000)
    with ThreadPoolExecutor(1) as caller:
        running = caller.submit(check, model, 4000, REPEAT)
        if not (child := os.fork()):
            status = 1
            try:
                signal.alarm(60)
                check(model, 1000, REPEAT)
                status = 0 if len(threads()) == 3 else 2
            finally:
                os._exit(status)
        running.result()
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize(
    ("mode", "code", "message", "line"),
    [
        (FAIL_CHECK, "E_ILLEGAL_ADDRESS", "index -900", 7),
        (FAIL_IN_TASK, "E_UNKNOWN", "the last task gave up", 3),
        (EXHAUST_IN_TASK, "E_OOM", f"{1 << 50:,} bytes", 3),
        (NEGATIVE_SIZE, "E_OOM", "-8 bytes", 3),
    ],
)
def test_a_failure_names_its_site_and_leaves_the_model_working(model, mode, code, message, line):
    for _ in range(20):
        with pytest.raises(errors.RuntimeError, match=message) as caught:
            check(model, 900, mode)
        assert (caught.value.code, caught.value.where) == (code, f"net.py:{line}")
        check(model, 900)


def test_memory_stays_flat(model):
    check(model, 200_000, CHURN)
    before = resident_bytes()
    for n in range(100_000, 200_000, 200):
        model(np.ones(n, np.float32), PLAIN)
    check(model, 200_000, CHURN)
    assert resident_bytes() - before < 32 << 20  # keeping each size would take 900 MB


def test_the_memory_of_a_thread_goes_with_it(model):
    def call_from_new_thread():
        with ThreadPoolExecutor(1) as caller:
            caller.submit(model, x, PLAIN).result()

    x = np.ones(1 << 20, np.float32)
    # New threads take glibc's arenas in turn, and each arena keeps what was last freed in it.
    for _ in range(16 * os.cpu_count()):
        call_from_new_thread()
    before = resident_bytes()
    for _ in range(30):
        call_from_new_thread()
    assert resident_bytes() - before < 60 << 20  # each thread used 12 MB


def test_a_profile_covers_each_site(model):
    profile = model._profile((np.ones(1000, np.float32), PLAIN), repeats=3)
    assert [site.kernel for site, _ in profile] == ["scale", "keep"]
    assert all(seconds > 0 for _, seconds in profile)
