"""Keeps source locations true while rules rewrite a function.

A rule's calls start with the location of the call that it replaces. That is not enough, since a
rule may also swallow the calls before that one, and may add transposes and pads that the model
never asked for. So each replacement is compared with what it replaced:

- A new call takes the location of the replaced calls that have the same operator.
- A replaced call with no such successor is *absorbed* by the new anchors.
- New data movement with no such predecessor is *inserted*, so no kernel is credited to it.
"""

from collections.abc import Iterator, Mapping, Sequence

from tvm import ir, relax

from tessera_tvm.ir.graph import op_name, operands
from tessera_tvm.ir.location import Role, join_spans, role_of, with_role
from tessera_tvm.ir.node_table import NodeTable, new_call
from tessera_tvm.ir.nodes import CachedCall
from tessera_tvm.ir.types import Value
from tessera_tvm.schedules.common import movement
from tessera_tvm.schedules.common.kernel import is_pointwise

_REORDERINGS = frozenset({"permute_dims", "reshape"})
_MOVES = movement.VIEWS | {"nn.pad", movement.PACK.name}
_DEPTH = 16  # no rule looks further back than this many calls

_Source = tuple[str, ir.Span]  # a replaced call's operator and span


class Provenance:
    """Collects corrections to the spans of one function's calls, and applies them at the end."""

    def __init__(self, producers: Mapping[Value, Value]) -> None:
        self._producers = producers
        self._spans: dict[Value, list[ir.Span | None]] = {}

    def merged(self, call: ir.Call, earlier: Value) -> None:
        """Records that an equal earlier call computes `call` too."""
        first = self._producers.get(earlier)
        if type(first) is not CachedCall or call.span is None or earlier in operands(call):
            return
        cancelled = op_name(call) in movement.VIEWS and op_name(first) != op_name(call)
        if not cancelled and role_of(call.span) is not Role.INSERTED:
            spans = self._spans.setdefault(earlier, [first.span])
            spans.append(with_role(call.span, Role.ABSORBED))

    def replaced(self, call: ir.Call, result: Value, added: Sequence[relax.Binding]) -> None:
        """Records that a rule has replaced `call` with `result`, by adding some bindings."""
        read, new = set(operands(result)), dict[Value, ir.Call]()
        for binding in reversed(added):
            if binding.var in read:
                read.update(operands(binding.value))
                if type(binding.value) is CachedCall:
                    new[binding.var] = binding.value
        if not new or call.span is None:
            return
        bypassed = list(self._bypassed(call, read))
        if not bypassed and len(new) == 1:
            return
        found = [(op_name(call), call.span)]
        found += [(op_name(self._producers[x]), self._span(x)) for x in bypassed]
        sources = [x for x in found if x[1] is not None and role_of(x[1]) is not Role.INSERTED]
        if not is_pointwise(call):  # an anchor's transposes are its own, whatever came before it
            sources = [x for x in sources if x[0] not in _REORDERINGS]
        self._distribute(call, sources, new)

    def _distribute(self, call: ir.Call, sources: list[_Source], new: dict[Value, ir.Call]) -> None:
        names = {op_name(x) for x in new.values()}
        only_moves = names <= _MOVES and op_name(call) not in names
        working = [var for var, x in new.items() if op_name(x) not in _MOVES]
        heirs = [var for var in working if not is_pointwise(new[var])] or working
        kept = names | movement.VIEWS  # a view that is gone needs no kernel
        absorbed = [with_role(span, Role.ABSORBED) for name, span in sources if name not in kept]
        for var, value in new.items():
            if same := [span for name, span in sources if name == op_name(value)]:
                self._spans[var] = [same[0], *(with_role(x, Role.ABSORBED) for x in same[1:])]
            elif op_name(value) in _MOVES and not only_moves:
                self._spans[var] = [with_role(value.span, Role.INSERTED)]
            if absorbed and var in heirs:
                self._spans.setdefault(var, [value.span]).extend(absorbed)

    def _bypassed(self, call: ir.Call, read: set[Value]) -> Iterator[Value]:
        """Yields the calls that lie between `call` and the values that its replacement reads."""
        leads_back: dict[Value, bool] = {}

        def visit(value: Value, depth: int) -> bool:
            if value in read:
                return True
            if value not in leads_back and depth and value in self._producers:
                found = [visit(x, depth - 1) for x in operands(self._producers[value])]
                leads_back[value] = any(found)
            return leads_back.get(value, False)

        for operand in operands(call):
            visit(operand, _DEPTH)
        for var, leads in reversed(leads_back.items()):
            if leads and type(self._producers[var]) is CachedCall:
                yield var

    def _span(self, var: Value) -> ir.Span | None:
        return join_spans(self._spans[var]) if var in self._spans else self._producers[var].span

    def corrected(self, bindings: Sequence[relax.Binding], nodes: NodeTable) -> list[relax.Binding]:
        """Returns the bindings with their corrected spans."""
        return [self._rebound(x, nodes) if x.var in self._spans else x for x in bindings]

    def _rebound(self, binding: relax.Binding, nodes: NodeTable) -> relax.Binding:
        call, span = binding.value, self._span(binding.var)
        if span is None or span.same_as(call.span):
            return binding
        moved = nodes.read(new_call(call, call.args, span, call.ty))
        return nodes.bind(moved, binding.var)
