"""The Tile IR verifier. It rejects a GPU kernel that the device could not launch or execute."""

import re

from tvm import ir, tirx

from tessera_tvm.base.errors import CompileError
from tessera_tvm.base.target import GpuTarget, Target
from tessera_tvm.base.tensors import numpy_dtype
from tessera_tvm.ir.tir_nodes import nodes_in
from tessera_tvm.schedules.gpu import atoms
from tessera_tvm.schedules.gpu.emitter import OFFSET
from tessera_tvm.schedules.gpu.facts import Facts
from tessera_tvm.schedules.gpu.launches import array_bytes, extern_name, is_launch, shared_bytes

_PRIVATE_BYTES = 64 << 10
_DTYPES = {"f16": "float16", "bf16": "bfloat16", "tf32": "float32"}
# By device function, the alignment in bytes of its operands in shared or global memory.
_ALIGNMENTS = {"load_matrices": 16, "load_matrices_transposed": 16, "load_words": 8}
_ALIGNMENTS |= {f"copy_async<{nbytes}>": nbytes for nbytes in (4, 8, 16)}


def verify_kernel(function: tirx.PrimFunc, target: Target) -> None:
    if isinstance(target, GpuTarget):
        for launch in filter(is_launch, nodes_in(function.body, tirx.For)):
            _verify_resources(launch, target)
            _verify_instructions(launch, target)


def _error(message: str, hint: str) -> CompileError:
    return CompileError(message, code="E_TILE_LOWERING", hints=hint)


def _verify_resources(launch: tirx.For, target: GpuTarget) -> None:
    if (threads := int(launch.body.extent)) > target.max_threads:
        raise _error(
            f"a block has {threads} threads, and {target.arch} allows {target.max_threads}",
            "change the tile sizes: use fewer threads, and give each more work",
        )
    if (needed := shared_bytes(launch)) > target.shared_bytes:
        raise _error(
            f"a block needs {needed:,} bytes of shared memory, "
            f"and {target.arch} has {target.shared_bytes:,}",
            "change the tile sizes or the dtype, or use fewer pipeline stages",
        )
    private = [x.buffer for x in nodes_in(launch, tirx.AllocBuffer) if OFFSET not in x.annotations]
    total = sum(map(array_bytes, private))
    if not isinstance(total, int) or total > _PRIVATE_BYTES:
        raise _error(
            f"a thread's own arrays must have a fixed size of at most {_PRIVATE_BYTES:,} bytes",
            "allocate large or symbolic arrays outside the function's loops",
        )


def _verify_instructions(launch: tirx.For, target: GpuTarget) -> None:
    facts = Facts()
    for bind in nodes_in(launch, tirx.Bind):
        facts.bind(bind.var, bind.value)
    for call in nodes_in(launch, ir.Call):
        name = extern_name(call)
        if found := re.fullmatch(r"mma_(m\d+n\d+k\d+)_(\w+)", name):
            shape, dtype = found[1], _DTYPES.get(found[2], found[2])
            if not any((mma.shape, mma.dtype) == (shape, dtype) for mma in target.mmas):
                raise atoms.no_such_shape(target, dtype, shape)
        for element in nodes_in(call, ir.TensorLoad) if name in _ALIGNMENTS else ():
            itemsize = numpy_dtype(str(element.source.dtype)).itemsize
            aligned = facts.of(element.indices[-1]).multiple * itemsize
            if element.source.scope() != "local" and aligned % _ALIGNMENTS[name]:
                raise CompileError(
                    f"{name} requires {8 * _ALIGNMENTS[name]}-bit alignment, "
                    f"but a fragment is aligned to only {8 * aligned} bits",
                    code="E_MISALIGNED_ACCESS",
                    hints="align the rows of shared memory: pad them to a multiple of 16 bytes",
                )
