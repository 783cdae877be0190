"""Compares int8 and bfloat16 with other runtimes, by latency and by error against float32.

For int8, the other runtimes and `tessera-onnx` run a file from ONNX Runtime's quantizer: dynamic
for transformers, and calibrated for convolutional networks. `tessera` does its own quantization.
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
from benchmarks.common import fresh_process, markdown_table
from benchmarks.runners import FROM_ONNX, OURS, eager, open_vino
from tessera_tvm.base.config import usable_cores

RUNNERS = {"int8": (*OURS, "onnxruntime", "openvino"), "bf16": ("tessera", "openvino")}


def quantize(case: str, folder: Path) -> None:
    import onnx
    from onnxruntime import quantization

    logging.disable(logging.WARNING)
    model = onnx.load(folder / "model.onnx")
    del model.graph.value_info[:]  # some conflict with the quantizer's own shape inference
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


def start(case: str, runner: str, precision: str, folder: Path) -> float:
    """Builds a runner, and returns the norm of its error relative to the output's norm."""
    threads, arrays = usable_cores(), list(np.load(folder / "inputs.npz").values())
    if runner == "tessera":
        import tessera_tvm

        module, inputs = CASES[case].load()
        model = tessera_tvm.compile(module, inputs, precision=precision)
        compare._call = eager(model, inputs, threads)
    elif precision == "bf16":
        compare._call = open_vino(str(folder / "model.onnx"), arrays, threads, precision)
    else:
        compare._call = FROM_ONNX[runner](str(folder / "int8.onnx"), arrays, threads)
    expected = np.load(folder / "expected.npy")
    return float(np.linalg.norm(np.asarray(compare._call()) - expected) / np.linalg.norm(expected))


def measure(case: str, precision: str, turns: int) -> list[str]:
    runners = RUNNERS[precision]
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        with fresh_process() as process:
            process.submit(compare.prepare, case, folder, True).result()
            if precision == "int8":
                process.submit(quantize, case, folder).result()
        processes = {runner: stack.enter_context(fresh_process()) for runner in runners}
        started = {x: processes[x].submit(start, case, x, precision, folder) for x in runners}
        errors = {name: future.result() for name, future in started.items()}
        times: dict[str, list[float]] = {name: [] for name in runners}
        for _ in range(turns):
            for name, process in processes.items():
                time.sleep(compare.PAUSE_SECONDS)
                times[name].append(1e3 * process.submit(compare.take_turn).result())
    ms = {name: statistics.median(values) for name, values in times.items()}
    best = min(ms[name] for name in runners if name not in OURS)
    ratios = [f"{best / ms[name]:.2f}x" for name in runners if name in OURS]
    return [case, *(f"{ms[x]:.2f} ({errors[x]:.2%})" for x in runners), *ratios]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("precision", choices=RUNNERS)
    parser.add_argument("cases", nargs="*", default=["minilm", "resnet50", "vit"])
    parser.add_argument("--turns", type=int, default=5)
    args = parser.parse_args()
    rows = [measure(case, args.precision, args.turns) for case in args.cases]
    runners = RUNNERS[args.precision]
    ratios = [f"{name} / best peer" for name in runners if name in OURS]
    print(markdown_table([f"{args.precision}: ms (error)", *runners, *ratios], rows))


if __name__ == "__main__":
    main()
