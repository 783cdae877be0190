"""The one driver that runs every rewrite rule.

It rebuilds each function from first binding to last. A rule sees a flat, typed call whose operands
are already rewritten, and returns a replacement or None. Replacements are rewritten in turn, take
the call's source location, and share any call that was made before.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from types import ModuleType

import tvm_ffi
from tvm import ir, relax

from tessera_tvm.base.errors import TesseraError
from tessera_tvm.ir import builder
from tessera_tvm.ir.graph import Graph, graph_functions, op_name, operands, substitute
from tessera_tvm.ir.location import location
from tessera_tvm.ir.types import Value
from tessera_tvm.passes.context import Kind, context
from tessera_tvm.passes.failure import internal_error

ANY = "*"
Apply = Callable[[ir.Call], Value | None]  # returns the call's replacement, or None to keep it


@dataclass(frozen=True, eq=False)
class Rule:
    name: str
    operators: frozenset[str]
    apply: Apply
    required: bool = False


def rule(*operators: str, required: bool = False) -> Callable[[Apply], Rule]:
    """Makes a function into a rule of the same name, for calls of `operators` (or of `ANY`)."""
    return lambda apply: Rule(apply.__name__, frozenset(operators), apply, required)


def rules_of(*modules: ModuleType) -> tuple[Rule, ...]:
    """Returns the rules that some Python modules define, in order."""
    return tuple(x for module in modules for x in vars(module).values() if isinstance(x, Rule))


@lru_cache(maxsize=4096)
def _rules_for(operator: str, rules: tuple[Rule, ...]) -> list[Rule]:
    return [x for x in rules if operator and x.operators & {operator, ANY}]


class Rewriter(builder.Builder):
    """A builder that rebuilds one function, and offers each call to the rules before binding it."""

    def __init__(
        self, blocks: relax.BlockBuilder, function: relax.Function, rules: Sequence[Rule]
    ) -> None:
        super().__init__(blocks)
        self.graph = Graph(function)  # the function as it was before this pass
        self.origin: ir.Var = None  # the variable of `graph` that is being rewritten
        self.mapped: dict[ir.Var, Value] = {}  # the replacement of each variable of `graph`
        self.notes: dict[Hashable, Value | bool] = {}  # rules keep their own state here
        self._rules = tuple(rules)
        self._uses: Counter[Value] = Counter()
        self._emitted: dict[Hashable, list[tuple[Value, Value]]] = defaultdict(list)
        self.adopt_weights(self.graph.weights)

    def run(self) -> list[Value]:
        """Rewrites every binding, and returns the function's new outputs."""
        for binding in self.graph.bindings:
            self.origin, value = binding.var, substitute(binding.value, self.mapped)
            self.mapped[binding.var] = result = self.rebind(binding, value)
            forwarded = any(result.same_as(operand) for operand in operands(value))
            self._uses[result] += len(self.graph.users[binding.var]) - forwarded
        return [self.mapped.get(output, output) for output in self.graph.outputs]

    @contextmanager
    def also_applying(self, rules: Sequence[Rule]) -> Iterator[None]:
        """Offers the calls that are emitted within the block to `rules` first."""
        own, self._rules = self._rules, (*rules, *self._rules)
        try:
            yield
        finally:
            self._rules = own

    def used_once(self, value: Value) -> bool:
        return self._uses[value] <= 1

    def use_count(self, value: Value) -> int:
        return self._uses[value]

    def bind(self, value: Value) -> Value:
        """Returns the result of an equal earlier call, or else of the first rule that applies."""
        name = op_name(value)
        variables = (x for x in operands(value) if isinstance(x, ir.Var))
        emitted = self._emitted[name, tvm_ffi.structural_hash(value.ty), *variables]
        for earlier, result in emitted:
            if tvm_ffi.structural_equal(earlier, value):
                return result
        attempts = (self._attempt(candidate, value) for candidate in _rules_for(name, self._rules))
        result = next((result for result in attempts if result is not None), None)
        emitted.append((value, super().bind(value) if result is None else result))
        return emitted[-1][1]

    def _attempt(self, candidate: Rule, call: ir.Call) -> Value | None:
        shared = context()
        kind: Kind = "required" if candidate.required else "optional"
        if not shared.has_room(kind):
            return None
        shared.report_attempt(candidate.name, self.span)
        try:
            replacement = candidate.apply(call)
            if replacement is None or not shared.allows(candidate.name, self.span, kind):
                return None
            return self.emit(replacement)
        except TesseraError as error:
            error.place(location(self.span))
            raise
        except Exception as error:
            optional = None if candidate.required else candidate.name
            what = f"the rule {candidate.name}"
            raise internal_error(what, error, self.span, optional) from error


def rewriter() -> Rewriter:
    """Returns the driver that is running the current rule."""
    current = builder.current()
    assert isinstance(current, Rewriter)
    return current


def rewrite(
    module: ir.IRModule,
    rules: Sequence[Rule],
    outputs: Callable[[list[Value]], list[Value]] = lambda values: values,
) -> ir.IRModule:
    """Applies `rules` throughout a module. `outputs` may replace each function's results."""
    blocks, done = relax.BlockBuilder(module), {}
    for name, function in graph_functions(module):
        with Rewriter(blocks, function, rules) as driver:
            rebuilt = driver.function(driver.graph.inputs, outputs(driver.run()))
        done[name] = rebuilt.with_attrs(dict(function.attrs.items()))
    return ir.IRModule(dict(blocks.get().functions_items()) | done)
