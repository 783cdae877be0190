"""Measures this machine's peak FLOP rate and memory bandwidth, with kernels that reach them."""

import time
from functools import cache

import numpy as np
from tvm import relax, transform

from tessera_tvm.base.errors import TesseraError
from tessera_tvm.base.logging import LOG
from tessera_tvm.compiler.assemble import assemble
from tessera_tvm.compiler.lowering import Lowering
from tessera_tvm.compiler.options import check_options
from tessera_tvm.frontends.relax import import_relax
from tessera_tvm.runtime.model import CompiledModel

PRECISIONS = {"bfloat16": "bf16", "float16": "fp16", "int8": "int8"}
_FEWEST_TRIES, _SECONDS = 5, 0.4


def _best_seconds(
    left: np.ndarray, right: np.ndarray, is_weight: bool, device: str, threads: int, dtype: str = ""
) -> float | None:
    """Compiles `left @ right`, and returns the best time of its slowest kernel."""
    given = [left] if is_weight else [left, right]
    inputs = [relax.Var("x", relax.TensorType(x.shape, x.dtype.name)) for x in given]
    blocks = relax.BlockBuilder()
    with blocks.function("main", inputs):
        second = relax.const(right, right.dtype.name) if is_weight else inputs[1]
        blocks.emit_func_output(blocks.emit(relax.op.matmul(inputs[0], second)))
    try:
        with transform.PassContext():  # the machine's peak does not depend on the user's context
            options = check_options(device, threads=threads, precision=PRECISIONS.get(dtype))
        model = CompiledModel(assemble(Lowering(import_relax(blocks.get()), options)), threads)
        times, stop = list[float](), time.perf_counter() + _SECONDS
        while len(times) < _FEWEST_TRIES or time.perf_counter() < stop:
            times.append(max(x for _, x in model._profile(tuple(given), 1)))
        return min(times)
    except TesseraError as error:
        LOG.warning("cannot measure this machine's peak: %s", error.message)
        return None


@cache
def flop_rate(device: str, threads: int, dtype: str) -> float | None:
    """Returns the FLOPs per second of a GEMM whose sizes suit the caches."""
    m, k, n = (168 * threads, 512, 512) if device == "cpu" else (4096,) * 3
    stored = "float64" if dtype == "float64" else "float32"
    left, right = np.ones((m, k), stored), np.ones((k, n), stored)
    seconds = _best_seconds(left, right, True, device, threads, dtype)
    return seconds and 2 * m * n * k / seconds


@cache
def bandwidth(device: str, threads: int) -> float | None:
    """Returns the bytes per second of a GEMV whose matrix is too large for any usual cache."""
    matrix, vector = np.ones((1 << 14, 4096), np.float32), np.ones((4096, 1), np.float32)
    seconds = _best_seconds(matrix, vector, False, device, threads)
    return seconds and matrix.nbytes / seconds
