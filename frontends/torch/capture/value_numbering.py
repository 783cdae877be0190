"""Value numbering across graphs, which finds duplicate cases and state that changes no result."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch.fx import GraphModule, Node

from tessera_tvm.frontends.torch.capture.dynamic_inputs import solved
from tessera_tvm.frontends.torch.exported_model import SYMBOLIC, Case, Slot
from tessera_tvm.frontends.torch.fx.programs import (
    example_of,
    kind_of,
    map_nodes,
    outputs_of,
    weights_of,
)
from tessera_tvm.frontends.torch.internals import OpOverload, pytree, sympy_expr
from tessera_tvm.frontends.torch.operators import arguments, aten, draws_randomly
from tessera_tvm.frontends.torch.tensors import NUMBER_TYPES, is_plain
from tessera_tvm.frontends.torch.tracing.size_conditions import Substitution

_SMALL = 1 << 12  # the most elements of a constant that is compared by value
_RESHAPES = {aten.view, aten.reshape, aten._unsafe_view, aten.flatten, aten.unflatten}
_RESHAPES |= {aten.squeeze, aten.unsqueeze}
# These keep their operand's values if they keep its shape and dtype.
_COPIES = _RESHAPES | {aten.alias, aten.clone, aten.contiguous, aten.detach, aten.expand}
_COPIES |= {aten.slice, aten.narrow, aten.to, aten._to_copy}


class ValueNumbering:
    """Gives equal numbers to values that are computed in the same way, in any graph."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self.varying: set[int] = set()  # the values that may differ between two calls

    def number(self, *parts: object, varies: bool = False) -> ValueNumber:
        leaves, spec = pytree.tree_flatten(parts)
        key = (str(spec), *((type(x), repr(x) if isinstance(x, float) else x) for x in leaves))
        found = ValueNumber(self._numbers.setdefault(key, len(self._numbers)))
        if varies or any(map(self._varies, leaves)):
            self.varying.add(found)
        return found

    def _varies(self, leaf: object) -> bool:
        is_varying = isinstance(leaf, ValueNumber) and leaf in self.varying
        return is_varying or isinstance(leaf, sympy.Basic)

    def of(
        self, case: Case, values: Substitution, slots: Mapping[Slot, ValueNumber] | None = None
    ) -> dict[Hashable, ValueNumber]:
        """Numbers a case's results and writes, given values for its variables and slots."""
        graph = _Graph(self, case, values)
        known = {x: self.number("input", n, varies=True) for n, x in enumerate(case.arguments)}
        for slot, node in case.slot_inputs.items():
            known[node] = (slots or {}).get(slot) or self.number(slot, varies=True)
        known |= {node: self.number(_constant(x)) for node, x in weights_of(case.program).items()}
        numbered = graph.run(known)
        names = {node.name: n for n, node in enumerate(case.arguments)}
        places = iter((*range(len(case.results)), *case.writes))
        specs = case.program.graph_signature.output_specs
        keys = [("input", names.get(x.target)) if x.target else next(places) for x in specs]
        shapes = [graph.describe(example_of(node)) for node in case.arguments]
        return {"inputs": self.number(shapes), **dict(zip(keys, numbered, strict=True))}


class ValueNumber(int):
    """A value number. It is a class of its own so that it is not mistaken for a plain int."""

    def __bool__(self) -> bool:
        return True


class _Graph:
    """Numbers the nodes of one case's graph."""

    def __init__(self, numbers: ValueNumbering, case: Case, values: Substitution) -> None:
        self._numbers, self._case, self._values = numbers, case, values
        self._draws = 0

    def describe(self, example: object) -> object:
        """Reduces a traced value to its dtype and shape, with the variables' values put in."""
        if isinstance(example, torch.Tensor):
            return example.dtype, [self.describe(size) for size in example.shape]
        if isinstance(example, tuple | list):
            return [self.describe(part) for part in example]
        if not isinstance(example, SYMBOLIC):
            return example
        expr = sympy.sympify(self._case.size(example).xreplace(self._values))
        return expr if expr.free_symbols else NUMBER_TYPES[type(example)](expr)

    def run(self, known: dict[Node, Any]) -> list[ValueNumber]:
        program = self._case.program
        for node in program.graph.nodes:
            example = example_of(node)
            symbols = self._case.symbols.keys()
            is_size = isinstance(example, SYMBOLIC) and sympy_expr(example).free_symbols <= symbols
            if is_size or (node.op == "placeholder" and isinstance(example, int)):
                known[node] = self.describe(example)
            elif node.op == "get_attr":
                body = getattr(program.graph_module, node.target)
                known[node] = self._numbers.number(*_body(body))
            elif node.op == "call_function":
                known[node] = self._call(node, known)
        results = map_nodes(outputs_of(program.graph_module), known)
        return [x if isinstance(x, ValueNumber) else self._numbers.number(x) for x in results]

    def _call(self, node: Node, known: dict[Node, Any]) -> ValueNumber:
        kind, result = kind_of(node), self.describe(example_of(node))
        args, kwargs = map_nodes((node.args, node.kwargs), known)
        if kind in _COPIES and result == self.describe(example_of(node.args[0])):
            return args[0]
        if kind in _RESHAPES or kind is aten.expand:
            return self._numbers.number(kind is aten.expand, args[0], result)
        op = node.target
        given: Any = arguments(op, args, kwargs) if isinstance(op, OpOverload) else (args, kwargs)
        if kind is aten.slice:  # the result's shape already determines its end
            given |= {"start": given["start"] or 0, "end": None}
        if kind is aten.scaled_dot_product_attention:
            keys = self.describe(example_of(node.args[1]).shape[-2])
            given["is_causal"] &= keys != 1  # every query sees the first key
        draws = draws_randomly(node)
        self._draws += draws
        return self._numbers.number(node.target, given, result, draws * self._draws, varies=draws)


