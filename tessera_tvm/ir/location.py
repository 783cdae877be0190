"""Source locations, carried on Relax calls as spans."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any

from tvm import ir

from tessera_tvm.base.errors import Location

_PREFIX = "tessera:"


def to_span(location: Location) -> Any:
    name = _PREFIX + json.dumps([location.file, location.module, location.node])
    return ir.Span(ir.SourceName(name), location.line, location.line, 0, 0)


def join_spans(spans: Iterable[Any]) -> Any:
    """One span for a kernel made of several operators."""
    present = list({span: None for span in spans if span is not None})
    if len(present) < 2:
        return present[0] if present else None
    return ir.SequentialSpan(present)


def locations(span: Any) -> list[Location]:
    """Every distinct place that a span names, in order."""
    if span is None:
        return []
    if isinstance(span, ir.SequentialSpan):
        return list(dict.fromkeys(place for part in span.spans for place in locations(part)))
    name = str(span.source_name.name)
    if not name.startswith(_PREFIX):
        return [Location(name, span.line)]
    file, module, node = json.loads(name.removeprefix(_PREFIX))
    return [Location(file, span.line, module, node)]


def location(span: Any) -> Location:
    """The first place that a span names."""
    return next(iter(locations(span)), Location())
