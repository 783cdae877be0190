"""Operators that check a tensor's shape or values, or show its IR."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeVar

from tessera_tvm.base import display
from tessera_tvm.frontends.ops import promotion
from tessera_tvm.frontends.torch.internals import pytree
from tessera_tvm.ir import ops
from tessera_tvm.ir.types import Value
from tessera_tvm.lang import dims, dtypes, nan_tracing, nodes, partitioning
from tessera_tvm.lang.calls import CURRENT_CALL
from tessera_tvm.lang.errors import option_error, shape_error
from tessera_tvm.lang.operands import as_tensor, dtype_of, operator
from tessera_tvm.lang.operators import Spec, define
from tessera_tvm.lang.tensors import Tensor, TensorLike, apply
from tessera_tvm.runtime.listing import Listing

Nested = TypeVar("Nested")

_FINITE_HINT = "use op.softmax and op.log_softmax, clip the operands, or compute in a wider dtype"


@operator
def assert_shape(x: TensorLike, shape: Iterable[dims.SizeLike | None]) -> Tensor:
    """Raises unless `x` has this shape. None, "?" and a name each match any size.

    A name that is repeated must match the same size each time.
    """
    x, wanted, named = as_tensor(x), tuple(shape), dict[dims.Size, dims.Size]()

    def fits(given: dims.SizeLike | None, actual: dims.Size) -> bool:
        if given is None or given in ("?", -1):
            return True
        size = dims.as_size(given)
        is_free = isinstance(size, dims.Dim) and size.expr.is_Symbol and type(actual) is int
        return actual == (named.setdefault(size, actual) if is_free else size)

    if len(wanted) != x.ndim or not all(map(fits, wanted, x.shape)):
        message = f"expected the shape {wanted}, but found {x._node.spec}"
        raise shape_error(message, "check the operator that made it")
    return x


def inspect(x: object = None, level: str = "graph", *, show: bool = True) -> Listing:
    """Shows and returns the IR of a tensor or a module. By default, it takes the newest tensor."""
    x, level = (None, x) if isinstance(x, str) else (x, level)
    if hasattr(x, "inspect"):
        listing = x.inspect(level)
    elif node := nodes.newest() if x is None else as_tensor(x)._node:
        with partitioning.plan_only():
            program = partitioning.pending_program(node)
            listing = program.lower(level, target=(node.device or nodes.CPU).target)
    else:
        raise option_error("there is no tensor to inspect", "give one")
    return display.show(listing) if show else listing


@define(infer=lambda x, message: Spec("int32", ()), stops_gradient=True)
def _require_finite(status: Value, message: str) -> Value:
    is_finite = promotion.lt(status, nan_tracing.INFINITE)
    return ops.check(status, is_finite, code="E_NAN_INF", message=message, hint=_FINITE_HINT)


def check_numerics(tensors: Nested, message: str = "") -> Nested:
    """Returns the tensors, or raises `E_NAN_INF` for the operator that gave a NaN or infinity."""
    prefix = f"{message}: " * bool(message)
    given = (as_tensor(x) for x in pytree.tree_leaves(tensors))
    checked = [x for x in given if dtypes.is_inexact(dtype_of(x))]
    if call := CURRENT_CALL.get():
        for x in (x for x in checked if x.is_symbolic):  # the compiled module will check these
            text = f"{prefix}the result of {x._node.name} holds NaN or an infinity"
            check = apply(_require_finite, apply(nan_tracing.status, x), message=text)
            call.checks.append(check._node)
    known = [x for x in checked if not x.is_symbolic]
    for x, status in zip(known, nan_tracing.statuses(known), strict=True):
        if status >= nan_tracing.INFINITE:
            raise nan_tracing.error_for(x, status, prefix, "E_NAN_INF", _FINITE_HINT)
    return tensors
