"""The one driver that runs every rewrite rule.

It visits each function from first binding to last. A rule sees a flat, typed call whose operands
are already rewritten, and returns a replacement or None. Replacements are rewritten in turn, take
their source locations as `provenance` says, and share any call that was made before.

A binding that no rule changes is kept. One whose operands were replaced keeps its variable if it
keeps its type, so a change rebuilds only the direct users of the value that changed.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, lru_cache
from types import ModuleType

from tvm import ir, relax

from tessera_tvm.base.errors import TesseraError
from tessera_tvm.ir import builder
from tessera_tvm.ir.graph import Graph, graph_functions, op_name, operands, substitute
from tessera_tvm.ir.location import location
from tessera_tvm.ir.nodes import CachedBinding, CachedCall, Key
from tessera_tvm.ir.types import Value
from tessera_tvm.passes.context import Kind, context
from tessera_tvm.passes.failure import internal_error
from tessera_tvm.passes.provenance import Provenance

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


@lru_cache(maxsize=256)
def _by_operator(rules: tuple[Rule, ...]) -> Callable[[str], list[Rule]]:
    return cache(lambda name: [x for x in rules if name and x.operators & {name, ANY}])


class Rewriter(builder.Builder):
    """A builder that rebuilds one function, and offers each call to the rules before binding it."""

    def __init__(
        self, blocks: relax.BlockBuilder, function: relax.Function, rules: Sequence[Rule]
    ) -> None:
        super().__init__(blocks)
        self.graph = Graph(function)  # the function as it was before this pass
        self.origin: ir.Var = None  # the variable of `graph` that is being rewritten
        self.mapped: dict[ir.Var, Value] = {}  # for each variable of `graph` that was replaced
        self.notes: dict[Hashable, Value | bool] = {}  # rules keep their own state here
        self._rules = tuple(rules)
        self._rules_for = _by_operator(self._rules)
        self._context = context()
        self._uses: Counter[Value] = Counter()
        self._emitted: dict[Key, Value] = {}
        self._provenance = Provenance(self.producers)
        self.adopt_weights(self.graph.weights)

    def run(self) -> list[Value]:
        """Rewrites every binding, and returns the function's new outputs."""
        replaced, users = self.mapped.keys(), self.graph.users
        for binding in self.graph.bindings:
            var, value = binding.var, binding.value
            self.origin, self.span = var, value.span
            if replaced.isdisjoint(operands(value)):
                is_cast = type(binding) is not CachedBinding
                result = self.append(binding) if is_cast else self._offer(value, binding)
            elif type(value) is CachedCall:
                value = self.typed(substitute(value, self.mapped))
                result = self._offer(value, binding)
            else:
                result = self.rebind(binding, value := substitute(value, self.mapped))
            self._uses[result] += len(users[var])
            if not result.same_as(var):
                self.mapped[var] = result
                self._uses[result] -= any(map(result.same_as, operands(value)))
        self.span = None
        return [self.mapped.get(output, output) for output in self.graph.outputs]

    def rebuilt(self, outputs: list[Value]) -> relax.Function:
        """Returns the rewritten function, which is the original one if nothing has changed."""
        graph = self.graph
        if self.bindings == graph.bindings and outputs == graph.outputs:
            return graph.function
        self.bindings = self._provenance.corrected(self.bindings, self.nodes)
        return self.function(graph.inputs, outputs).with_attrs(dict(graph.function.attrs.items()))

    @contextmanager
    def also_applying(self, rules: Sequence[Rule]) -> Iterator[None]:
        """Offers the calls that are emitted within the block to `rules` first."""
        own = self._rules, self._rules_for
        self._rules = (*rules, *self._rules)
        self._rules_for = _by_operator(self._rules)
        try:
            yield
        finally:
            self._rules, self._rules_for = own

    def used_once(self, value: Value) -> bool:
        return self._uses[value] <= 1

    def use_count(self, value: Value) -> int:
        return self._uses[value]

    def bind(self, value: Value) -> Value:
        return self._offer(value, None)

    def _offer(self, value: Value, original: relax.Binding | None) -> Value:
        """Returns the result of an equal earlier call, or else of the first rule that applies."""
        result = self._emitted.get(key := self.nodes.key(value))
        is_original = original is not None and type(value) is CachedCall
        if result is not None:
            if is_original:
                self._provenance.merged(value, result)
            return result
        count = len(self.bindings)
        for candidate in self._rules_for(op_name(value)):
            if (result := self._attempt(candidate, value)) is not None:
                if is_original:
                    self._provenance.replaced(value, result, self.bindings[count:])
                break
        else:
            result = self.append(self._binding_of(value, original))
        self._emitted.setdefault(key, result)
        return result

    def _binding_of(self, value: Value, original: relax.Binding | None) -> relax.Binding:
        """Returns a binding of `value` that keeps as much of the original one as it can."""
        if original is not None and original.value is value:
            return original
        if original is not None and original.var.ty is value.ty:
            return self.nodes.bind(value, original.var)
        return self.nodes.bind(value)

    def _attempt(self, candidate: Rule, call: ir.Call) -> Value | None:
        shared = self._context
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
            done[name] = driver.rebuilt(outputs(driver.run()))
    return ir.IRModule(dict(blocks.get().functions_items()) | done)
