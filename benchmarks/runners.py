"""For each runtime, builds a function that runs a model once in float32."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

Call = Callable[[], Any]

_TARGET = "BENCHMARK_TARGET"
AVX2_VARIABLES = {
    _TARGET: "cpu:x86-64-v3",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
}


def eager(module: Any, inputs: tuple[Any, ...], threads: int) -> Call:
    return lambda: module(*inputs)


def inductor(module: Any, inputs: tuple[Any, ...], threads: int) -> Call:
    import torch

    # Freezing lets Inductor fold and pack the weights, as the other compilers do.
    return eager(torch.compile(module, options={"freezing": True}), inputs, threads)


def tessera(module: Any, inputs: tuple[Any, ...], threads: int) -> Call:
    import tessera_tvm

    model = tessera_tvm.compile(
        module, inputs, target=os.environ.get(_TARGET, "cpu"), threads=threads
    )
    return eager(model, inputs, threads)


def tessera_onnx(path: str, inputs: list[np.ndarray], threads: int) -> Call:
    import tessera_tvm

    model = tessera_tvm.compile(path, target=os.environ.get(_TARGET, "cpu"), threads=threads)
    return lambda: model(*inputs)


def onnx_runtime(path: str, inputs: list[np.ndarray], threads: int) -> Call:
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, settings, providers=["CPUExecutionProvider"])
    by_name = dict(zip((value.name for value in session.get_inputs()), inputs, strict=True))
    return lambda: session.run(None, by_name)[0]


def open_vino(path: str, inputs: list[np.ndarray], threads: int, precision: str = "f32") -> Call:
    sys.modules["openvino_telemetry"] = None  # stops OpenVINO from sending telemetry on import
    import openvino

    # By default, OpenVINO computes in bfloat16 on the CPUs that have it.
    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": precision}
    request = openvino.compile_model(path, "CPU", settings).create_infer_request()
    return lambda: request.infer(inputs, share_inputs=True, share_outputs=True)[0]


FROM_TORCH = {"tessera": tessera, "eager": eager, "inductor": inductor}
FROM_ONNX = {"tessera-onnx": tessera_onnx, "onnxruntime": onnx_runtime, "openvino": open_vino}
OURS = ("tessera", "tessera-onnx")
PEERS = ("eager", "inductor", "onnxruntime", "openvino")
