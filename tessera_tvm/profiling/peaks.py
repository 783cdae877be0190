"""What this machine can do at best, measured with kernels that reach it."""

from __future__ import annotations

import time
from functools import cache
from typing import Any

import numpy as np
from tvm import relax

from tessera_tvm.base.errors import TesseraError
from tessera_tvm.base.logging import LOG
from tessera_tvm.compiler.assemble import assemble
from tessera_tvm.compiler.lowering import Lowering
from tessera_tvm.compiler.options import check_options
from tessera_tvm.frontends.relax import import_relax
from tessera_tvm.runtime.model import CompiledModel

PRECISIONS = {"bfloat16": "bf16", "float16": "fp16", "int8": "int8"}
_FEWEST_TRIES, _SECONDS = 5, 0.4


def _least_seconds(left: Any, right: Any, is_weight: bool, **options: Any) -> float | None:
    """Of the slowest kernel of one matmul, at its best."""
    given = [left] if is_weight else [left, right]
    inputs = [relax.Var("x", relax.TensorType(x.shape, x.dtype.name)) for x in given]
    blocks = relax.BlockBuilder()
    with blocks.function("main", inputs):
        second = relax.const(right, right.dtype.name) if is_weight else inputs[1]
        blocks.emit_func_output(blocks.emit(relax.op.matmul(inputs[0], second)))
    try:
        artifact = assemble(Lowering(import_relax(blocks.get()), check_options(**options)))
        model = CompiledModel(artifact, options["threads"])
        times, stop = list[float](), time.perf_counter() + _SECONDS
        while len(times) < _FEWEST_TRIES or time.perf_counter() < stop:
            times.append(max(x for _, x in model._profile(tuple(given), 1)))
        return min(times)
    except TesseraError as error:
        LOG.warning("cannot measure this machine's peak: %s", error.message)
        return None


@cache
def arithmetic(device: str, threads: int, dtype: str) -> float | None:
    """FLOPs a second, in a matmul that suits the caches."""
    rows, depth, columns = (168 * threads, 512, 512) if device == "cpu" else (4096,) * 3
    stored = "float64" if dtype == "float64" else "float32"
    operands = np.ones((rows, depth), stored), np.ones((depth, columns), stored)
    options = {"target": device, "threads": threads, "precision": PRECISIONS.get(dtype)}
    seconds = _least_seconds(*operands, True, **options)
    return seconds and 2 * rows * depth * columns / seconds


@cache
def bandwidth(device: str, threads: int) -> float | None:
    """Bytes a second, in a product of a vector and a matrix that no usual cache holds."""
    matrix, vector = np.ones((1 << 14, 4096), np.float32), np.ones((4096, 1), np.float32)
    seconds = _least_seconds(matrix, vector, False, target=device, threads=threads)
    return seconds and matrix.nbytes / seconds
