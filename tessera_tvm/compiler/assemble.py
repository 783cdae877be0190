"""Finishes a compilation: links the code, computes the weights and builds the artifact."""

import dataclasses
import tempfile
from pathlib import Path

import numpy as np
from tvm import ir, relax

from tessera_tvm.base import progress
from tessera_tvm.base.errors import TesseraError
from tessera_tvm.base.target import GpuTarget, Target
from tessera_tvm.codegen.cpu.machine import machine_of
from tessera_tvm.codegen.link import find_compiler, link, toolchain_error
from tessera_tvm.compiler.kernel_info import kernel_facts
from tessera_tvm.compiler.lowering import Lowering
from tessera_tvm.compiler.weight_writer import writing_weights
from tessera_tvm.ir.equal_weights import EqualWeights
from tessera_tvm.ir.graph import Graph
from tessera_tvm.ir.imported import ImportedModel
from tessera_tvm.ir.types import DTYPES, type_shape
from tessera_tvm.runtime.artifact import Artifact, DeviceCode
from tessera_tvm.runtime.signature import Signature, TensorSpec


def check_toolchain(target: Target) -> None:
    """Raises if a tool that the target needs is missing, so that no work is wasted."""
    find_compiler(target.triple)
    if isinstance(target, GpuTarget):
        from tessera_tvm.codegen.gpu.device_code import check_tools

        check_tools(target)


def assemble(lowering: Lowering) -> Artifact:
    imported, target = lowering.imported, lowering.options.target
    host = target.host if isinstance(target, GpuTarget) else target
    with writing_weights(lowering.weight_layout) as wait_for_weights:
        code = lowering.code()
        library, device = _link(lowering)
        progress.report("compile", "write_weights")
        weights = wait_for_weights()
    return Artifact(
        imported.name,
        _with_result_types(imported.signature, lowering.modules["tile"]),
        library,
        weights,
        _initial_state(imported),
        code.layout.arena_bytes,
        tuple(code.layout.sites),
        machine_of(host, lowering.modules["tile"]),
        lowering.trace,
        device,
        kernel_facts(lowering.modules["schedule"], code),
        lowering.options.numerics,
    )


def _link(lowering: Lowering) -> tuple[bytes, DeviceCode | None]:
    code, target = lowering.code(), lowering.options.target
    progress.report("compile", "link")
    try:
        with progress.timed("linking"), tempfile.TemporaryDirectory(prefix="tessera-") as folder:
            objects = code.write_objects(Path(folder))
            lowering.dumper.dump_objects(objects)
            library = link(objects, target.triple)
        device = code.device.pack(not code.layout.reads_back) if code.device else None
    except TesseraError:
        raise
    except OSError as error:
        hint = "point TMPDIR at a writable folder with free space"
        raise toolchain_error(f"cannot write object files: {error}", hint) from error
    return library, device


def _initial_state(imported: ImportedModel) -> tuple[np.ndarray, ...]:
    """Copies the state's initial values. Equal ones, such as empty caches, share one array."""
    equal = EqualWeights()
    firsts = [equal.first(imported.weights[name]) for _, name in imported.signature.state]
    arrays = {weight: np.array(weight.array()) for weight in set(firsts)}
    return tuple(arrays[weight] for weight in firsts)


def _with_result_types(signature: Signature, module: ir.IRModule) -> Signature:
    """Updates the types of the results, which a sanitizer or a user's pass may have changed."""

    def actual(spec: TensorSpec, ty: relax.TensorType) -> TensorSpec:
        dtype, sizes = str(ty.dtype), type_shape(ty)
        is_storage = dtype == "uint8" and spec.dtype not in DTYPES  # as for a float8 result
        fits = len(sizes) == len(spec.shape) and all(
            stated == size
            for stated, size in zip(spec.shape, sizes, strict=True)
            if isinstance(stated, int) and isinstance(size, int)
        )
        shape = spec.shape if fits else tuple(n if isinstance(n, int) else None for n in sizes)
        return TensorSpec(spec.name, spec.dtype if is_storage else dtype, shape)

    types = (output.ty for output in Graph(module["main"]).outputs)
    return dataclasses.replace(signature, outputs=tuple(map(actual, signature.outputs, types)))
