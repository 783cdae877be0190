"""Measures an artifact's overheads: load time, the cost of a call, and memory.

Every figure comes from a new process, and excludes the time to import modules.
"""

from __future__ import annotations

import argparse
import tempfile
import time
import timeit
from pathlib import Path

import numpy as np

import tessera_tvm as tessera
from benchmarks import compare, memory
from benchmarks.cases import CASES
from benchmarks.common import in_fresh_process, markdown_table
from benchmarks.runners import onnx_runtime
from tessera_tvm.base.config import usable_cores


def save(case: str, folder: Path) -> None:
    tessera.compile(*CASES[case].load()).save(folder / "model.tessera")


def running(runner: str, folder: Path) -> tuple[float, int]:
    """Returns the seconds to load the model, and the peak memory over a few calls."""
    import onnxruntime  # noqa: F401

    inputs = list(np.load(folder / "inputs.npz").values())
    before, start = memory.reset_peak(), time.perf_counter()
    if runner == "tessera":
        model = tessera.load(folder / "model.tessera")
        seconds, call = time.perf_counter() - start, lambda: model(*inputs)
    else:
        call = onnx_runtime(str(folder / "model.onnx"), inputs, usable_cores())
        seconds = time.perf_counter() - start
    for _ in range(3):
        call()
    return seconds, memory.status("VmHWM") - before


def call_overhead() -> dict[str, float]:
    import torch

    x = torch.ones(16)
    model = tessera.compile(torch.nn.ReLU().eval(), (x,))
    kernel = sum(seconds for _, seconds in model._profile((x,), 1000))
    calls = {"torch": lambda: model(x), "NumPy": lambda array=x.numpy(): model(array)}  # noqa: B008
    return {
        name: min(timeit.repeat(call, number=5000, repeat=5)) / 5000 - kernel
        for name, call in calls.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("cases", nargs="*", default=["minilm", "resnet50", "vit"])
    rows = []
    for case in parser.parse_args().cases:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            in_fresh_process(compare.prepare, case, folder, True)
            in_fresh_process(save, case, folder)
            (load, ours), (_, theirs) = (
                in_fresh_process(running, x, folder) for x in ("tessera", "onnxruntime")
            )
        rows.append([case, f"{load:.2f}", *(f"{x / 1e6:.0f}" for x in (ours, theirs))])
    header = ["Case", "Load, s", "Peak MB", "ONNX Runtime's peak MB"]
    print(markdown_table(header, rows), end="\n\n")
    for name, seconds in in_fresh_process(call_overhead).items():
        print(
            f"A call with {name} inputs costs {1e6 * seconds:.1f} microseconds beyond its kernel."
        )


if __name__ == "__main__":
    main()
