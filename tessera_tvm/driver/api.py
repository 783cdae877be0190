"""`compile`: checks the options, imports the model, and builds it for each target."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from tvm import ir

from tessera_tvm.base.logging import LOG
from tessera_tvm.compiler import recent
from tessera_tvm.compiler.assemble import check_toolchain
from tessera_tvm.compiler.cache import assemble_cached
from tessera_tvm.compiler.options import TargetSpec, as_tuple, check_options, check_targets
from tessera_tvm.compiler.program import Program, Subgraph, import_model
from tessera_tvm.passes.context import Options
from tessera_tvm.passes.schedule import tuned
from tessera_tvm.runtime import variants
from tessera_tvm.runtime.artifact import Artifact
from tessera_tvm.runtime.model import CompiledModel, check_timeout
from tessera_tvm.tuning.api import quick_tune


def compile(
    source: object,
    example_inputs: object = None,
    *,
    target: TargetSpec | Sequence[TargetSpec] = "cpu",
    dynamic_shapes: object = None,
    opt_level: int | None = None,
    precision: str | None = None,
    keep_float32: Iterable[str] = (),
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
        disabled_passes: Names of passes or single rules to leave out.
        extra_passes: TVM passes to run on Graph IR, after the sanitizers.
        threads: How many cores a call uses. By default, all that the process may use.
        guards: Whether indices and integer divisors are checked as the model runs.
        timeout: The seconds after which a call is stopped, at its next kernel or iteration.
        emulate: Run a GPU's kernels on the CPU, slowly, and check every access that they make.

    Raises:
        TesseraError: With the phase that failed, the location in the model, and hints.
    """
    # These may be iterators, and every target needs them.
    disabled, extra, kept = map(as_tuple, (disabled_passes, extra_passes, keep_float32))
    wanted = [
        check_options(
            one,
            opt_level=opt_level,
            precision=precision,
            keep_float32=kept,
            disabled_passes=disabled,
            extra_passes=extra,
            threads=threads,
            guards=guards,
            emulate=emulate,
        )
        for one in check_targets(target)
    ]
    check_timeout(timeout)
    for options in wanted:
        check_toolchain(options.target)
    program = import_model(source, example_inputs, dynamic_shapes=dynamic_shapes)
    artifacts: list[Artifact] = []
    for options in wanted:
        options = replace(options, whole_model=not isinstance(program, Subgraph))
        artifacts.append(_share_weights(_build(program, options, example_inputs), artifacts))
    model = CompiledModel(variants.choose(artifacts), threads, timeout)
    LOG.info("compiled %r", model)
    return recent.remember(model)


def _build(program: Program, options: Options, example_inputs: object) -> Artifact:
    if options.opt_level == 3 and tuned.CHOICE not in options.disabled:
        return quick_tune(program._imported, options, example_inputs)
    return assemble_cached(program._imported, options)


def _share_weights(artifact: Artifact, earlier: list[Artifact]) -> Artifact:
    """Makes an artifact use an earlier target's array of weights, if the two are equal."""
    equal = (x.weights for x in earlier if variants.same_bytes(x.weights, artifact.weights))
    return replace(artifact, weights=next(equal, artifact.weights))
