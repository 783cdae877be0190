"""`compile`, which checks its options and returns the model from the cache or the compiler."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from tessera_tvm.base import progress
from tessera_tvm.base.garbage import seldom_collected
from tessera_tvm.base.logging import LOG
from tessera_tvm.compiler import recent
from tessera_tvm.driver import routes
from tessera_tvm.driver.request import Request
from tessera_tvm.runtime.artifact import Artifact
from tessera_tvm.runtime.model import CompiledModel

if TYPE_CHECKING:
    from tvm import ir

    from tessera_tvm.compiler.options import TargetSpec


def compile(
    source: object,
    example_inputs: object = None,
    *,
    target: TargetSpec | Sequence[TargetSpec] = "cpu",
    dynamic_shapes: object = None,
    opt_level: int | None = None,
    precision: str | None = None,
    keep_float32: Iterable[str] = (),
    calibration: object = None,
    disabled_passes: Iterable[str] = (),
    extra_passes: Iterable[ir.transform.Pass] = (),
    threads: int | None = None,
    guards: bool = True,
    timeout: float | None = None,
    emulate: bool = False,
) -> CompiledModel:
    """Compiles a model. The result takes the same arguments as the source does.

    Args:
        source: A `torch.nn.Module`, a function of tensors, an `ExportedProgram`, an ONNX
            `ModelProto`, a Relax `IRModule`, a `Program`, or the path of a `.pt2` or ONNX file.
        example_inputs: A tuple of arguments, or a dict of keyword arguments, to trace with.
        target: "cpu" for this machine, "cuda" or "rocm" for its GPU, one of those with a named
            architecture ("cpu:znver4", "cuda:sm_90", "rocm:gfx942"), or a `tvm.target.Target`.
            With a list of CPUs the model holds code for each, and uses the best that can run.
        dynamic_shapes: As `torch.export` takes them. An ONNX file's symbolic sizes need none.
        opt_level: 0 runs plain loops, 1 adds cleanup, vectors and threads, and 2 everything else.
            3 also tunes, for a few seconds, the kernels that have no tuning record yet.
            By default 2, or the level of an enclosing `PassContext` if that is lower.
        precision: The dtype to which matmuls and convolutions round their operands: "tf32", "fp16",
            "bf16" or "int8"; or only their weights, with "int8-weights" or "int4-weights". The
            model may be in float32, float16 or bfloat16.
        keep_float32: Paths of modules, or names of ONNX nodes, that `precision` leaves alone.
        calibration: A list of typical calls, each a tuple or a dict of arguments. With
            "int4-weights", the weights are rounded so as to change the results of those the least.
        disabled_passes: Names of passes or single rules to leave out.
        extra_passes: TVM passes to run on Graph IR, after the sanitizers.
        threads: How many cores a call uses. By default, all that the process may use.
        guards: Whether indices and integer divisors are checked as the model runs.
        timeout: The seconds after which a call is stopped, at its next kernel or iteration.
        emulate: Run a GPU's kernels on the CPU, slowly, and check every access that they make.

    Raises:
        TesseraError: With the phase that failed, the location in the model, and hints.
    """
    given = Request(
        target=target,
        opt_level=opt_level,
        precision=precision,
        keep_float32=keep_float32,
        calibration=calibration,
        disabled_passes=disabled_passes,
        extra_passes=extra_passes,
        threads=threads,
        guards=guards,
        emulate=emulate,
        timeout=timeout,
    )
    with compiling(name_of(source)):
        request = given.validated()
        return finish(routes.from_source(source, example_inputs, dynamic_shapes, request), request)


@contextmanager
def compiling(name: str) -> Iterator[None]:
    """Surrounds a compilation, and shows its progress under `name` if it takes long."""
    with progress.shown(name), seldom_collected():
        yield


def finish(artifact: Artifact, request: Request) -> CompiledModel:
    model = CompiledModel(artifact, request.threads, request.timeout)
    LOG.info("compiled %r", model)
    return recent.remember(model)


def name_of(source: object) -> str:
    """Returns what to call a source before it has been read."""
    if isinstance(source, str | os.PathLike):
        return os.path.basename(source)
    return getattr(source, "__name__", type(source).__name__)
