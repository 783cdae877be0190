"""Value numbering across graphs, which finds the cases and the state that change no result."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch.fx import GraphModule, Node

from tessera_tvm.frontends.torch.capture.dynamic_inputs import solved
from tessera_tvm.frontends.torch.exported_model import (
    NUMBER_TYPES,
    SYMBOLIC,
    Case,
    Slot,
    example_of,
    weights_of,
)
from tessera_tvm.frontends.torch.internals import OpOverload, pytree
from tessera_tvm.frontends.torch.table import arguments, aten, draws_randomly
from tessera_tvm.frontends.torch.tensors import is_plain

_SMALL = 1 << 12  # the most elements of a constant that is compared by value
_RESHAPES = {
    getattr(aten, name)
    for name in "view reshape _unsafe_view flatten unflatten squeeze unsqueeze".split()  # noqa: SIM905
}
# These keep their operand's values if they keep its shape and dtype.
_COPIES = _RESHAPES | {
    getattr(aten, name)
    for name in "alias clone contiguous detach expand slice narrow to _to_copy".split()  # noqa: SIM905
}


class Fingerprints:
    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self.varying: set[int] = set()  # those that may differ between two calls

    def number(self, *parts: Any, varies: bool = False) -> Print:
        leaves, spec = pytree.tree_flatten(parts)
        key = (str(spec), *((type(x), repr(x) if isinstance(x, float) else x) for x in leaves))
        found = Print(self._numbers.setdefault(key, len(self._numbers)))
        if varies or any(self._varies(x) for x in leaves):
            self.varying.add(found)
        return found

    def _varies(self, leaf: object) -> bool:
        return isinstance(leaf, sympy.Basic) or (isinstance(leaf, Print) and leaf in self.varying)

    def of(
        self,
        case: Case,
        values: Mapping[sympy.Symbol, sympy.Expr],
        slots: Mapping[Slot, Print] | None = None,
    ) -> dict[Hashable, Print]:
        """Each of a case's effects when its variables have these values. Slots key their own."""
        graph = _Graph(self, case, values)
        known = {x: self.number("input", n, varies=True) for n, x in enumerate(case.arguments)}
        for slot, node in zip(case.reads, case.inputs[len(known) :], strict=True):
            known[node] = (slots or {}).get(slot) or self.number(slot, varies=True)
        known |= {node: self.number(_constant(x)) for node, x in weights_of(case.program).items()}
        prints = graph.run(known)
        names = {node.name: n for n, node in enumerate(case.arguments)}
        places = iter((*range(len(case.results)), *case.writes))
        specs = case.program.graph_signature.output_specs
        keys = [("input", names.get(x.target)) if x.target else next(places) for x in specs]
        shapes = [graph.describe(example_of(node)) for node in case.arguments]
        return {"inputs": self.number(shapes), **dict(zip(keys, prints, strict=True))}


class Print(int):
    def __bool__(self) -> bool:
        return True


class _Graph:
    def __init__(
        self, numbers: Fingerprints, case: Case, values: Mapping[sympy.Symbol, sympy.Expr]
    ) -> None:
        self._numbers, self._case, self._values = numbers, case, values
        self._draws = 0

    def describe(self, example: Any) -> Any:
        if isinstance(example, torch.Tensor):
            return example.dtype, [self.describe(size) for size in example.shape]
        if isinstance(example, tuple | list):
            return [self.describe(part) for part in example]
        if not isinstance(example, SYMBOLIC):
            return example
        expr = sympy.sympify(self._case.size(example).xreplace(self._values))
        return expr if expr.free_symbols else NUMBER_TYPES[type(example)](expr)

    def run(self, known: dict[Node, Any]) -> list[Print]:
        program = self._case.program
        for node in program.graph.nodes:
            example = example_of(node)
            is_size = isinstance(example, SYMBOLIC) and self._is_of_variables(example)
            if is_size or (node.op == "placeholder" and isinstance(example, int)):
                known[node] = self.describe(example)
            elif node.op == "get_attr":
                known[node] = self._numbers.number(
                    *_body(getattr(program.graph_module, node.target))
                )
            elif node.op == "call_function":
                known[node] = self._call(node, known)
        results = torch.fx.map_arg(program.graph.output_node().args[0], known.__getitem__)
        return [x if isinstance(x, Print) else self._numbers.number(x) for x in results]

    def _is_of_variables(self, number: Any) -> bool:
        return number.node.expr.free_symbols <= self._case.symbols.keys()

    def _call(self, node: Node, known: dict[Node, Any]) -> Print:
        kind, result = getattr(node.target, "overloadpacket", None), self.describe(example_of(node))
        args: Any = torch.fx.map_arg(node.args, known.__getitem__)
        kwargs: Any = torch.fx.map_arg(node.kwargs, known.__getitem__)
        if kind in _COPIES and result == self.describe(example_of(node.args[0])):
            return args[0]
        if kind in _RESHAPES or kind is aten.expand:
            return self._numbers.number(kind is aten.expand, args[0], result)
        op = node.target
        given: Any = arguments(op, args, kwargs) if isinstance(op, OpOverload) else (args, kwargs)
        if kind is aten.slice:  # whose end the result's shape gives
            given |= {"start": given["start"] or 0, "end": None}
        if kind is aten.scaled_dot_product_attention:
            keys = self.describe(example_of(node.args[1]).shape[-2])
            given["is_causal"] &= keys != 1  # every query sees the first key
        draws = draws_randomly(node)
        self._draws += draws
        return self._numbers.number(node.target, given, result, draws * self._draws, varies=draws)


