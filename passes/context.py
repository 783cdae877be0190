"""The options and the state that the passes of one compilation share."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from tvm import ir

from tessera_tvm.base.logging import LOG, TRACE
from tessera_tvm.base.scopes import scoped
from tessera_tvm.base.target import Target
from tessera_tvm.base.tuning_records import Key, Lookup, TrialResult, kept_plan
from tessera_tvm.ir.hints import Hint
from tessera_tvm.ir.location import location
from tessera_tvm.ir.node_table import NodeTable
from tessera_tvm.ir.weights import Weight
from tessera_tvm.passes.database import DatabaseView
from tessera_tvm.runtime.calibration import Calibration

Kind = Literal["required", "optional", "plan"]


@dataclass(frozen=True)
class Rewrite:
    """One change to the model: a rule applied, a group fused, a plan chosen, or a user's pass."""

    step: str  # the name of the pass
    rule: str  # empty for a user's pass
    span: ir.Span | None
    kind: Kind = "optional"


@dataclass(frozen=True)
class BisectionHooks:
    """Lets a bisection limit and observe the rewrites of a compilation.

    Only the first `limits[kind]` rewrites of each kind are made. Their order is deterministic.
    """

    limits: Mapping[str, int] = field(default_factory=dict)
    on_attempt: Callable[[Rewrite], None] | None = None
    on_rewrite: Callable[[Rewrite], None] | None = None


@dataclass
class Options:
    """The validated options of a compilation. `compiler.options.check_options` creates them."""

    target: Target
    opt_level: int
    disabled: frozenset[str]  # names of passes, rules and choices
    extra_passes: tuple[ir.transform.Pass, ...]
    guards: bool
    precision: str | None = None
    keep_float32: tuple[str, ...] = ()
    calibration: Calibration | None = None
    # What calibration measured, by the number of each layer in the survey of the weights.
    input_moments: Mapping[int, np.ndarray] = field(default_factory=dict)
    numerics: str = "fast"
    whole_model: bool = False  # if so, a precision that finds nothing to narrow is an error
    is_part: bool = False  # of a model; if so, neither that nor an unmatched `keep_float32` is
    cached: bool = True  # whether to use the cache of object files
    tuned: Lookup = kept_plan  # looks up a kernel's tuned plan
    database: DatabaseView | None = field(default_factory=DatabaseView.in_scope)  # outranks `tuned`
    bisection: BisectionHooks = field(default_factory=BisectionHooks)
    # If set, `lower_precision` adds a bool weight for each layer, which switches its precision.
    gates: dict[str, Weight] | None = None
    # If set, `lower_precision` adds the inputs of layers to the results, and lists here for each
    # of those the numbers of the layers that read it.
    probes: list[list[int]] | None = None

    def context(self) -> Context:
        return Context(**vars(self))


@dataclass
class Context(Options):
    """One compilation's options, with the state that its passes accumulate."""

    sizes_checked: bool = True  # whether the front end has already added checks of sizes
    hints: Mapping[str, Hint] = field(default_factory=dict)
    layers: dict[str, None] = field(default_factory=dict)  # the layers that `precision` can narrow
    records: dict[Key, tuple[TrialResult, str] | None] = field(default_factory=dict)  # from `tuned`
    step: str = ""  # the name of the running pass
    rewrites: list[Rewrite] = field(default_factory=list)
    raised: BaseException | None = None  # kept here because TVM passes on only an error's text
    _nodes: NodeTable = field(default_factory=NodeTable)
    _counts: Counter[str] = field(default_factory=Counter)

    @contextmanager
    def active(self) -> Iterator[Context]:
        with scoped(_ACTIVE, self), self._nodes.active():
            yield self

    def hint(self, span: ir.Span | None) -> Hint:
        return self.hints.get(location(span).node, Hint()) if self.hints else Hint()

    def has_room(self, kind: Kind) -> bool:
        """Returns whether the bisection's limit, if any, permits another rewrite of this kind."""
        return kind not in self.bisection.limits or self._counts[kind] < self.bisection.limits[kind]

    def report_attempt(self, rule: str, span: ir.Span | None) -> None:
        """Announces a rule before it runs, so that a crash or a hang can be attributed to it."""
        if self.bisection.on_attempt:
            self.bisection.on_attempt(Rewrite(self.step, rule, span))

    def allows(self, rule: str, span: ir.Span | None, kind: Kind = "optional") -> bool:
        """Returns whether a rewrite may be made. If it may, this records it as made."""
        if rule in self.disabled or not self.has_room(kind):
            return False
        self._counts[kind] += 1
        self.rewrites.append(Rewrite(self.step, rule, span, kind))
        if self.bisection.on_rewrite:
            self.bisection.on_rewrite(self.rewrites[-1])
        if LOG.isEnabledFor(TRACE):
            LOG.log(TRACE, "%s: %s at %s", self.step, rule, location(span))
        return True


_ACTIVE: ContextVar[Context] = ContextVar("context")


def context() -> Context:
    return _ACTIVE.get()
