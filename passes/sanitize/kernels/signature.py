"""Matches the parameters of a user's TIR function with the operands and results of one call."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NoReturn

import tvm_ffi
from tvm import ir, relax, s_tir, tirx

from tessera_tvm.base.errors import CompileError
from tessera_tvm.ir.accesses import with_values
from tessera_tvm.ir.graph import dims, op_name
from tessera_tvm.ir.ops import result_types
from tessera_tvm.ir.printer import size_text
from tessera_tvm.ir.tir_nodes import nodes_in
from tessera_tvm.ir.types import (
    Dim,
    as_expr,
    is_float,
    is_one,
    numel,
    simplify,
    symbols_in,
    type_shape,
)
from tessera_tvm.passes.sanitize.kernels.conditions import decided, fail_when

_MISMATCH = "E_SHAPE_MISMATCH"
_ORDER = "a kernel takes the call's operands in order, sizes among them, and then its results"
_SAME_TYPES = (
    "give each buffer the shape and dtype of its tensor, with variables for sizes that vary"
)
_CONTIGUOUS = "tensors are contiguous and row-major: leave out strides, elem_offset and layout"


@dataclass
class BoundCall:
    """A call of a TIR function, with the meaning that the call gives to each parameter."""

    call: ir.Call
    function: tirx.PrimFunc
    inputs: list[ir.Var]  # the parameter of each operand
    outputs: list[tirx.Buffer]  # that of each result, which is among the inputs if it is in place
    values: dict[ir.Var, ir.Expr] = field(default_factory=dict)  # of the function's scalars

    @property
    def name(self) -> str:
        return f"the kernel {self.call.args[0].name_hint}"

    @property
    def operands(self) -> Sequence[ir.Expr]:
        return list(self.call.args[1].fields)

    def size(self, expr: Dim) -> ir.Expr:
        """Returns one of the function's sizes in terms of the caller's."""
        return as_expr(simplify(with_values(as_expr(expr), self.values).astype("int64")))

    def refuse(self, problem: str, hint: str, code: str = "E_GRAPH_INVALID") -> NoReturn:
        raise CompileError(f"{self.name} {problem}", code=code, hints=hint)

    def define(self, symbol: ir.Expr, value: Dim) -> None:
        """Gives a value to `symbol`, if it is a variable that has none yet."""
        if isinstance(symbol, ir.Var):
            self.values.setdefault(symbol, as_expr(value).astype(str(symbol.ty)))


def bind_call(call: ir.Call, function: tirx.PrimFunc) -> BoundCall:
    """Refuses a call that cannot fit its function, and guards the sizes that may not."""
    operands, results, parameters = call.args[1].fields, result_types(call), function.params[:]
    in_place = op_name(call) == "call_tir_inplace"
    places = dims(call.attrs.inplace_indices) if in_place else (-1,) * len(results)
    bound = BoundCall(call, function, parameters[: len(operands)], [])
    if len(parameters) != len(operands) + (fresh := places.count(-1)):
        counts = f"the operands number {len(operands)} and the new results {fresh}"
        bound.refuse(f"has {len(parameters)} parameters, but {counts}", _ORDER, _MISMATCH)
    if len(set(parameters)) < len(parameters):
        bound.refuse("has one buffer for two parameters", "compute each result as a new tensor")
    rest = iter(parameters[len(operands) :])
    bound.outputs = [next(rest) if n < 0 else parameters[n] for n in places]

    tensors = []
    for n, (parameter, operand) in enumerate(zip(bound.inputs, operands, strict=True)):
        if tirx.is_buffer_var(parameter):
            tensors.append((parameter, operand.ty, f"operand {n}"))
        else:
            _bind_scalar(bound, parameter, operand, n)
    tensors += [(x, results[n], f"result {n}") for n, x in enumerate(bound.outputs)]
    for array, ty, role in tensors:
        _check_kind(bound, array, ty, role)
        for symbol, size in zip(array.shape, type_shape(ty), strict=True):
            bound.define(symbol, size)
    for array, ty, _ in tensors:
        bound.define(array.elem_offset, 0)
        for symbol, stride in zip(array.strides, _strides(ty), strict=False):
            bound.define(symbol, stride)
    _bind_captured(bound, [ty for _, ty, _ in tensors])
    for array, ty, role in tensors:
        _check_sizes(bound, array, ty, role)
    return bound


def _text(shape: Sequence[Dim], dtype: object) -> str:
    return f"{dtype}[{', '.join(map(size_text, shape))}]"


def _strides(ty: relax.TensorType) -> list[Dim]:
    return [numel(type_shape(ty)[axis + 1 :]) for axis in range(ty.ndim)]


def _bind_scalar(bound: BoundCall, parameter: ir.Var, operand: ir.Expr, position: int) -> None:
    if not isinstance(parameter.ty, ir.PrimType):
        hint = "declare it as a T.Buffer, or give it one with T.match_buffer"
        bound.refuse(f"has the parameter {parameter.name}, which is a bare handle", hint)
    wanted = str(parameter.ty)
    if not isinstance(operand.ty, ir.PrimType) or is_float(str(operand.ty)) > is_float(wanted):
        problem = f"takes {parameter.name} as one {wanted}, but operand {position} is {operand.ty}"
        bound.refuse(problem, _ORDER, _MISMATCH)
    bound.define(parameter, operand)


def _check_kind(bound: BoundCall, array: ir.Var, ty: ir.Type, role: str) -> None:
    if not tirx.is_buffer_var(array):
        bound.refuse(f"takes {array.name}, which is not a buffer, for {role}", _ORDER, _MISMATCH)
    declared = f"declares {array.name} as {_text(array.shape, array.dtype)}"
    if not (isinstance(ty, relax.TensorType) and isinstance(ty.shape, relax.ShapeExpr)):
        bound.refuse(
            f"{declared}, but {role} is {ty}", "give it a tensor of known shape", _MISMATCH
        )
    if len(array.shape) != ty.ndim or str(array.dtype) != str(ty.dtype):
        given = _text(type_shape(ty), ty.dtype)
        bound.refuse(f"{declared}, but {role} is {given}", _SAME_TYPES, _MISMATCH)
    if array.scope() != "global":
        bound.refuse(f"declares {array.name} in {array.scope()} memory", "leave out its scope")
    if array.layout is not None and not array.layout.is_trivial():
        bound.refuse(f"gives {array.name} a layout", _CONTIGUOUS, _MISMATCH)


def _defined_in(body: tirx.Stmt) -> Iterator[ir.Var]:
    for node in nodes_in(body, (tirx.For, tirx.IterVar, tirx.Bind, tirx.Let)):
        yield node.loop_var if isinstance(node, tirx.For) else node.var
    for match in nodes_in(body, s_tir.MatchBufferRegion):
        view = match.buffer
        yield from symbols_in([*view.shape, *view.strides, view.elem_offset])


def _bind_captured(bound: BoundCall, types: Sequence[ir.Type]) -> None:
    """Lets the function use the caller's symbolic sizes, as a closure that TE traced may."""
    known = {*bound.values, *_defined_in(bound.function.body)}
    callers = set(symbols_in([*types, *bound.values.values()]))
    for symbol in symbols_in([*bound.function.params, bound.function.body]):
        if symbol not in known and symbol not in callers:
            hint = "make it a whole size of a buffer, or a parameter that the call gives"
            bound.refuse(f"uses {symbol.name}, to which the call gives no value", hint)
        if symbol not in known:
            bound.define(symbol, symbol)


