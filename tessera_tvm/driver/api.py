"""`compile` and `import_model`."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, TypeVar

from tessera_tvm.base.errors import OptionError
from tessera_tvm.base.logging import LOG
from tessera_tvm.compiler import progress
from tessera_tvm.compiler.assemble import check_toolchain
from tessera_tvm.compiler.cache import assemble_once
from tessera_tvm.compiler.options import Options, check_options, check_targets, several
from tessera_tvm.compiler.program import Program, Subgraph
from tessera_tvm.frontends.sources import export_source
from tessera_tvm.passes.schedule import tuned
from tessera_tvm.runtime import variants
from tessera_tvm.runtime.artifact import Artifact
from tessera_tvm.runtime.model import CompiledModel, check_timeout

Made = TypeVar("Made")

_latest: deque[weakref.ref[Any]] = deque(maxlen=16)


def _noted(made: Made) -> Made:
    _latest.append(weakref.ref(made))
    return made


def latest() -> Any:
    """The newest model or program that still exists; None if there is none."""
    return next(filter(None, (reference() for reference in reversed(list(_latest)))), None)


def import_model(source: Any, example_inputs: Any = None, *, dynamic_shapes: Any = None) -> Program:
    """Export and import a model, without compiling it. The arguments are those of `compile`."""
    if not isinstance(source, Program):
        progress.announce("export", "read or trace the model")
        exported = export_source(source, example_inputs, dynamic_shapes)
        progress.announce("import", "convert its operators")
        return _noted(Program(exported.convert()))
    if dynamic_shapes is not None:
        raise OptionError(
            "a Program's shapes were fixed when it was imported",
            where="dynamic_shapes",
            hints=["give dynamic_shapes to import_model"],
        )
    return source


def compile(
    source: Any,
    example_inputs: Any = None,
    *,
    target: Any = "cpu",
    dynamic_shapes: Any = None,
    opt_level: int | None = None,
    precision: str | None = None,
    keep_float32: Iterable[str] = (),
    disabled_passes: Iterable[str] = (),
    extra_passes: Iterable[Any] = (),
    threads: int | None = None,
    guards: bool = True,
    timeout: float | None = None,
    emulate: bool = False,
) -> CompiledModel:
    """Compile a model into one that is called like it.

    Args:
        source: A `torch.nn.Module`, a function of tensors, an `ExportedProgram`, an ONNX
            `ModelProto`, a Relax `IRModule`, a `Program`, or the path of a `.pt2` or ONNX file.
        example_inputs: A tuple of arguments, or a dict of keyword arguments, to trace with.
        target: "cpu" for this machine, "cuda" or "rocm" for its GPU, one of those with the name of
            another ("cpu:znver4", "cuda:sm_90", "rocm:gfx942"), or a `tvm.target.Target`.
            With a list of CPUs the model holds code for each, and uses the best that can run.
        dynamic_shapes: As `torch.export` takes them. An ONNX file's own just work.
        opt_level: 0 runs plain loops, 1 adds cleanup, vectors and threads, and 2 everything else.
            3 also tunes, for a few seconds, the kernels that have no tuning record yet.
            By default 2, or the level of an enclosing `PassContext` if that is lower.
        precision: What products round their operands to: "tf32", "fp16", "bf16" or "int8"; or
            their weights alone, with "int8-weights" or "int4-weights". The model may be in
            float32, float16 or bfloat16.
        keep_float32: Paths of modules, or names of ONNX nodes, that `precision` leaves alone.
        disabled_passes: Names of passes or single rules to leave out.
        extra_passes: TVM passes to run on Graph IR, after the sanitizers.
        threads: How many cores a call uses. By default, all that the process may use.
        guards: Whether indices and integer divisors are checked as the model runs.
        timeout: The seconds after which a call is stopped, at its next kernel or iteration.
        emulate: Run a GPU's kernels on the CPU, slowly, and check every access that they make.

    Raises:
        TesseraError: With the phase that failed, the place in the model, and hints.
    """
    # These may be iterators, and every target needs them.
    disabled, extra, kept = map(several, (disabled_passes, extra_passes, keep_float32))
    wanted = [
        check_options(one, opt_level, disabled, extra, threads, guards, precision, emulate, kept)
        for one in check_targets(target)
    ]
    check_timeout(timeout)
    for options in wanted:
        check_toolchain(options.target)
    program = import_model(source, example_inputs, dynamic_shapes=dynamic_shapes)
    made: list[Artifact] = []
    for options in wanted:
        options = replace(options, whole_model=not isinstance(program, Subgraph))
        made.append(_sharing_weights(_build(program, options, example_inputs), made))
    model = CompiledModel(variants.choose(made), threads, timeout)
    LOG.info("compiled %r", model)
    return _noted(model)


def _build(program: Program, options: Options, example_inputs: Any) -> Artifact:
    if options.opt_level == 3 and tuned.CHOICE not in options.disabled:
        from tessera_tvm.tuning.api import quick_tune

        return quick_tune(program._imported, options, example_inputs)
    return assemble_once(program._imported, options)


def _sharing_weights(artifact: Artifact, earlier: list[Artifact]) -> Artifact:
    equal = (x.weights for x in earlier if variants.same_bytes(x.weights, artifact.weights))
    return replace(artifact, weights=next(equal, artifact.weights))
