"""Prefetches the rows that a kernel gathers, whose addresses the hardware cannot predict."""

from tessera_tvm.base.tensors import numpy_dtype
from tessera_tvm.ir.graph import op_name
from tessera_tvm.ir.types import Value, as_expr, is_one, type_shape
from tessera_tvm.schedules.common import Index, elementwise, ix, movement, vec
from tessera_tvm.schedules.cpu.emitter import LINE_BYTES, CpuKernel


def prefetch_gathered(
    kernel: CpuKernel, value: Value, at: Index, width: int, gathered: bool = False
) -> None:
    """Prefetches what reading `width` elements of `value` would load through a gather.

    `at` is the first vector of those elements. `gathered` says that it is unpredictable itself.
    """
    if value in kernel.memory:
        if gathered and isinstance(at.flat, ix.Lanes) and is_one(at.flat.stride):
            _prefetch_run(kernel, value, at.flat, width)
        return
    if (call := kernel.graph.values.get(value)) is None:
        return
    name = op_name(call)
    if name in movement.SOURCES:
        prefetch_gathered(kernel, call.args[0], movement.SOURCES[name](call, at), width, gathered)
    elif name in elementwise.OPERATORS:
        for x in dict.fromkeys(call.args):
            prefetch_gathered(kernel, x, at.broadcast_from(type_shape(x.ty)), width, gathered)
    elif name == "take":
        source, indices = call.args
        axis = int(call.attrs.axis or 0) % source.ty.ndim
        end = axis + indices.ty.ndim
        if all(ix.lane_count(coord) == 1 for coord in at.coords[axis:end]):
            shape = type_shape(source.ty)
            chosen = vec.cast(kernel.read(indices, at.coords[axis:end]), "int64")
            row = kernel.e.let(ix.clamp(chosen, shape[axis]), "row")
            inside = Index(shape, (*at.coords[:axis], row, *at.coords[end:]))
            prefetch_gathered(kernel, source, inside, width, True)


def _prefetch_run(kernel: CpuKernel, value: Value, first: ix.Lanes, width: int) -> None:
    line = LINE_BYTES // numpy_dtype(str(value.ty.dtype)).itemsize
    start, length = kernel.e.let(as_expr(first.base), "ahead"), type_shape(value.ty)[-1]
    straddles = not isinstance(length, int) or length % line
    for offset in (*range(0, width, line), *([width - 1] if straddles else [])):
        kernel.e.prefetch(kernel.memory[value], ix.add(start, offset))
