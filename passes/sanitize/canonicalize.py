"""Rewrites each operation that Relax can express in several ways into one canonical form."""

from tvm import ir, relax
from tvm.relax import op as R

from tessera_tvm.ir.builder import dtype, emit, rank, scalar, shape
from tessera_tvm.ir.graph import dims, op_name, with_args
from tessera_tvm.ir.types import Value, is_static, numel, same_shape, simplify
from tessera_tvm.ir.windows import Window
from tessera_tvm.passes.rewrite import rule
from tessera_tvm.schedules.families.attention import fused_attention


@rule("expand_dims", "squeeze", "flatten", "nn.batch_flatten", required=True)
def as_reshape(call: ir.Call) -> Value | None:
    return None if call.ty.shape is None else R.reshape(call.args[0], shape(call))


@rule("reshape", "broadcast_to", required=True)
def literal_shape(call: ir.Call) -> Value | None:
    """Replaces a shape that is held in a variable with its sizes."""
    if isinstance(call.args[1], relax.ShapeExpr) or call.args[1].ty.values is None:
        return None
    return with_args(call, call.args[0], relax.ShapeExpr(call.args[1].ty.values))


@rule("zeros", "ones", "full", "zeros_like", "ones_like", "full_like", required=True)
def as_broadcast(call: ir.Call) -> Value:
    name = op_name(call).removesuffix("_like")
    if name == "full":
        return R.broadcast_to(R.astype(call.args[1], dtype(call)), shape(call))
    return R.broadcast_to(scalar(name == "ones", dtype(call)), shape(call))


@rule("split", required=True)
def split_as_slices(call: ir.Call) -> Value:
    axis, start, parts = call.attrs.axis % rank(call.args[0]), 0, []
    for part in call.ty.fields:
        end = simplify(start + part.shape.values[axis])
        parts.append(R.strided_slice(call.args[0], [axis], [start], [end], assume_inbound=True))
        start = end
    return ir.Tuple(parts)


@rule("strided_slice", required=True)
def slice_in_range(call: ir.Call) -> Value | None:
    """Normalizes static bounds that count from the end of an axis or lie past it."""
    source, bounds = call.args[0], [dims(arg) for arg in call.args[1:]]
    axes, starts, ends = bounds[:3]
    steps = bounds[3] if len(bounds) > 3 else (1,) * len(axes)
    sizes = [shape(source)[axis] for axis in axes]
    if call.attrs.assume_inbound or not is_static((*starts, *ends, *steps, *sizes)):
        return None
    if any(step < 0 for step in steps):
        return None
    ranges = [range(n)[a:b:c] for n, a, b, c in zip(sizes, starts, ends, steps, strict=True)]
    starts, ends = tuple(r.start for r in ranges), tuple(max(r.stop, r.start) for r in ranges)
    return R.strided_slice(source, axes, starts, ends, steps, assume_inbound=True)


@rule("take", required=True)
def take_along_an_axis(call: ir.Call) -> Value | None:
    source, indices = call.args
    if isinstance(indices.ty, ir.PrimType):
        return with_args(call, source, R.reshape(R.shape_to_tensor(relax.ShapeExpr([indices])), ()))
    if call.attrs.axis is not None:
        return None
    return R.take(R.reshape(source, (numel(shape(source)),)), indices, 0, call.attrs.mode)


@rule("square", required=True)
def square_as_product(call: ir.Call) -> Value:
    return R.multiply(call.args[0], call.args[0])


@rule("clip", required=True)
def clip_as_extrema(call: ir.Call) -> Value | None:
    x, *bounds = call.args
    if not all(isinstance(bound, ir.Constant) for bound in bounds):
        return None
    low, high = (scalar(bound.value, dtype(x)) for bound in bounds)
    return R.minimum(R.maximum(x, low), high)


@rule("nn.dropout", required=True)
def inference_dropout(call: ir.Call) -> Value:
    return ir.Tuple([call.args[0], R.ones_like(call.args[0])])


@rule("nn.batch_norm", required=True)
def inference_batch_norm(call: ir.Call) -> Value | None:
    if call.attrs.training:
        return None
    x, gamma, beta, mean, variance = call.args
    scale = R.rsqrt(R.add(variance, scalar(call.attrs.epsilon, dtype(variance))))
    scale = emit(R.multiply(scale, gamma) if call.attrs.scale else scale)
    shift = R.negative(R.multiply(mean, scale))
    shift = R.add(shift, beta) if call.attrs.center else shift
    sizes = (*shape(gamma), *(1,) * (rank(x) - 1 - call.attrs.axis % rank(x)))
    result = R.add(R.multiply(x, R.reshape(scale, sizes)), R.reshape(shift, sizes))
    return ir.Tuple([result, mean, variance])


@rule("nn.layer_norm", required=True)
def explicit_affine(call: ir.Call) -> Value | None:
    x, gamma, beta = call.args
    if call.attrs.scale and call.attrs.center:
        return None
    gamma = gamma if call.attrs.scale else R.ones_like(gamma)
    beta = beta if call.attrs.center else R.zeros_like(beta)
    return R.nn.layer_norm(x, gamma, beta, list(call.attrs.axes), call.attrs.epsilon)


@rule("nn.max_pool1d", "nn.max_pool2d", "nn.max_pool3d", required=True)
def ceil_mode_as_padding(call: ir.Call) -> Value | None:
    """Keeps a pool with `ceil_mode` away from TVM's own kernel, which drops NaN."""
    if not call.attrs.ceil_mode or not call.attrs.layout.isalpha():
        return None
    window, after = Window.of(call), []
    for n, axis in enumerate(window.spatial_axes):
        stride, extent = window.strides[n], (window.size[n] - 1) * window.dilation[n]
        last = (shape(call)[axis] - 1) * stride + extent
        needed = simplify(last + 1 - window.before[n] - shape(call.args[0])[axis])
        after.append(max(needed, 0) if isinstance(needed, int) else window.after[n] + stride - 1)
    pool = getattr(R.nn, op_name(call).removeprefix("nn."))
    geometry = window.size, window.strides, (*window.before, *after), window.dilation
    layouts = {"layout": window.layout, "out_layout": call.attrs.out_layout}
    result = emit(pool(call.args[0], *geometry, **layouts))
    return result if same_shape(shape(result), shape(call)) else None


@rule("matmul", required=True)
def matmul_of_matrices(call: ir.Call) -> Value | None:
    """Makes a vector operand into a matrix of one row or one column."""
    left, right = call.args
    if min(rank(left), rank(right)) > 1:
        return None
    left = left if rank(left) > 1 else R.reshape(left, (1, *shape(left)))
    right = right if rank(right) > 1 else R.reshape(right, (*shape(right), 1))
    return R.reshape(with_args(call, left, right), shape(call))


@rule("nn.attention", "nn.attention_bias", required=True)
def as_tessera_attention(call: ir.Call) -> Value | None:
    query, key, value, *bias = call.args
    attrs, head_dim = call.attrs, shape(query)[-1]
    if attrs.window_size is not None or attrs.causal_mask not in (None, "TopLeft"):
        return None
    if (attrs.scale is None and not isinstance(head_dim, int)) or any(rank(x) != 4 for x in bias):
        return None
    scale = head_dim**-0.5 if attrs.scale is None else float(attrs.scale)
    return fused_attention(query, key, value, *bias, scale=scale, causal=bool(attrs.causal_mask))
