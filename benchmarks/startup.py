"""Times the way from a new process to a first result, with empty caches and with full ones.

An ONNX file is timed as a whole process, imports and exit included. A PyTorch module is timed from
the call of `compile`, in a process that has imported PyTorch and loaded the module, but no more.
"""

from __future__ import annotations

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.cases import CASES, FILES
from benchmarks.common import in_fresh_process, markdown_table, progress

TURNS = 3
_FILES = {"minilm": replace(FILES["minilm-int8"], file="onnx/model.onnx"), **FILES}
_INPUTS = "import sys, numpy as np; inputs = [np.load(x) for x in sys.argv[2:]]"
_SESSION = """
import {} as ort
session = ort.InferenceSession(sys.argv[1])
session.run(None, dict(zip([x.name for x in session.get_inputs()], inputs)))
"""
_OURS, _ONNX_RUNTIME = map(_SESSION.format, ("tessera_tvm.session", "onnxruntime"))
_OPENVINO = """
sys.modules["openvino_telemetry"] = None
import openvino
openvino.compile_model(sys.argv[1], "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(inputs)
"""


def process_seconds(program: str, arguments: list[str], cache: Path) -> float:
    command = [sys.executable, "-c", _INPUTS + program, *arguments]
    start = time.perf_counter()
    subprocess.run(command, check=True, env=os.environ | {"TESSERA_CACHE_DIR": str(cache)})
    return time.perf_counter() - start


def file_row(name: str, folder: Path) -> list[str]:
    arguments = [_FILES[name].download()]
    for number, array in enumerate(_FILES[name].inputs(np.random.default_rng(0))):
        arguments.append(str(folder / f"{number}.npy"))
        np.save(arguments[-1], array)
    programs = _OURS, _OURS, _ONNX_RUNTIME, _OPENVINO
    turns = [
        [process_seconds(program, arguments, folder / f"{name}-{turn}") for program in programs]
        for turn in range(TURNS)
    ]
    cold, cached, onnx_runtime, openvino = map(statistics.median, zip(*turns, strict=True))
    times = (f"{x:.2f}" for x in (cold, cached, onnx_runtime, openvino))
    return [name, *times, f"{cold / openvino:.1f}x", f"{cached / onnx_runtime:.2f}x"]


def module_seconds(case: str, cache: Path | None) -> float:
    """Returns the seconds of `compile` with this cache, or else those of `torch.export` alone."""
    import torch

    module, inputs = CASES[case].load()
    start = time.perf_counter()
    if cache is None:
        torch.export.export(module, inputs)
    else:
        os.environ["TESSERA_CACHE_DIR"] = str(cache)
        import tessera_tvm

        tessera_tvm.compile(module, inputs)
    return time.perf_counter() - start


def module_row(case: str, folder: Path) -> list[str]:
    caches = folder / f"{case}-module", folder / f"{case}-module", None
    return [case, *(f"{in_fresh_process(module_seconds, case, x):.2f}" for x in caches)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--files", nargs="*", choices=_FILES, default=list(_FILES))
    modules = ["minilm", "distilgpt2", "resnet50", "vit", "whisper-encoder"]
    parser.add_argument("--modules", nargs="*", choices=CASES, default=modules)
    args = parser.parse_args()
    file_header = ["ONNX file, s", "Cold", "Cached", "ONNX Runtime", "OpenVINO"]
    file_header += ["Cold / OpenVINO", "Cached / ONNX Runtime"]
    module_header = ["PyTorch module, s", "Cold", "Cached", "`torch.export` alone"]
    with tempfile.TemporaryDirectory() as folder:
        for header, row, names in (
            (file_header, file_row, args.files),
            (module_header, module_row, args.modules),
        ):
            rows = []
            for name in names:
                rows.append(row(name, Path(folder)))
                progress(*rows[-1])
            print(markdown_table(header, rows), end="\n\n")
    if sys.dont_write_bytecode:
        print("Python was told to write no bytecode.")


if __name__ == "__main__":
    main()
