"""int8 beside ONNX Runtime's and OpenVINO's: the time of a call, and the error against float32.

The peers run the file that ONNX Runtime's quantizer makes: dynamic for transformers, and calibrated
for convolutional networks. `tessera-onnx` runs that same file, and `tessera` quantizes for itself.
"""

from __future__ import annotations

import argparse
import logging
import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import compare
from benchmarks.cases import CASES
from benchmarks.common import cpu_name, fresh_process, markdown_table
from benchmarks.runners import FROM_ONNX, eager
from tessera_tvm.config import usable_cores

RUNNERS = ("tessera", "tessera-onnx", "onnxruntime", "openvino")


def quantize(case: str, folder: Path) -> None:
    import onnx
    from onnxruntime import quantization

    logging.disable(logging.WARNING)
    compare.prepare(case, folder, True)
    model = onnx.load(folder / "model.onnx")
    del model.graph.value_info[:]  # the quantizer's own inference disagrees with some
    names, inputs = [x.name for x in model.graph.input], np.load(folder / "inputs.npz").values()
    feeds = iter([dict(zip(names, inputs, strict=True))])

    class Calibration(quantization.CalibrationDataReader):
        def get_next(self) -> Any:
            return next(feeds, None)

    options = {"per_channel": True, "weight_type": quantization.QuantType.QInt8}
    if sum(node.op_type == "Conv" for node in model.graph.node) > 4:
        options["activation_type"] = quantization.QuantType.QUInt8
        quantization.quantize_static(model, folder / "int8.onnx", Calibration(), **options)
    else:
        quantization.quantize_dynamic(model, folder / "int8.onnx", ["MatMul"], **options)


def start(case: str, runner: str, folder: Path, threads: int) -> float:
    """Build a runner, and return the norm of its error relative to the output's."""
    if runner == "tessera":
        import tessera_tvm

        module, inputs = CASES[case].load()
        compare._call = eager(
            tessera_tvm.compile(module, inputs, precision="int8"), inputs, threads
        )
    else:
        arrays = list(np.load(folder / "inputs.npz").values())
        compare._call = FROM_ONNX[runner](str(folder / "int8.onnx"), arrays, threads)
    expected = np.load(folder / "expected.npy")
    return float(np.linalg.norm(np.asarray(compare._call()) - expected) / np.linalg.norm(expected))


def measure(case: str, turns: int) -> list[str]:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        with fresh_process() as process:
            process.submit(quantize, case, folder).result()
        processes = {runner: stack.enter_context(fresh_process()) for runner in RUNNERS}
        started = {
            name: x.submit(start, case, name, folder, usable_cores())
            for name, x in processes.items()
        }
        errors = {name: future.result() for name, future in started.items()}
        times: dict[str, list[float]] = {name: [] for name in RUNNERS}
        for _ in range(turns):
            for name, process in processes.items():
                time.sleep(compare.PAUSE_SECONDS)
                times[name].append(1e3 * process.submit(compare.take_turn).result())
    ms = {name: statistics.median(values) for name, values in times.items()}
    best = min(ms[name] for name in RUNNERS[2:])
    row = [
        case,
        *(f"{ms[x]:.2f} ({errors[x]:.1%})" for x in RUNNERS),
        *(f"{best / ms[x]:.2f}x" for x in RUNNERS[:2]),
    ]
    print(*row, flush=True)
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("cases", nargs="*", default=["minilm", "resnet50", "vit"])
    parser.add_argument("--turns", type=int, default=5)
    args = parser.parse_args()
    rows = [measure(case, args.turns) for case in args.cases]
    print(f"\n{cpu_name()}, {usable_cores()} threads\n")
    print(
        markdown_table(["ms (error)", *RUNNERS, *(f"{x} / best peer" for x in RUNNERS[:2])], rows)
    )


if __name__ == "__main__":
    main()
