"""The `rows` family: softmax, layer norm and RMS norm. Each is a few passes over a row."""

from tvm import ir
from tvm.relax import op as R

from tessera_tvm.base.target import CpuTarget, Target
from tessera_tvm.ir import ops
from tessera_tvm.ir.builder import dtype, emit, scalar, shape
from tessera_tvm.ir.graph import op_name
from tessera_tvm.ir.types import Value
from tessera_tvm.schedules.families.reduction.statistics import moments
from tessera_tvm.schedules.families.rows import cpu
from tessera_tvm.schedules.families.rows.row import NORMS, PRECISE_LOG_SOFTMAX, SOFTMAXES, axes_of
from tessera_tvm.schedules.family import Family


def _accepts(call: ir.Call, target: Target) -> bool:
    """Accepts rows along the last axes and, on a CPU, along any single axis."""
    axes = axes_of(call)
    is_last = axes == list(range(call.ty.ndim - len(axes), call.ty.ndim))
    return is_last or (len(axes) == 1 and isinstance(target, CpuTarget))


def _reference(call: ir.Call) -> Value:
    axes = axes_of(call)
    sizes = [size if axis in axes else 1 for axis, size in enumerate(shape(call))]

    def softmax(x: Value) -> Value:
        shifted = emit(R.subtract(x, R.max(x, axes, keepdims=True)))
        weights = emit(R.exp(shifted))
        if op_name(call) == PRECISE_LOG_SOFTMAX.name:
            peaks = emit(R.astype(R.equal(shifted, scalar(0, dtype(x))), dtype(x)))
            ties = R.subtract(R.sum(peaks, axes, keepdims=True), scalar(1, dtype(x)))
            rest = R.sum(R.subtract(weights, peaks), axes, keepdims=True)
            return R.subtract(shifted, ops.libm("log1p", R.add(rest, ties)))
        total = R.sum(weights, axes, keepdims=True)
        if op_name(call) == "nn.softmax":
            return R.divide(weights, total)
        return R.subtract(shifted, R.log(total))

    def broadcast(affine: Value) -> Value:
        return R.reshape(R.permute_dims(affine, [axes.index(a) for a in sorted(axes)]), sizes)

    def norm(x: Value, gamma: Value, beta: Value | None = None) -> Value:
        if beta is None:
            variance = R.mean(R.multiply(x, x), axes, keepdims=True)
        else:
            mean, variance = moments(x, axes)
            x = R.subtract(x, mean)
        scale = R.rsqrt(R.add(variance, scalar(call.attrs.epsilon, dtype(x))))
        result = R.multiply(R.multiply(x, scale), broadcast(gamma))
        return result if beta is None else R.add(result, broadcast(beta))

    return ops.in_working_dtype(call, softmax if op_name(call) in SOFTMAXES else norm)


ROWS = Family(
    "rows",
    (*SOFTMAXES, *NORMS),
    cpu=cpu.IMPLEMENTATION,
    gpu=f"{__name__}.gpu",
    accepts=_accepts,
    reference=_reference,
    switches=dict.fromkeys(SOFTMAXES, "softmax_kernel") | dict.fromkeys(NORMS, "norm_kernel"),
    inlined=(0,),
)
