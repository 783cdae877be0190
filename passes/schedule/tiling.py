"""Turns the GEMMs of a GPU into tiled operators, with their weights contiguous along K."""

from tvm import ir
from tvm.relax import op as R

from tessera_tvm.ir import evaluate, ops
from tessera_tvm.ir.builder import dtype, producer, rank, shape
from tessera_tvm.ir.graph import op_name, permutation
from tessera_tvm.ir.types import Value, is_empty, is_float, is_one, is_static, numel
from tessera_tvm.ir.windows import CONVOLUTIONS, Window, gemm_like
from tessera_tvm.passes.context import context
from tessera_tvm.passes.rewrite import rule
from tessera_tvm.passes.schedule.packing import permute_as_reshape  # noqa: F401 (a rule here too)
from tessera_tvm.schedules.dispatch import family_of
from tessera_tvm.schedules.families.gemm.operators import GEMV, TILED_CONV, TILED_MATMUL
from tessera_tvm.schedules.gpu.emitter import max_lanes

_EXACT_TERMS = 512  # so many products of up to 255 * 128 sum exactly in a float32's 24 bits
_MIN_GROUP_N = 8  # a convolution with fewer output channels per group goes to `window`


def _worth_tiling(call: ir.Call) -> bool:
    return is_float(dtype(call)) and not any(is_empty(shape(x)) for x in call.args)


@rule("matmul", *CONVOLUTIONS)
def codes_as_floats(call: ir.Call) -> Value | None:
    """Computes an int8 GEMM in float32, which is exact if K is cut into short enough pieces."""
    if tuple(map(dtype, call.args)) != ("uint8", "int8") or not is_static(shape(call.args[1])):
        return None
    if op_name(call) == "matmul":
        axes, taps = (rank(call.args[0]) - 1, rank(call.args[1]) - 2), 1
    else:
        window = Window.of(call)
        axes, taps = (window.channel_axis, call.attrs.kernel_layout.index("I")), numel(window.size)
    k, most = shape(call.args[1])[axes[1]], _EXACT_TERMS // taps
    if not most or not k or getattr(call.attrs, "groups", 1) > 1:
        return None
    total = None
    for start in range(0, k, most):
        ends = [start], [min(start + most, k)]
        a, b = (
            R.astype(R.strided_slice(x, [axis], *ends, assume_inbound=True), "float32")
            for x, axis in zip(call.args, axes, strict=True)
        )
        part = R.astype(gemm_like(call, a, b, "float32"), "int32")
        total = part if total is None else R.add(total, part)
    return total


@rule("matmul")
def tile_matmul(call: ir.Call) -> Value | None:
    left, right = call.args
    *batch, m, n = shape(call)
    if is_one(n) or not _worth_tiling(call):
        return None
    if is_one(numel(shape(right)[:-2])):
        m = numel((*batch, m))
    # Swapping the last axes is free on a weight, and undoes a transpose of anything else.
    moved, last = producer(right, "permute_dims"), rank(right) - 1
    transposed = evaluate.literal(right) is not None or (
        moved is not None and permutation(moved)[-2] == last
    )
    if transposed:
        right = R.permute_dims(right, (*range(last - 1), last, last - 1))
    operands = left, right, ops.shape_operand(shape(call))
    if is_one(m):
        return GEMV(*operands, dtype=dtype(call)) if transposed else None
    return TILED_MATMUL(*operands, dtype=dtype(call), transposed=transposed)


@rule(*CONVOLUTIONS)
def tile_convolution(call: ir.Call) -> Value | None:
    window, (image, filters), groups = Window.of(call), call.args, int(call.attrs.groups)
    if not window.channels_last or call.attrs.kernel_layout != f"{window.names}IO":
        return None
    known = family_of(call, context().target) is not None and is_static(shape(filters))
    if not known or not _worth_tiling(call):
        return None
    *taps, channels, n = shape(filters)
    if groups > 1 and n // groups < _MIN_GROUP_N:
        return None
    if groups == 1 and set(window.size + window.strides) == {1} and not any(call.attrs.padding):
        return R.matmul(image, R.reshape(filters, (channels, n)), dtype(call))
    filters = R.permute_dims(filters, (len(taps) + 1, *range(len(taps) + 1)))
    missing = -channels % max_lanes(dtype(image)) if groups == 1 else 0
    if missing:  # pad the channels, as of an RGB image, since full-width copies are far faster
        widths = [0] * (2 * rank(image) - 1) + [missing]
        image, filters = R.nn.pad(image, widths), R.nn.pad(filters, widths)
    filters = R.reshape(filters, (n, numel(taps) * (channels + missing)))
    geometry = {name: getattr(window, name) for name in ("strides", "dilation", "before", "after")}
    operands = image, filters, ops.shape_operand(shape(call))
    return TILED_CONV(*operands, dtype=dtype(call), window=window.size, groups=groups, **geometry)
