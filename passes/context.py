"""What the passes of one compilation share, beside the module and its weights."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from tessera_tvm.target import CpuTarget


@dataclass(frozen=True)
class Rewrite:
    """One application of a rule."""

    step: str
    rule: str
    span: Any


@dataclass
class Context:
    target: CpuTarget
    opt_level: int = 2
    disabled: frozenset[str] = frozenset()
    guards: bool = True
    rewrites: list[Rewrite] = field(default_factory=list)
    raised: BaseException | None = None  # by a step; TVM passes on only a copy of its text

    @contextmanager
    def active(self) -> Iterator[Context]:
        token = _ACTIVE.set(self)
        try:
            yield self
        finally:
            _ACTIVE.reset(token)


_ACTIVE: ContextVar[Context] = ContextVar("context")


def context() -> Context:
    return _ACTIVE.get()
