"""Lists the reads and writes of a TIR function, each with the loops and conditions around it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import tvm_ffi
from tvm import ir, s_tir, tirx

from tessera_tvm.ir.graph import op_name
from tessera_tvm.ir.tir_nodes import nodes_in

# An "address" is passed on, or viewed as another buffer, and may then be read or written.
Kind = Literal["read", "write", "address"]

_WRITE_MASK = 2  # in the last argument of `access_ptr`
_EXITS = (tirx.Break, tirx.Continue, tirx.Return, tirx.AssertStmt)


class Loop(NamedTuple):
    var: ir.Var
    start: ir.Expr
    extent: ir.Expr


@dataclass(frozen=True)
class Scope:
    """Says when a statement runs: for each iteration of `loops` in which `conditions` hold."""

    loops: tuple[Loop, ...] = ()
    conditions: tuple[ir.Expr, ...] = ()
    is_exact: bool = True  # False if it may also be skipped, as in a while loop
    span: ir.Span | None = None

    def given(self, condition: ir.Expr) -> "Scope":
        return replace(self, conditions=(*self.conditions, condition))


class Access(NamedTuple):
    kind: Kind
    array: tirx.Buffer  # the parameter or allocation, even if it is reached through a view
    indices: Sequence[ir.Expr] | None  # None if they are not known
    scope: Scope


def with_values(expr: ir.Expr, values: Mapping[ir.Var, ir.Expr]) -> ir.Expr:
    """Replaces variables by their `values`, all at once."""
    return tvm_ffi.structural_map(expr, (ir.Var, lambda var: values.get(var, var)))


def accesses(function: tirx.PrimFunc, values: Mapping[ir.Var, ir.Expr]) -> list[Access]:
    """Returns the accesses in program order, in terms of loop variables and of `values`."""
    reader = _Reader(values)
    reader.statement(function.body, Scope(is_exact=not nodes_in(function.body, _EXITS)))
    return reader.found


class _Reader:
    def __init__(self, values: Mapping[ir.Var, ir.Expr]) -> None:
        self.found: list[Access] = []
        self._values = dict(values)
        self._viewed: dict[tirx.Buffer, tirx.Buffer] = {}

    def _resolved(self, expr: ir.Expr) -> ir.Expr:
        return with_values(expr, self._values)

    def _add(
        self, kind: Kind, array: tirx.Buffer, indices: Sequence[ir.Expr] | None, scope: Scope
    ) -> None:
        if indices is None or array in self._viewed:
            self.found.append(Access(kind, self._viewed.get(array, array), None, scope))
            return
        # A vector's first and last lanes stand for it.
        has_vector = any(isinstance(x, tirx.Ramp) for x in indices)
        for is_last in (False, True) if has_vector else (False,):
            lane = (
                x.base + x.stride * (x.lanes - 1) * int(is_last) if isinstance(x, tirx.Ramp) else x
                for x in indices
            )
            self.found.append(Access(kind, array, list(map(self._resolved, lane)), scope))

    def _within(self, scope: Scope, var: ir.Var, start: ir.Expr, extent: ir.Expr) -> Scope:
        loop = Loop(var, self._resolved(start), self._resolved(extent))
        return replace(scope, loops=(*scope.loops, loop))

    def _bind(self, var: ir.Var, value: ir.Expr, scope: Scope) -> None:
        self._expression(value, scope)
        if not isinstance(var.ty, ir.PrimType):
            self._view(var, value)
        elif not nodes_in(value, ir.TensorLoad):
            self._values[var] = self._resolved(value)

    def _view(self, view: ir.Var, address: ir.Expr) -> None:
        """Notes that a buffer or a pointer refers to the memory at `address`."""
        if op_name(address) in ("tirx.buffer_data", "tirx.address_of"):
            address = address.args[0]
        source = address.source if isinstance(address, ir.TensorLoad) else address
        self._viewed[view] = self._viewed.get(source, source)

    def statement(self, node: tirx.Stmt, scope: Scope) -> None:
        scope = replace(scope, span=node.span or scope.span)
        if isinstance(node, tirx.SeqStmt):
            for part in node.seq:
                self.statement(part, scope)
        elif isinstance(node, tirx.For):
            self._expression([node.min, node.extent], scope)
            inner = self._within(scope, node.loop_var, node.min, node.extent)
            self.statement(
                node.body, inner if node.step is None else replace(inner, is_exact=False)
            )
        elif isinstance(node, tirx.While):
            self._expression(node.condition, scope)
            self.statement(node.body, replace(scope, is_exact=False))
        elif isinstance(node, tirx.IfThenElse):
            self._expression(node.condition, scope)
            condition = self._resolved(node.condition)
            self.statement(node.then_case, scope.given(condition))
            if node.else_case is not None:
                self.statement(node.else_case, scope.given(tirx.Not(condition)))
        elif isinstance(node, tirx.AttrStmt):
            if isinstance(node.node, tirx.IterVar):  # a thread's index
                scope = self._within(scope, node.node.var, node.value * 0, node.value)
            self.statement(node.body, scope)
        elif isinstance(node, s_tir.SBlockRealize):
            self._block(node, scope)
        elif isinstance(node, tirx.Bind):
            self._bind(node.var, node.value, scope)
        elif isinstance(node, tirx.BufferStore):
            self._expression([node.value, node.indices], scope)
            self._add("write", node.buffer, node.indices, scope)
        else:
            if isinstance(node, tirx.DeclBuffer) and node.data is not None:
                self._view(node.buffer, node.data)
            self._expression(node, scope)

    def _block(self, node: s_tir.SBlockRealize, scope: Scope) -> None:
        block = node.block
        if not isinstance(node.predicate, tirx.IntImm) or not node.predicate.value:
            scope = scope.given(self._resolved(node.predicate))
        for axis, value in zip(block.iter_vars, node.iter_values, strict=True):
            self._bind(axis.var, value, scope)
        for match in block.match_buffers:
            source = match.source.source
            self._add("address", source, None, scope)
            self._viewed[match.buffer] = self._viewed.get(source, source)
        if block.init is not None:
            self.statement(block.init, scope)
        self.statement(block.body, scope)

    def _expression(self, root: object, scope: Scope) -> None:
        def choose(condition: ir.Expr, *sides: ir.Expr | None) -> None:
            self._expression(condition, scope)
            condition = self._resolved(condition)
            self._expression(sides[0], scope.given(condition))
            self._expression(sides[1], scope.given(tirx.Not(condition)))

        def visit(node: ir.Expr) -> tvm_ffi.WalkResult:
            name = op_name(node)
            if isinstance(node, ir.TensorLoad):
                self._expression(node.indices, scope)
                self._add("read", node.source, node.indices, scope)
            elif isinstance(node, tirx.Select):
                choose(node.condition, node.true_value, node.false_value)
            elif isinstance(node, tirx.And | tirx.Or):
                choose(node.a, *((node.b, None) if isinstance(node, tirx.And) else (None, node.b)))
            elif name == "prim.if_then_else":
                choose(*node.args)
            elif name in ("tirx.buffer_data", "tirx.address_of"):
                array = node.args[0]
                self._add("address", getattr(array, "source", array), None, scope)
            elif name == "tirx.tvm_access_ptr" and op_name(node.args[1]) == "tirx.buffer_data":
                writes = getattr(node.args[-1], "value", 0) & _WRITE_MASK
                self._add("write" if writes else "address", node.args[1].args[0], None, scope)
            else:
                return tvm_ffi.WalkResult.ADVANCE
            return tvm_ffi.WalkResult.SKIP

        kinds = (ir.TensorLoad, tirx.Select, tirx.And, tirx.Or, ir.Call)
        tvm_ffi.structural_walk(tvm_ffi.convert(root), (kinds, visit), order="pre")
