"""The symbolic sizes of a program's inputs: their names and ranges."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from tessera_tvm.errors import Location, ModelImportError
from tessera_tvm.frontends.torch.dynamic import dims_by_axis
from tessera_tvm.frontends.torch.sizes import Sizes, expression
from tessera_tvm.ir import builder
from tessera_tvm.ir.location import to_span
from tessera_tvm.ir.types import Dim, Value
from tessera_tvm.runtime.signature import Symbol, SymbolicDim


def _stated_dim(entry: Any, axis: int) -> Any:
    """The `Dim` behind one axis of an entry of `dynamic_shapes`, if it has a name or a minimum."""
    dim = dims_by_axis(entry).get(axis)
    return getattr(dim, "root", dim) if getattr(dim, "min", None) is not None else None


class InputSymbols:
    def __init__(self, ranges: Mapping[Any, Any], sizes: Sizes) -> None:
        self._ranges, self._sizes = ranges, sizes
        self._symbols: dict[Any, Symbol] = {}
        self.environment: Any = None

    @property
    def declared(self) -> tuple[Symbol, ...]:
        return tuple(self._symbols.values())

    def declare(self, examples: Mapping[str, Any], dims: Mapping[int, Any]) -> None:
        named: dict[Any, Any] = {}
        places: dict[Any, str] = {}
        for position, (input_name, example) in enumerate(examples.items()):
            for axis, size in enumerate(getattr(example, "shape", ())):
                for symbol in expression(size).free_symbols:
                    self.environment = size.node.shape_env
                    plain = expression(size) == symbol
                    places.setdefault(symbol, f"{input_name}_dim{axis}" if plain else str(symbol))
                    named[symbol] = named.get(symbol) or _stated_dim(dims.get(position), axis)
        for symbol, dim in named.items():
            bounds = self._ranges.get(symbol) or self.environment.var_to_range[symbol]
            low, high = int(bounds.lower), int(bounds.upper) if bounds.upper.is_Integer else None
            if low <= 2:  # Tracing takes every size to be 2 or more, and means it to cover 1.
                low = dim.min if dim else min(low, 1)
            taken = {known.name for known in self._symbols.values()}
            name = getattr(dim, "__name__", places[symbol])
            name = places[symbol] if name in taken else name
            self._symbols[symbol] = Symbol(name, low, high)
            self._sizes.declare(symbol, name, low, high)
        axes = {
            expression(size): f"{input_name}_dim{axis}"
            for input_name, example in examples.items()
            for axis, size in enumerate(getattr(example, "shape", ()))
        }
        compound = [size for size in axes if not (size.is_Integer or self._affine(size))]
        given = {symbol for size in axes.keys() - compound for symbol in size.free_symbols}
        for size in compound:
            self._derive(size, axes[size], given)

    def _derive(self, size: Any, name: str, given: set[Any]) -> None:
        """A size such as `past + new` is a symbol of its own, which is checked against the rest."""
        if not size.free_symbols <= given:
            raise ModelImportError(
                f"an input has the size {size}, whose parts are the sizes of no input",
                code="E_SHAPE_MISMATCH",
                hints=["make fewer sizes dynamic, or derive this one from a single Dim"],
            )
        wanted = self._sizes.dim(size)
        self._symbols[size] = Symbol(name)
        self._sizes.declare(size, name, 0, None)
        with builder.current().at(to_span(Location(module="the inputs' sizes"))):
            self._sizes.require_equal(self._sizes.dim(size), wanted)

    def read(self, name: str, value: Value, example: torch.SymInt) -> Dim:
        """The size that a dynamic integer argument holds, checked against its range."""
        expr, self.environment = expression(example), example.node.shape_env
        size = self._sizes.settle(self._sizes.read(value), example)
        bounds = self._ranges.get(expr) or self.environment.bound_sympy(expr)
        if bounds.lower.is_Integer:
            self._sizes.require(size >= int(bounds.lower), f"{name} is at least {bounds.lower}")
        if bounds.upper.is_Integer:
            self._sizes.require(size <= int(bounds.upper), f"{name} is at most {bounds.upper}")
        return size

    def describe(self, shape: Sequence[Any]) -> tuple[int | SymbolicDim, ...]:
        return tuple(self._describe(expression(size)) for size in shape)

    def _describe(self, expr: Any) -> int | SymbolicDim:
        if expr.is_Integer:
            return int(expr)
        return self._affine(expr) or SymbolicDim(self._symbols[expr].name)

    def _affine(self, expr: Any) -> SymbolicDim | None:
        offset, term = expr.as_coeff_Add()
        scale, symbol = term.as_coeff_Mul()
        if not (symbol.is_Symbol and scale.is_Integer and scale > 0):
            return None
        return SymbolicDim(self._symbols[symbol].name, int(scale), int(offset))
