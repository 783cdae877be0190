"""Traces a call again with one thing changed, to learn whether the results depend on that thing."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace

import torch
from torch.export import ExportedProgram

from tessera_tvm.base.errors import ExportError
from tessera_tvm.base.logging import LOG
from tessera_tvm.frontends.torch.capture.call_tracer import CallTracer, Perturbation
from tessera_tvm.frontends.torch.capture.opaque_values import OpaqueValueRead
from tessera_tvm.frontends.torch.capture.snapshots import Path
from tessera_tvm.frontends.torch.capture.state import changed_paths
from tessera_tvm.frontends.torch.capture.symbolic_ints import DependsOnText
from tessera_tvm.frontends.torch.capture.value_numbering import covers
from tessera_tvm.frontends.torch.exported_model import Case
from tessera_tvm.frontends.torch.fx.programs import weights_of
from tessera_tvm.frontends.torch.operators import draws_randomly
from tessera_tvm.runtime.signature import IN_ORDER, Parameter, Tree

_MAX_COMBINATIONS = 8  # of outcomes, for the branches on opaque values


@dataclass(frozen=True)
class Perturber:
    """Compares the `case` that `tracer` gave with those that `retrace` makes of other tracers."""

    tracer: CallTracer
    case: Case
    retrace: Callable[[CallTracer], Case]

    def _changes(self, other: CallTracer) -> list[Path] | None:
        """Lists where another trace leaves the objects different. None means different results."""
        try:
            case = self.retrace(other)
        except Exception:  # the model's own code may raise anything in a perturbed trace
            LOG.debug("a perturbed trace failed, so the results count as changed", exc_info=True)
            return None
        return changed_paths(self.tracer.after, other.after) if covers(self.case, case) else None

    def is_same_under(self, perturbation: Perturbation) -> bool:
        return self._changes(self.tracer.perturbed(perturbation)) == []

    def _is_harmless(self, other: CallTracer) -> bool:
        """Whether another trace has the same results.

        An object that differs may be a log. It becomes opaque, so later traces show if it is read.
        """
        paths = self._changes(other)
        return paths is not None and (not paths or self.tracer.state.make_opaque(paths))

    def check_text(self) -> None:
        """Lets a model print a dynamic size, but not use its digits as a key or a name."""
        was_formatted = self.tracer.numbers.was_formatted
        if was_formatted and not self._is_harmless(self.tracer.perturbed(Perturbation.TEXT)):
            raise DependsOnText

    def check_opaque_branches(self) -> None:
        """Checks that all outcomes of the branches on opaque values give the same results."""
        tried: set[frozenset[Hashable]] = {frozenset()}
        pending = [(frozenset[Hashable](), self.tracer)]
        for true_at, traced in pending:
            for place, opaque in traced.branches.asked.items():
                if (outcomes := true_at | {place}) not in tried:
                    other = self.tracer.perturbed(Perturbation.OPAQUE_BRANCH, outcomes)
                    if len(tried) == _MAX_COMBINATIONS or not self._is_harmless(other):
                        raise OpaqueValueRead(opaque)
                    tried.add(outcomes)
                    pending.append((outcomes, other))

    def parameters(self) -> tuple[Parameter, ...]:
        """Returns the case's parameters, with a fixed order of dict keys if the order matters."""
        free = self.case.parameters
        ordered = tuple(replace(x, tree=_in_order(x.tree)) for x in free)
        return free if ordered == free or self.is_same_under(Perturbation.ORDER) else ordered

    def check_identity(self) -> None:
        """Checks that `query is key` changes no result, if the example passes one tensor twice.

        Inputs are traced as separate tensors. Attention layers test identity only to pick a faster
        path, so the two graphs are compared by value.
        """
        tracer, case = self.tracer, self.case
        examples = [leaf.example for leaf in tracer.call.leaves if torch.is_tensor(leaf.example)]
        if len(set(map(id, examples))) == len(examples) or tracer.stage.slots:
            return
        joined = self.retrace(tracer.perturbed(Perturbation.IDENTITY))
        is_random = any(map(draws_randomly, case.program.graph.nodes))
        if is_random or _operators(case) == _operators(joined):
            return
        inputs = [leaf.with_values(tracer.point) for leaf in tracer.call.leaves]
        try:
            apart, together = (_evaluated(x.program, inputs) for x in (case, joined))
            for a, b in zip(apart, together, strict=True):
                scale = float(b.nan_to_num(0, 0, 0).abs().max()) if _has_floats(b) else 0
                torch.testing.assert_close(a, b, rtol=0, atol=scale / 50, equal_nan=True)
        except AssertionError:
            raise ExportError(
                "the model's results depend on whether two of its inputs are the same object",
                hints=["compile a function that takes that tensor once, and passes it on twice"],
            ) from None


def _in_order(tree: Tree) -> Tree:
    value = IN_ORDER if tree.kind == "dict" and len(tree.keys) > 1 else tree.value
    return replace(tree, value=value, children=tuple(map(_in_order, tree.children)))


def _has_floats(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.numel() > 0


def _operators(case: Case) -> list[object]:
    calls = (x for x in case.program.graph.nodes if x.op == "call_function")
    return [(x.target, [y for y in x.args if isinstance(y, int | float | str)]) for x in calls]


def _evaluated(program: ExportedProgram, inputs: list[object]) -> list[torch.Tensor]:
    with torch.no_grad():
        return program.graph_module(*weights_of(program).values(), *inputs)
