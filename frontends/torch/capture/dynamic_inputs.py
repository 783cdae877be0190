"""Parses `dynamic_shapes` into variables, and makes example inputs for any values of them."""

import inspect
from collections import UserDict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from inspect import Parameter
from typing import Any

import sympy
import torch
from torch.export import Dim

from tessera_tvm.base.errors import ExportError
from tessera_tvm.frontends.torch import internals
from tessera_tvm.frontends.torch.exported_model import Variable
from tessera_tvm.frontends.torch.internals import pytree
from tessera_tvm.frontends.torch.tensors import as_example, is_plain, strided_like

Point = Mapping[sympy.Symbol, int]  # a value for each variable


@dataclass(frozen=True)
class Leaf:
    """A flat input. `sizes` has a formula for each dynamic axis, or at None for a dynamic int."""

    example: Any
    sizes: Mapping[int | None, sympy.Expr] = field(default_factory=dict)

    @property
    def formulas(self) -> tuple[sympy.Expr, ...]:
        if None in self.sizes or not isinstance(self.example, torch.Tensor):
            return tuple(self.sizes.values())
        shape = enumerate(internals.local_shard(self.example).shape)
        return tuple(self.sizes.get(axis, sympy.Integer(size)) for axis, size in shape)

    def at(self, point: Point) -> object:
        """Makes an uninitialized input with the example's layout and the sizes at a point."""
        sizes = {axis: int(size.xreplace(point)) for axis, size in self.sizes.items()}
        if None in sizes:
            return sizes[None]
        if not is_plain(self.example) and not sizes:
            return as_example(self.example)
        shape = [sizes.get(axis, size) for axis, size in enumerate(self.example.shape)]
        return strided_like(self.example, shape)

    def with_values(self, point: Point) -> object:
        """Makes an input that can be run: the example if it has these sizes, or else zeros."""
        if not is_plain(made := self.at(point)):
            return made
        is_same = made.shape == self.example.shape
        return as_example(self.example) if is_same else made.new_zeros(made.shape)


@dataclass
class Variables:
    bounds: dict[sympy.Symbol, Variable] = field(default_factory=dict)
    example: dict[sympy.Symbol, int] = field(default_factory=dict)
    required: set[sympy.Symbol] = field(default_factory=set)  # tracing must not fix these


def new_size(name: str) -> sympy.Symbol:
    return sympy.Dummy(name, integer=True, nonnegative=True)


def new_integer(name: str) -> sympy.Symbol:
    return sympy.Dummy(name, integer=True)


def is_size(variable: sympy.Symbol) -> bool:
    return bool(variable.is_nonnegative)


def fixed_at(leaves: list[Leaf], point: Point) -> dict[sympy.Symbol, int]:
    """Finds the variables that are traced as numbers: export has no symbol for a size of 0 or 1."""
    sizes = (size for leaf in leaves for axis, size in leaf.sizes.items() if axis is not None)
    small = (size for size in sizes if size.xreplace(point) < 2)
    return {variable: point[variable] for size in small for variable in size.free_symbols}


def widened(leaves: list[Leaf], point: Point, bounds: Mapping[sympy.Symbol, Variable]) -> Point:
    """Returns the nearest point at which every variable that may grow is traced as a symbol."""
    wider = dict(point)
    while growing := [x for x in fixed_at(leaves, wider) if wider[x] != bounds[x].high]:
        wider |= {variable: wider[variable] + 1 for variable in growing}
    return wider


def for_export(arguments: dict[str, object], leaves: list[Leaf], fixed: Point) -> dict[str, object]:
    """Builds export's `dynamic_shapes`, all `Dim.AUTO`. The trace states relations and bounds."""

    def entry(leaf: Leaf) -> object:
        axes = [axis for axis, size in leaf.sizes.items() if size.free_symbols - fixed.keys()]
        return Dim.AUTO if None in axes else dict.fromkeys(axes, Dim.AUTO) or None

    entries = map(entry, leaves)
    return internals.map_inputs(lambda: next(entries), arguments)


def read(bound: inspect.BoundArguments, shapes: object) -> tuple[list[Leaf], Variables]:
    """Returns a call's flat inputs, and the variables that the user's `dynamic_shapes` gives."""
    variables, leaves = Variables(), []
    for (path, example), entry in zip(_named_leaves(bound), _entries(bound, shapes), strict=True):
        sizes: dict[int | None, sympy.Expr] = {}
        for axis, dim in _dims(example, entry):
            actual = example if axis is None else example.shape[axis]
            if isinstance(dim, Dim):
                sizes[axis] = _named_size(dim, actual, variables)
            elif isinstance(dim, int) and dim != actual:
                raise _mismatch(f"{dim} for a size of {path} that is {actual}")
            elif variable := _unnamed_size(dim, path, axis, actual, variables):
                sizes[axis] = variable
        leaves.append(Leaf(example, sizes))
    for symbol, allowed in variables.bounds.items():
        value = variables.example[symbol]
        is_low = allowed.low is not None and value < allowed.low and value > 1
        if is_low or (allowed.high is not None and value > allowed.high):
            raise _mismatch(f"{symbol.name} a range that leaves out the example's {value}")
        variables.example[symbol] = value if allowed.low is None else max(value, allowed.low)
    return leaves, variables


