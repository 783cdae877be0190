"""The conditions on input sizes that tracing relied on without writing them into the graph."""

from __future__ import annotations

from typing import Any

import sympy

from tessera_tvm.frontends.torch.sizes import Sizes


def _rules_out_one(guard: Any) -> bool:
    """Whether a guard only says that some size is not 0 or 1.

    Tracing asks that of every size, to choose strides. Like PyTorch, we let such sizes through.
    """
    if isinstance(guard, sympy.And | sympy.Or):
        return (all if isinstance(guard, sympy.And) else any)(map(_rules_out_one, guard.args))
    if not isinstance(guard, sympy.Ne) or any("Mod" in type(s).__name__ for s in guard.args):
        return False
    return any(side in (0, 1) for side in guard.args)


class Guards:
    """Checks a shape environment's guards, which decompositions can add to."""

    def __init__(self, environment: Any, sizes: Sizes) -> None:
        self._environment, self._sizes, self._seen = environment, sizes, 0

    def check_new(self) -> None:
        guards = self._environment.guards if self._environment else []
        for guard in guards[self._seen :]:
            merged = {s: self._environment.replace(s) for s in self._sizes.unknown(guard.expr)}
            expr = guard.expr.xreplace(merged)
            if not self._sizes.unknown(expr) and not _rules_out_one(expr):
                self._sizes.assume(expr)
        self._seen = len(guards)