def _constant(tensor: object) -> Hashable:
    if not is_plain(tensor):
        return id(tensor)
    layout = str((tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj()))
    is_small = tensor.numel() <= _SMALL and not tensor.is_meta
    return layout, repr(tensor.tolist()) if is_small else tensor.data_ptr()


def _body(held: object) -> Iterator[Hashable]:
    """Yields the code and the constants of a branch's or a loop's body."""
    if not isinstance(held, GraphModule):
        yield _constant(held)
        return
    yield held.code
    for node in held.graph.find_nodes(op="get_attr"):
        yield from _body(getattr(held, node.target))
    if any(map(draws_randomly, held.graph.nodes)):
        yield sympy.Symbol("random")


def covers(general: Case, special: Case) -> bool:
    """Whether the general case computes what the special one does, wherever that one applies."""
    structures = ((x.stage, x.next_stage, x.result, x.assignments) for x in (general, special))
    fixed = (
        (x.xreplace(special.values), n.xreplace(special.values)) for x, n in general.values.items()
    )
    if len(set(map(repr, structures))) > 1 or any(a != b for a, b in fixed):
        return False
    numbers, known = ValueNumbering(), {**dict(_fixed_terms(special)), **special.values}
    try:
        return numbers.of(general, known) == numbers.of(special, known)
    except (ArithmeticError, AssertionError, TypeError):  # a formula has no value at these sizes
        return False


def _fixed_terms(case: Case) -> Iterator[tuple[sympy.Expr, sympy.Expr]]:
    """Yields the terms, such as `n // 20`, that a case's conditions fix, with their values."""
    for fact in (x.expr for x in case.regions[0] if x.expr.is_Equality and x.expr.rhs.is_Integer):
        if (value := solved(fact.lhs, fact.rhs)).is_Integer:
            yield fact.lhs.as_coeff_Add()[1].as_coeff_Mul()[1], value


def is_stateless(cases: Sequence[Case], first: Collection[Slot]) -> bool:
    """Whether every call behaves like the first, because the state is a cache or is never read."""
    numbers = ValueNumbering()
    # For each stage, the slots that hold the same value whenever it is reached.
    constant = {0: {x: numbers.number("first", x) for x in first if x.kind is torch.Tensor}}
    while True:
        before = {stage: dict(slots) for stage, slots in constant.items()}
        effects = {x: numbers.of(x, x.values, before[x.stage]) for x in cases if x.stage in before}
        for case, numbered in effects.items():
            new = {x: numbered[x] for x in case.writes if numbered[x] not in numbers.varying}
            old = constant.setdefault(case.next_stage, new)
            constant[case.next_stage] = {x: old[x] for x in old if new.get(x) == old[x]}
        if constant == before:
            break

    def behaviour(case: Case, numbered: Mapping[Hashable, ValueNumber]) -> Hashable:
        visible = frozenset(x for x in numbered.items() if not isinstance(x[0], Slot))
        regions = frozenset(frozenset(x.expr for x in region) for region in case.regions)
        return visible, regions, repr((case.result, case.assignments))

    starts = [case for case in cases if case.stage == 0]
    as_first = {x: numbers.number("first", x) for x in first}
    symbols = {n for x in first for n in (*x.shape, x.symbol) if isinstance(n, sympy.Symbol)}
    expected = {behaviour(x, numbers.of(x, x.values, as_first)) for x in starts}
    return not any(_depends_on(case, symbols, numbers) for case in starts) and all(
        {behaviour(x, numbered) for x, numbered in effects.items() if x.stage == stage} == expected
        for stage in constant
    )


def _depends_on(case: Case, symbols: set[sympy.Symbol], numbers: ValueNumbering) -> bool:
    """Whether a case's conditions or results depend on any of these variables."""
    conditions = (x.expr for region in case.regions for x in region)
    others = {x: sympy.Dummy(**x.assumptions0) for x in symbols}
    old, new = (numbers.of(case, {**x, **case.values}) for x in ({}, others))
    differs = any(old[key] != new[key] for key in old if not isinstance(key, Slot))
    return differs or any(x.free_symbols & symbols for x in conditions)
