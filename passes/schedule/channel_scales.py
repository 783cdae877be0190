"""Moves a scale that is computed for each input channel into the filters of a 1x1 convolution.

Squeeze-and-excitation gives such a scale. Applying it to the image would take a pass over memory.
"""

from tvm import ir
from tvm.relax import op as R

from tessera_tvm.ir import evaluate
from tessera_tvm.ir.builder import dtype, producer, rank, shape, shape_at_rank
from tessera_tvm.ir.graph import operand_orders, with_args
from tessera_tvm.ir.types import WIDE_FLOATS, Value, is_one, numel, same_shape
from tessera_tvm.ir.windows import CONVOLUTIONS, Window
from tessera_tvm.passes.rewrite import rewriter, rule
from tessera_tvm.passes.schedule.direct import direct_target, is_laid_out
from tessera_tvm.schedules.plan import typical


@rule(*CONVOLUTIONS)
def scale_filters_instead(call: ir.Call) -> Value | None:
    (image, filters), product = call.args, producer(call.args[0], "multiply")
    if product is None or not rewriter().used_once(image) or dtype(call) not in WIDE_FLOATS:
        return None
    if not (is_laid_out(call) and direct_target(call)) or call.attrs.groups != 1:
        return None
    window, (*pixels, channels) = Window.of(call), shape(image)
    # A scale that is not finite must not meet the zeros of any padding.
    if set(window.size) != {1} or any(window.before + window.after):
        return None
    if typical(numel(pixels)) < 2 * shape(call)[-1]:
        return None
    for x, scale in operand_orders(product):
        *others, length = shape_at_rank(scale, rank(call))
        is_per_channel = all(map(is_one, others)) and same_shape([length], [channels])
        if is_per_channel and same_shape(shape(x), shape(image)) and not evaluate.literal(scale):
            return with_args(call, x, R.multiply(filters, R.reshape(scale, (channels, 1))))
    return None
