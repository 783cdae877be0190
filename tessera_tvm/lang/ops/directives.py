"""Directives for the compiler and for differentiation, which leave values unchanged."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tessera_tvm.base.scopes import scoped
from tessera_tvm.lang import primitives
from tessera_tvm.lang.errors import one_of, option_error
from tessera_tvm.lang.operands import as_tensor, operator
from tessera_tvm.lang.ops.shapes import transpose
from tessera_tvm.lang.scope import SCOPE, deferred
from tessera_tvm.lang.tensors import Tensor, TensorLike, apply

_ALIGNMENTS = (1, 2, 4, 8, 16, 32, 64)  # every stored tensor starts on a cache line


@contextmanager
def hint(tile_shape: Sequence[int] | None = None, fuse: bool | None = None) -> Iterator[None]:
    """Guides the scheduling of the operators in a decorated function, or in a `with` block.

    Args:
        tile_shape: The (M, N, K) of a matmul that one CPU task or GPU block works on.
        fuse: False gives each operator a kernel of its own.
    """
    scope = SCOPE.get()
    chosen = scope.hint if fuse is None else scope.hint._replace(fuse=bool(fuse))
    if tile_shape is not None:
        sizes = tuple(tile_shape) if isinstance(tile_shape, tuple | list) else ()
        if len(sizes) != 3 or not all(type(size) is int and size > 0 for size in sizes):
            raise option_error(f"{tile_shape!r} is not a tile", "give (M, N, K)")
        chosen = chosen._replace(tile=sizes)
    with scoped(SCOPE, scope._replace(hint=chosen)):
        yield


@operator
def layout_cast(x: TensorLike, layout: str) -> Tensor:
    """Returns the same values, stored in memory as "row_major" or "col_major"."""
    x = as_tensor(x)
    with deferred():
        if one_of("layout", layout, ("row_major", "col_major")) == "row_major":
            return apply(primitives.stored, x)
        result = transpose(apply(primitives.stored, transpose(x)))
    result._node.layout = layout
    return result


@operator
def align(x: TensorLike, alignment: int) -> Tensor:
    """Returns the same values, stored in memory at a multiple of `alignment` bytes."""
    if alignment not in _ALIGNMENTS:
        raise option_error(f"cannot align to {alignment!r} bytes", "use a power of two up to 64")
    result = layout_cast(x := as_tensor(x), x.layout)
    result._node.alignment = alignment
    return result


@operator
def stop_gradient(x: TensorLike) -> Tensor:
    """Returns the same values, which differentiation treats as constants."""
    return apply(primitives.stop_gradient, as_tensor(x))
