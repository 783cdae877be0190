"""Converts between source locations and the spans that carry them on Relax calls."""

import json
from collections.abc import Iterable
from enum import IntEnum

from tvm import ir

from tessera_tvm.base.errors import Location

_PREFIX = "tessera:"

# The location of a kernel that only rearranges data for other kernels, and computes no operator.
LAYOUT_CHANGE = Location("inserted layout change")


class Role(IntEnum):
    """How a call relates to a location. A span holds this in place of a column."""

    OWN = 0  # the call is that operator, or a step of it
    ABSORBED = 1  # the call also does that operator's work, such as a folded batch norm's
    INSERTED = 2  # the call only moves data, and the compiler added it for that operator


def to_span(location: Location, role: Role = Role.OWN) -> ir.Span:
    name = _PREFIX + json.dumps([location.file, location.module, location.node])
    return ir.Span(ir.SourceName(name), location.line, location.line, int(role), int(role))


def role_of(span: ir.Span) -> Role:
    column = 0 if isinstance(span, ir.SequentialSpan) else span.column
    return Role(column) if column and span.source_name.name.startswith(_PREFIX) else Role.OWN


def with_role(span: ir.Span | None, role: Role) -> ir.Span | None:
    """Returns the same locations in another role."""
    return join_spans(to_span(place, role) for place in locations(span))


def _parts(span: ir.Span | None) -> list[ir.Span]:
    if isinstance(span, ir.SequentialSpan):
        return [x for part in span.spans for x in _parts(part)]
    return [] if span is None else [span]


def join_spans(spans: Iterable[ir.Span | None]) -> ir.Span | None:
    """Merges several spans into one. An inserted call's span counts only if there is no other."""
    present = list({span: None for span in spans if span is not None})
    if len(present) > 1:
        distinct: dict[tuple[str, int], ir.Span] = {}
        for part in (x for span in present for x in _parts(span)):
            if role_of(part) is not Role.INSERTED:
                distinct.setdefault((str(part.source_name.name), part.line), part)
        present = list(distinct.values()) or present[:1]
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


def own_locations(span: ir.Span | None) -> list[Location]:
    """Returns the locations in `span`, without those of the operators that its call absorbed."""
    return [location(x) for x in _parts(span) if role_of(x) is not Role.ABSORBED] or locations(span)


def location(span: ir.Span | None) -> Location:
    """Returns the first location in `span`, or an empty location if there is none."""
    return next(iter(locations(span)), Location())
