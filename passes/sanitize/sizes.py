"""Adds run-time checks of the symbolic sizes that Relax assumes to be compatible.

Only a user's own Relax module needs them. The front ends add their checks as they convert.
"""

from collections.abc import Iterator

from tvm import ir

from tessera_tvm.frontends.ops import indexing
from tessera_tvm.frontends.ops.promotion import cast, eq, ge
from tessera_tvm.ir.builder import rank, shape
from tessera_tvm.ir.graph import dims, op_name
from tessera_tvm.ir.types import Dim, Value, is_one, numel, same_dim
from tessera_tvm.ir.windows import CONVOLUTIONS, POOLS, Window
from tessera_tvm.passes.context import context
from tessera_tvm.passes.rewrite import rule

_WINDOWS = (*CONVOLUTIONS, *POOLS)
_NORMS = ("nn.layer_norm", "nn.rms_norm")


def _required_equalities(call: ir.Call) -> Iterator[tuple[Dim, Dim]]:
    name, (x, *others) = op_name(call), call.args
    if name == "matmul":
        yield shape(x)[-1], shape(others[0])[-min(rank(others[0]), 2)]
    elif name == "reshape":
        yield numel(shape(x)), numel(shape(call))
    elif name == "broadcast_to":
        pairs = zip(reversed(shape(x)), reversed(shape(call)), strict=False)
        yield from (pair for pair in pairs if not is_one(pair[0]))
    elif name in CONVOLUTIONS and (layout := call.attrs.kernel_layout).isalpha():
        inputs = shape(others[0])[layout.index("I")] * int(call.attrs.groups)
        yield shape(x)[Window.of(call).channel_axis], inputs
    elif name in _NORMS:
        sizes = [shape(x)[axis] for axis in dims(call.attrs.axes)]
        yield from (pair for affine in others for pair in zip(sizes, shape(affine), strict=True))
    elif name == "tessera.attention":
        query, key, value, *masks = map(shape, call.args)
        yield from zip((query[0], query[3], *key[:2]), (key[0], key[3], *value[:2]), strict=True)
        for mask in masks:
            pairs = zip(mask, (query[0], query[2], query[1], key[1]), strict=True)
            yield from (pair for pair in pairs if not is_one(pair[0]))


def _require(ok: Value, call: ir.Call, problem: str) -> None:
    hint = "check the shapes of the inputs"
    indexing.require(ok, f"{op_name(call)} {problem}", code="E_SHAPE_MISMATCH", hint=hint)


@rule("matmul", "reshape", "broadcast_to", "tessera.attention", *_NORMS, *_WINDOWS, required=True)
def guard_sizes(call: ir.Call) -> None:
    if context().sizes_checked or getattr(call.ty, "shape", None) is None:
        return
    for a, b in _required_equalities(call):
        if not same_dim(a, b):
            _require(eq(cast(a, "int64"), b), call, f"needs {a} to equal {b}")
    if op_name(call) in _WINDOWS:
        for size in (size for size in shape(call) if not isinstance(size, int)):
            _require(ge(cast(size, "int64"), 0), call, "has an input smaller than its window")
