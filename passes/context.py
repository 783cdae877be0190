"""What the passes of one compilation share, beside the module and its weights."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal

from tessera_tvm.base.logging import LOG, TRACE
from tessera_tvm.base.target import Target
from tessera_tvm.base.tuning_records import Key, Lookup, kept_plan
from tessera_tvm.ir.hints import Hint
from tessera_tvm.ir.location import location

Kind = Literal["required", "optional", "plan"]


@dataclass(frozen=True)
class Rewrite:
    """One change to the model: a rule applied, a group fused, a user's pass, or a tuned plan."""

    step: str
    rule: str  # empty for a user's pass
    span: Any
    kind: Kind = "optional"


@dataclass(frozen=True)
class BisectionHooks:
    """How a bisection limits and watches a compilation.

    Only the first `limits[kind]` rewrites of a kind are made. Those are the same in every run.
    """

    limits: Mapping[str, int] = field(default_factory=dict)
    trying: Callable[[Rewrite], None] | None = None
    made: Callable[[Rewrite], None] | None = None


@dataclass
class Context:
    target: Target
    opt_level: int = 2
    disabled: frozenset[str] = frozenset()
    guards: bool = True
    bisection: BisectionHooks = field(default_factory=BisectionHooks)
    precision: str | None = None
    tuned: Lookup = kept_plan
    keep_float32: tuple[str, ...] = ()
    gates: dict[str, Any] | None = None  # if given, it gets a weight that switches each layer
    numerics: str = "fast"
    whole_model: bool = False  # so a precision that finds nothing to act on is refused
    layers: dict[str, None] = field(default_factory=dict)  # that have floating-point products
    records: dict[Key, Any] = field(default_factory=dict)  # what `tuned` has answered
    sizes_checked: bool = True  # by the front end
    hints: Mapping[str, Hint] = field(default_factory=dict)
    step: str = ""  # the pass that is running
    rewrites: list[Rewrite] = field(default_factory=list)
    raised: BaseException | None = None  # by a step; TVM passes on only a copy of its text
    _counts: Counter[str] = field(default_factory=Counter)

    @contextmanager
    def active(self) -> Iterator[Context]:
        token = _ACTIVE.set(self)
        try:
            yield self
        finally:
            _ACTIVE.reset(token)

    def hint(self, span: Any) -> Hint:
        return self.hints.get(location(span).node, Hint()) if self.hints else Hint()

    def has_room(self, kind: Kind) -> bool:
        return kind not in self.bisection.limits or self._counts[kind] < self.bisection.limits[kind]

    def report_attempt(self, rule: str, span: Any) -> None:
        """Say what is about to run, in case it never returns."""
        if self.bisection.trying:
            self.bisection.trying(Rewrite(self.step, rule, span))

    def allows(self, rule: str, span: Any, kind: Kind = "optional") -> bool:
        """Whether to make a rewrite. If so, it is recorded as made."""
        if rule in self.disabled or not self.has_room(kind):
            return False
        self._counts[kind] += 1
        self.rewrites.append(Rewrite(self.step, rule, span, kind))
        if self.bisection.made:
            self.bisection.made(self.rewrites[-1])
        if LOG.isEnabledFor(TRACE):
            LOG.log(TRACE, "%s: %s at %s", self.step, rule, location(span))
        return True


_ACTIVE: ContextVar[Context] = ContextVar("context")


def context() -> Context:
    return _ACTIVE.get()
