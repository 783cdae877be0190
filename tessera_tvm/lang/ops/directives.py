"""Operators that check, show or steer a computation, and leave its values as they are."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tessera_tvm.base import display
from tessera_tvm.base.errors import NumericsError
from tessera_tvm.distributed import partitioner
from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.torch.internals import pytree
from tessera_tvm.ir import ops
from tessera_tvm.lang import dims, dtypes, nan_tracing, nodes, primitives, programs
from tessera_tvm.lang.operands import as_tensor, dtype_of, operator
from tessera_tvm.lang.operators import Spec, primitive
from tessera_tvm.lang.ops.shapes import transpose
from tessera_tvm.lang.scope import SCOPE, choice, mistake, scoped, wrong_option
from tessera_tvm.lang.tensors import Tensor, apply
from tessera_tvm.runtime.listing import Listing

_FINITE_HINT = "use op.softmax and op.log_softmax, clip the operands, or compute in a wider dtype"
_ALIGNMENTS = (1, 2, 4, 8, 16, 32, 64)  # every stored tensor starts on a cache line


@contextmanager
def hint(tile_shape: Any = None, fuse: bool | None = None) -> Iterator[None]:
    """Steer the kernels of the operators in a function, or in a `with` block.

    Args:
        tile_shape: The (rows, columns, depth) that a task or a GPU block of a product works on.
        fuse: False gives each operator a kernel of its own.
    """
    changes: dict[str, Any] = {} if fuse is None else {"fuse": bool(fuse)}
    if tile_shape is not None:
        sizes = tuple(tile_shape) if isinstance(tile_shape, tuple | list) else ()
        if len(sizes) != 3 or not all(type(size) is int and size > 0 for size in sizes):
            raise wrong_option(f"{tile_shape!r} is not a tile", "give (rows, columns, depth)")
        changes["tile"] = sizes
    with scoped(hint=SCOPE.get().hint._replace(**changes)):
        yield


@operator
def assert_shape(x: Any, shape: Any) -> Tensor:
    """Raise unless `x` has this shape. None and "?" match any size; a name matches any one."""
    x, wanted, named = as_tensor(x), tuple(shape), dict[Any, Any]()

    def fits(size: Any, actual: Any) -> bool:
        if size is None or size in ("?", -1):
            return True
        size = dims.as_size(size)
        is_free = isinstance(size, dims.Dim) and size.expr.is_Symbol and type(actual) is int
        return actual == (named.setdefault(size, actual) if is_free else size)

    if len(wanted) != x.ndim or not all(map(fits, wanted, x.shape)):
        raise mistake(
            f"expected the shape {wanted}, but found {x._node.spec}", "check what made it"
        )
    return x


@operator
def layout_cast(x: Any, layout: str) -> Tensor:
    """The same values, stored in memory as "row_major" or "col_major"."""
    x, choices = as_tensor(x), ("row_major", "col_major")
    with scoped(is_nested=True):
        if choice("layout", layout, choices) == "row_major":
            return apply(primitives.stored, x)
        result = transpose(apply(primitives.stored, transpose(x)))
    result._node.layout = layout
    return result


@operator
def align(x: Any, alignment: int) -> Tensor:
    """The same values, stored in memory at a multiple of `alignment` bytes."""
    if alignment not in _ALIGNMENTS:
        raise wrong_option(f"cannot align to {alignment!r} bytes", "use a power of two up to 64")
    result = layout_cast(x := as_tensor(x), x.layout)
    result._node.alignment = alignment
    return result


@operator
def stop_gradient(x: Any) -> Tensor:
    """The same values, which differentiation takes for constants."""
    return apply(primitives.stop_gradient, as_tensor(x))


def program_behind(node: nodes.Node) -> Any:
    tape, inputs = partitioner.pending_tape(node)
    return programs.program_of(
        partitioner.localized(tape, list(map(partitioner.known_sharding, inputs)))[0]
    )


def inspect(x: Any = None, level: str = "graph", *, show: bool = True) -> Listing:
    """Show and return a tensor's IR; given only a level, the newest tensor's."""
    x, level = (None, x) if isinstance(x, str) else (x, level)
    if x is not None and not isinstance(x, Tensor) and hasattr(x, "inspect"):
        listing = x.inspect(level)
    elif node := nodes.newest() if x is None else as_tensor(x)._node:
        with partitioner.planning():
            listing = program_behind(node).lower(level, target=(node.device or nodes.CPU).target)
    else:
        raise wrong_option("there is no tensor to inspect", "give one")
    return display.show(listing) if show else listing


@primitive(lambda x, message: Spec("int32", ()), is_constant=True)
def _require_finite(state: Any, message: str) -> Any:
    is_finite = P.lt(state, nan_tracing.INFINITE)
    return ops.check(state, is_finite, code="E_NAN_INF", message=message, hint=_FINITE_HINT)


def check_numerics(tensors: Any, message: str = "") -> Any:
    """Return the tensors, or raise `E_NAN_INF` for the operator that gave a NaN or infinity."""
    prefix = f"{message}: " * bool(message)
    given = (as_tensor(x) for x in pytree.tree_leaves(tensors))
    checked = [x for x in given if dtypes.is_inexact(dtype_of(x))]
    later = [x for x in checked if x.is_symbolic]
    for x in later if SCOPE.get().call else ():  # a module is being compiled
        text = f"{prefix}the result of {x._node.name} holds NaN or an infinity"
        SCOPE.get().call.checks.append(
            apply(_require_finite, apply(nan_tracing.STATE, x), message=text)
        )
    known = [x for x in checked if not x.is_symbolic]
    for x, state in zip(known, nan_tracing.states(known), strict=True):
        if state >= nan_tracing.INFINITE:
            problem, where = nan_tracing.origin(x, state)
            raise NumericsError(
                prefix + problem, code="E_NAN_INF", where=where, hints=_FINITE_HINT, phase="run"
            )
    return tensors
