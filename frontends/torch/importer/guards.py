"""Checks at run time the conditions on sizes that tracing assumed but did not put in the graph."""

from collections.abc import Iterator
from contextlib import contextmanager

from tessera_tvm.frontends.torch.internals import ShapeEnv
from tessera_tvm.frontends.torch.symbolic_sizes import Sizes
from tessera_tvm.frontends.torch.tracing import locations
from tessera_tvm.ir import builder
from tessera_tvm.ir.location import to_span


class Guards:
    """Emits checks for a shape environment's guards, to which decompositions can add."""

    def __init__(self, environment: ShapeEnv | None, sizes: Sizes, seen: int = 0) -> None:
        self._environment, self._sizes, self._seen = environment, sizes, seen

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Marks a branch: a guard that is checked inside must be checked again after it."""
        seen = self._seen
        try:
            yield
        finally:
            self._seen = seen

    def check_new(self) -> None:
        if (environment := self._environment) is None:
            return
        for guard in environment.guards[self._seen :]:
            merged = {s: environment.replace(s) for s in self._sizes.unknown(guard.expr)}
            expr = guard.expr.xreplace(merged)
            if not self._sizes.unknown(expr):
                span = builder.current().span or to_span(locations.of_guard(guard))
                with builder.current().at(span):
                    self._sizes.assume(expr)
        self._seen = len(environment.guards)
