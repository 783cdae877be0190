"""Converts between source locations and the spans that carry them on Relax calls."""

import json
from collections.abc import Iterable

from tvm import ir

from tessera_tvm.base.errors import Location

_PREFIX = "tessera:"


def to_span(location: Location) -> ir.Span:
    name = _PREFIX + json.dumps([location.file, location.module, location.node])
    return ir.Span(ir.SourceName(name), location.line, location.line, 0, 0)


def join_spans(spans: Iterable[ir.Span | None]) -> ir.Span | None:
    """Merges the spans of several operators into one, for the kernel that fuses them."""
    present = list({span: None for span in spans if span is not None})
    if len(present) < 2:
        return present[0] if present else None
    return ir.SequentialSpan(present)


def locations(span: ir.Span | None) -> list[Location]:
    """Returns every distinct location in `span`, in order."""
    if span is None:
        return []
    if isinstance(span, ir.SequentialSpan):
        return list(dict.fromkeys(place for part in span.spans for place in locations(part)))
    name = str(span.source_name.name)
    if not name.startswith(_PREFIX):
        return [Location(name, span.line)]
    file, module, node = json.loads(name.removeprefix(_PREFIX))
    return [Location(file, span.line, module, node)]


def location(span: ir.Span | None) -> Location:
    """Returns the first location in `span`, or an empty location if there is none."""
    return next(iter(locations(span)), Location())
