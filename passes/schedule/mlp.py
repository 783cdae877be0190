"""Fuses narrow linear layers on a CPU, where that saves a pass over their hidden activations.

Wider layers stay apart. Their weights would leave L2 for every few rows, which costs more traffic
than the hidden activations do.
"""

import math

import numpy as np
from tvm import ir

from tessera_tvm.base.target import CpuTarget
from tessera_tvm.ir.builder import constant, dtype, producer, shape
from tessera_tvm.ir.graph import op_name, operand_orders
from tessera_tvm.ir.types import WIDE_FLOATS, Value, is_static, nbytes, numel, same_shape
from tessera_tvm.passes.context import context
from tessera_tvm.passes.rewrite import rewriter, rule
from tessera_tvm.schedules.families.gemm.cpu_mlp import all_panels
from tessera_tvm.schedules.families.gemm.operators import MLP, PACKED_MATMUL
from tessera_tvm.schedules.plan import typical

_ACTIVATIONS = ("nn.relu", "nn.gelu", "nn.gelu_tanh", "nn.silu", "sigmoid", "tanh")
_ROWS_PER_THREAD = 32  # threads share only the rows of a fused kernel
_TILE_ROWS = 8  # whose hidden activations must fit L1


def _is_plain(call: ir.Call) -> bool:
    """Tells whether a GEMM has one matrix of its own float dtype, and no hint from the user."""
    if op_name(call) == MLP.name:
        return True
    sizes, hint = shape(call.args[1]), context().hint(call.span)
    is_single = len(call.args) == 3 and is_static(sizes) and numel(sizes[:-3]) == 1
    same = dtype(call) in WIDE_FLOATS and {dtype(x) for x in call.args[:2]} == {dtype(call)}
    return is_single and same and isinstance(shape(call)[-1], int) and hint.fuse and not hint.tile


def _only_use(value: Value, *names: str) -> ir.Call | None:
    """Returns a value's producer, past any reshapes of its rows, if nothing else uses it."""
    call = producer(value, "reshape", *names) if rewriter().used_once(value) else None
    if call is None or op_name(call) != "reshape":
        return call
    keeps_rows = same_shape(shape(call)[-1:], shape(call.args[0])[-1:])
    return _only_use(call.args[0], *names) if keeps_rows else None


def _layer(value: Value) -> tuple[ir.Call, Value | None] | None:
    """Returns the GEMM and the bias, if any, whose sum is a value."""
    gemms = PACKED_MATMUL.name, MLP.name
    if (gemm := _only_use(value, *gemms)) is not None:
        return gemm, None
    total = _only_use(value, "add")
    for product, bias in operand_orders(total) if total is not None else ():
        is_row = same_shape((numel(shape(bias)), *shape(bias)[-1:]), shape(total)[-1:] * 2)
        is_whole = same_shape(shape(product), shape(total))
        if is_row and is_whole and (gemm := _only_use(product, *gemms)) is not None:
            return gemm, bias
    return None


def _pays(panels: list[Value], hidden: Value) -> bool:
    target = context().target
    assert isinstance(target, CpuTarget)
    *rows, width = shape(hidden)
    count = math.prod(n for n in rows if isinstance(n, int))
    count *= typical(numel(n for n in rows if not isinstance(n, int)))
    return (
        sum(nbytes(shape(x), dtype(x)) for x in panels) <= target.l2_bytes * 2 // 3
        and nbytes((_TILE_ROWS, width), dtype(hidden)) <= target.l1_bytes
        and nbytes((count, width), dtype(hidden)) >= target.l2_bytes
        and count >= _ROWS_PER_THREAD * target.cores
    )


@rule(PACKED_MATMUL.name)
def fuse_layers(call: ir.Call) -> Value | None:
    hidden = call.args[0]
    activation = _only_use(hidden, *_ACTIVATIONS) if _is_plain(call) else None
    layer = None if activation is None else _layer(activation.args[0])
    if layer is None or not _is_plain(layer[0]):
        return None
    (first, bias), is_chain = layer, op_name(layer[0]) == MLP.name
    if not _pays([*all_panels(first), call.args[1]], hidden):
        return None
    if bias is None:  # adding -0.0 changes no value
        bias = constant(np.full(shape(hidden)[-1], -0.0, dtype(call)))
    names = [*(first.attrs["activations"] if is_chain else ()), op_name(activation)]
    layers = *first.args[3:], first.args[1], bias
    return MLP(first.args[0], *call.args[1:], *layers, dtype=dtype(call), activations=names)
