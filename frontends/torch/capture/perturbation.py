"""Traces a call again with one answer changed, to learn whether the results depend on it."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import torch
from torch.export import ExportedProgram

from tessera_tvm.base.errors import ExportError
from tessera_tvm.frontends.torch.capture import value_numbering
from tessera_tvm.frontends.torch.capture.call_tracer import Probe, Shell
from tessera_tvm.frontends.torch.capture.opaque_values import WasRead
from tessera_tvm.frontends.torch.capture.snapshots import Path
from tessera_tvm.frontends.torch.capture.state import changed_paths
from tessera_tvm.frontends.torch.capture.symbolic_ints import DependsOnText
from tessera_tvm.frontends.torch.exported_model import Case, weights_of
from tessera_tvm.frontends.torch.table import draws_randomly
from tessera_tvm.runtime.signature import IN_ORDER, Tree

Retrace = Callable[[Shell], Case]

_MAX_ANSWERINGS = 8


def _changes(other: Shell, shell: Shell, case: Case, retrace: Retrace) -> list[Path] | None:
    """None if the results differ under a probe, and otherwise where the model's objects do."""
    try:
        probed = retrace(other)
    except Exception:
        return None
    return changed_paths(shell.after, other.after) if value_numbering.covers(case, probed) else None


def is_same_under(probe: Probe, shell: Shell, case: Case, retrace: Retrace) -> bool:
    return _changes(shell.probing(probe), shell, case, retrace) == []


def _is_harmless(other: Shell, shell: Shell, case: Case, retrace: Retrace) -> bool:
    """What a probe changes in the objects may still be a log, which later traces will show."""
    paths = _changes(other, shell, case, retrace)
    return paths is not None and (not paths or shell.state.stop_reading(paths))


def check_text(shell: Shell, case: Case, retrace: Retrace) -> None:
    """A size may be printed, but not be a key or a name."""
    if shell.numbers.were_spelled and not _is_harmless(
        shell.probing(Probe.TEXT), shell, case, retrace
    ):
        raise DependsOnText


def check_stand_ins(shell: Shell, case: Case, retrace: Retrace) -> None:
    """Every way of answering the model's questions about stand-ins must give the same results."""
    tried: set[frozenset[Hashable]] = {frozenset()}
    pending = [(frozenset[Hashable](), shell)]
    for true_at, traced in pending:
        for place, stand_in in traced.questions.asked.items():
            if (answers := true_at | {place}) not in tried:
                other = shell.probing(Probe.STAND_IN, answers)
                if len(tried) == _MAX_ANSWERINGS or not _is_harmless(other, shell, case, retrace):
                    raise WasRead(stand_in)
                tried.add(answers)
                pending.append((answers, other))


def with_key_order(shell: Shell, case: Case, retrace: Retrace) -> Case:
    """A model that goes through the items of a dict argument needs them in the example's order."""
    parameters = tuple(replace(x, tree=_in_order(x.tree)) for x in case.parameters)
    is_free = parameters == case.parameters or is_same_under(Probe.ORDER, shell, case, retrace)
    return case if is_free else replace(case, parameters=parameters)


def _in_order(tree: Tree) -> Tree:
    value = IN_ORDER if tree.kind == "dict" and len(tree.keys) > 1 else tree.value
    return replace(tree, value=value, children=tuple(map(_in_order, tree.children)))


def check_identity(shell: Shell, case: Case, retrace: Retrace) -> None:
    """Inputs are traced apart. If the example repeats one, `query is key` must change no result.

    Attention layers ask that only to pick a faster way, so the two graphs are compared by value.
    """
    examples = [leaf.example for leaf in shell.call.leaves if torch.is_tensor(leaf.example)]
    if len(set(map(id, examples))) == len(examples) or shell.stage.slots:
        return
    joined = retrace(shell.probing(Probe.IDENTITY))
    if any(map(draws_randomly, case.program.graph.nodes)) or _operators(case) == _operators(joined):
        return
    inputs = [leaf.with_values(shell.point) for leaf in shell.call.leaves]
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


def _has_floats(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.numel() > 0


def _operators(case: Case) -> list[object]:
    calls = (x for x in case.program.graph.nodes if x.op == "call_function")
    return [(x.target, [y for y in x.args if isinstance(y, int | float | str)]) for x in calls]


def _evaluated(program: ExportedProgram, inputs: list[object]) -> list[Any]:
    with torch.no_grad():
        return program.graph_module(*weights_of(program).values(), *inputs)
