"""Traces a call again with one answer changed, to learn whether the results depend on it."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch.export import ExportedProgram

from tessera_tvm.errors import ExportError
from tessera_tvm.frontends.torch.capture import fingerprints
from tessera_tvm.frontends.torch.capture.shell import Probe, Shell
from tessera_tvm.frontends.torch.capture.state import changed_paths
from tessera_tvm.frontends.torch.cases import Case, weights_of
from tessera_tvm.frontends.torch.table import draws_randomly

Retrace = Callable[[Shell], Case]


class DependsOnText(ValueError):
    """Not a Tessera error yet, since a counter may still be traced value by value."""


def is_same_under(probe: Probe, shell: Shell, case: Case, retrace: Retrace) -> bool:
    try:
        probed = retrace(other := shell.probing(probe))
    except Exception:
        return False
    return fingerprints.covers(case, probed) and not changed_paths(shell.after, other.after)


def check_text(shell: Shell, case: Case, retrace: Retrace) -> None:
    """A size may be printed, but not be a key or a name."""
    if shell.numbers.were_spelled and not is_same_under(Probe.TEXT, shell, case, retrace):
        raise DependsOnText("its results depend on the text of a number that changes between calls")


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
        torch.testing.assert_close(apart, together, rtol=0.02, atol=0.01, equal_nan=True)
    except AssertionError:
        raise ExportError(
            "the model's results depend on whether two of its inputs are the same object",
            hints=["compile a function that takes that tensor once, and passes it on twice"],
        ) from None


def _operators(case: Case) -> list[object]:
    calls = (x for x in case.program.graph.nodes if x.op == "call_function")
    return [(x.target, [y for y in x.args if isinstance(y, int | float | str)]) for x in calls]


def _evaluated(program: ExportedProgram, inputs: list[object]) -> object:
    with torch.no_grad():
        return program.graph_module(*weights_of(program).values(), *inputs)