def _constant(tensor: Any) -> Hashable:
    if not is_plain(tensor):
        return id(tensor)
    layout = str((tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj()))
    is_small = tensor.numel() <= _SMALL and not tensor.is_meta
    return layout, repr(tensor.tolist()) if is_small else tensor.data_ptr()


def _body(held: Any) -> Iterator[Hashable]:
    """The code and constants of a branch's or a loop's body."""
    if not isinstance(held, GraphModule):
        yield _constant(held)
        return
    yield held.code
    for node in held.graph.find_nodes(op="get_attr"):
        yield from _body(getattr(held, node.target))
    if any(map(draws_randomly, held.graph.nodes)):
        yield sympy.Symbol("random")


def covers(general: Case, special: Case) -> bool:
    """Whether one case's graph computes what another's does, wherever that other applies."""
    structures = ((x.stage, x.next_stage, x.result, x.assignments) for x in (general, special))
    fixed = (
        (x.xreplace(special.values), n.xreplace(special.values)) for x, n in general.values.items()
    )
    if len(set(map(repr, structures))) > 1 or any(a != b for a, b in fixed):
        return False
    numbers, known = Fingerprints(), {**dict(_fixed_terms(special)), **special.values}
    try:
        return numbers.of(general, known) == numbers.of(special, known)
    except (ArithmeticError, AssertionError, TypeError):  # a formula has no value at these sizes
        return False


def _fixed_terms(case: Case) -> Iterator[tuple[sympy.Expr, sympy.Expr]]:
    """The terms, such as `n // 20`, that a case's conditions give one value."""
    for fact in (x.expr for x in case.regions[0] if x.expr.is_Equality and x.expr.rhs.is_Integer):
        if (value := solved(fact.lhs, fact.rhs)).is_Integer:
            yield fact.lhs.as_coeff_Add()[1].as_coeff_Mul()[1], value


def is_stateless(cases: Sequence[Case], first: Mapping[Slot, Any]) -> bool:
    """Whether every call gives what the first would: the state is a cache, or is never read."""
    numbers = Fingerprints()
    # For each stage, the slots that hold the same value whenever it is reached.
    constant = {0: {x: numbers.number("first", x) for x in first if x.kind is torch.Tensor}}
    while True:
        before = {stage: dict(slots) for stage, slots in constant.items()}
        effects = {x: numbers.of(x, x.values, before[x.stage]) for x in cases if x.stage in before}
        for case, prints in effects.items():
            new = {x: prints[x] for x in case.writes if prints[x] not in numbers.varying}
            old = constant.setdefault(case.next_stage, new)
            constant[case.next_stage] = {x: old[x] for x in old if new.get(x) == old[x]}
        if constant == before:
            break

    def behaviour(case: Case, prints: Mapping[Hashable, Print]) -> Hashable:
        visible = frozenset(x for x in prints.items() if not isinstance(x[0], Slot))
        regions = frozenset(frozenset(x.expr for x in region) for region in case.regions)
        return visible, regions, repr((case.result, case.assignments))

    starts = [case for case in cases if case.stage == 0]
    as_first = {x: numbers.number("first", x) for x in first}
    symbols = {
        size for x in first for size in (*x.shape, x.symbol) if isinstance(size, sympy.Symbol)
    }
    expected = {behaviour(x, numbers.of(x, x.values, as_first)) for x in starts}
    return not any(_mentions(case, symbols, numbers) for case in starts) and all(
        {behaviour(x, prints) for x, prints in effects.items() if x.stage == stage} == expected
        for stage in constant
    )


def _mentions(case: Case, symbols: set[sympy.Symbol], numbers: Fingerprints) -> bool:
    """Whether a case's conditions or results depend on any of these variables."""
    conditions = (x.expr for region in case.regions for x in region)
    others = {x: sympy.Dummy(**x.assumptions0) for x in symbols}
    old, new = (numbers.of(case, {**x, **case.values}) for x in ({}, others))
    differs = any(old[key] != new[key] for key in old if not isinstance(key, Slot))
    return differs or any(x.free_symbols & symbols for x in conditions)
