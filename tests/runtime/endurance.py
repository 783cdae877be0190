"""The Python version of `calls` and `loads` in embedded.cpp. Usage: endurance.py CASE MODEL."""

import gc
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import tessera_tvm as tessera


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")


def threads():
    return len(os.listdir("/proc/self/task"))


def mappings():
    return Path("/proc/self/maps").read_text().count("\n")


def failure(model, ids):
    try:
        model(ids)
    except tessera.errors.TesseraError as error:
        return error.code, error.message.split()[1]


def call_sample(model, n, turn):
    ids = np.arange(turn, turn + n) % 3
    if turn % 8 == 1:
        ids[-1] = 3 + turn
        assert failure(model, ids) == ("E_ILLEGAL_ADDRESS", str(3 + turn))
    elif turn % 8 == 3:
        assert failure(model, ids[None]) == ("E_LAUNCH_INVALID_SHAPE", "'ids'")
    elif turn % 8 == 5:
        assert failure(model, ids / 2) == ("E_LAUNCH_INVALID_DTYPE", "'ids'")
    else:
        y, places = model(ids)
        assert y.tobytes() == np.float32(2 * ids).tobytes()
        assert places.tobytes() == ids.nonzero()[0].tobytes()


def calls(path):
    def make(count):
        for turn in range(count):
            call_sample(model, 1 + turn % 37 if turn % 1000 else 20_000, turn)

    model = tessera.load(path, threads=2)
    with ThreadPoolExecutor(4) as callers:
        list(callers.map(make, [2_500] * 4))
        before = resident_bytes()
        list(callers.map(make, [25_000] * 4))
        assert resident_bytes() - before < 3 << 20  # 32 bytes a call


def loads(path):
    def cycle(count):
        for _ in range(count):
            model = tessera.load(path, threads=3)
            call_sample(model, 20_000, 0)
            assert threads() >= idle + 2
            del model
        for _ in range(5000):  # Linux lists a thread for a moment after it is joined
            if threads() == idle:
                break
            time.sleep(0.001)
        assert threads() == idle
        assert "tessera-model" not in Path("/proc/self/maps").read_text()
        files = os.listdir("/proc/self/fd")
        gc.collect()  # after the checks above, which must hold without the collector
        sys._clear_type_cache()  # it keeps a few hundred names, more or fewer by chance
        return len(files), mappings(), resident_bytes(), sys.getallocatedblocks()

    idle = threads()
    before = np.array(cycle(200))
    files, maps, resident, objects = cycle(200) - before
    assert files == 0 and maps < 10 and resident < 1 << 20 and objects < 100, locals()


if __name__ == "__main__":
    {"calls": calls, "loads": loads}[sys.argv[1]](sys.argv[2])