def _check_sizes(bound: BoundCall, array: tirx.Buffer, ty: relax.TensorType, role: str) -> None:
    shape = type_shape(ty)
    pairs = list(zip(array.shape, shape, strict=True))
    declared = _text(array.shape, array.dtype)
    if (meant := _text([bound.size(x) for x in array.shape], array.dtype)) != declared:
        declared += f", here {meant}"
    problem = f"declares {array.name} as {declared}, but {role} is {_text(shape, ty.dtype)}"
    _require_equal(bound, pairs, problem, _SAME_TYPES)

    if len(array.strides) not in (0, len(shape)):
        bound.refuse(f"gives {array.name} too few or too many strides", _CONTIGUOUS, _MISMATCH)
    strides = zip(array.strides, _strides(ty), shape, strict=False)
    pairs = [(declared, actual) for declared, actual, size in strides if not is_one(size)]
    problem = f"gives {array.name} strides or an offset that {role} does not have"
    _require_equal(bound, [*pairs, (array.elem_offset, 0)], problem, _CONTIGUOUS)


def _require_equal(
    bound: BoundCall, pairs: Sequence[tuple[ir.Expr, Dim]], problem: str, hint: str
) -> None:
    for declared, actual in pairs:
        if tvm_ffi.structural_equal(size := bound.size(declared), as_expr(actual)):
            continue
        if (differ := decided(tirx.NE(size, as_expr(actual)))) is True:
            bound.refuse(problem, hint, _MISMATCH)
        if differ is not False:
            message = f"{bound.name} {problem}, so {size_text(actual)} must equal {size_text(size)}"
            fail_when(differ, message, code=_MISMATCH, hint=hint)