def _mismatch(what: str) -> ExportError:
    return ExportError(
        f"dynamic_shapes gives {what}",
        where="dynamic_shapes",
        hints=["make the example inputs and dynamic_shapes agree"],
    )


def _named_leaves(bound: inspect.BoundArguments) -> Iterator[tuple[str, Any]]:
    for name, value in bound.arguments.items():
        for path, leaf in pytree.tree_flatten_with_path(value)[0]:
            yield name + pytree.keystr(path), leaf


def _entries(bound: inspect.BoundArguments, shapes: object) -> list[object]:
    """Returns the entry of `dynamic_shapes` for each flat input."""
    arguments = {k: dict(x) if isinstance(x, UserDict) else x for k, x in bound.arguments.items()}
    if shapes is None or (isinstance(shapes, dict | tuple | list) and not shapes):
        return [None] * len(pytree.tree_leaves(arguments))
    for name, formal in bound.signature.parameters.items():
        if formal.kind == Parameter.VAR_KEYWORD and name in arguments:
            arguments |= arguments.pop(name)
            if isinstance(shapes, dict) and isinstance(shapes.get(name), dict):
                shapes = {key: x for key, x in shapes.items() if key != name} | shapes[name]
    if isinstance(shapes, dict):
        missing = {key: arguments[key] for key in arguments.keys() - shapes.keys()}
        shapes = shapes | internals.map_inputs(lambda: None, missing)
    return internals.flatten_dynamic_shapes(arguments, shapes)


def _dims(example: object, entry: Any) -> Iterator[tuple[int | None, object]]:
    """Yields each axis that an entry mentions, with its `Dim`. An int input has the axis None."""
    if not isinstance(example, torch.Tensor):
        yield None, entry
        return
    for axis, dim in entry.items() if isinstance(entry, dict) else enumerate(entry or ()):
        if axis not in range(-example.ndim, example.ndim):
            raise ExportError(
                f"dynamic_shapes names axis {axis!r} of an input whose shape is "
                f"{list(example.shape)}",
                hints=["give each tensor a dict from its axes, counted from 0, to Dims"],
            )
        yield axis % example.ndim, dim


def _named_size(dim: Any, actual: int, variables: Variables) -> sympy.Expr:
    """Returns the formula of a named or derived `Dim`, and declares its variable."""
    named = {variable.name: symbol for symbol, variable in variables.bounds.items()}
    root = getattr(dim, "root", dim)
    if (name := root.__name__) not in named:
        named[name] = new_size(name)
        high = int(root.max) if root.max < 1 << 62 else None
        variables.bounds[named[name]] = Variable(int(root.min), high, name)
        variables.required.add(named[name])
    symbol = named[name]
    size = dim.fn(symbol) if root is not dim else symbol
    value = solved(size, sympy.Integer(actual))
    if not value.is_Integer or variables.example.setdefault(symbol, int(value)) != value:
        raise _mismatch(f"{dim.__name__} for a size of {actual}, which no value of {name} fits")
    return size


def solved(size: sympy.Expr, value: sympy.Expr) -> sympy.Expr:
    """Solves `scale * variable + offset == value` for the variable."""
    offset, term = size.as_coeff_Add()
    return (value - offset) / term.as_coeff_Mul()[0]


def _unnamed_size(
    hint: Any, path: str, axis: int | None, actual: int, variables: Variables
) -> sympy.Symbol | None:
    """Declares a variable for `Dim.DYNAMIC` or `Dim.AUTO`. The latter skips a size of 0 or 1."""
    kind = getattr(hint, "type", None)
    is_required = kind == Dim.DYNAMIC.type
    if not is_required and (kind != Dim.AUTO.type or (axis is not None and actual < 2)):
        return None
    symbol = new_integer(path) if axis is None else new_size(f"axis {axis} of {path}")
    low = min(actual, 1) if hint.min is None and axis is not None else hint.min
    variables.bounds[symbol], variables.example[symbol] = Variable(low, hint.max), actual
    variables.required |= {symbol} if is_required else set()
    return symbol
