"""Says what the compiler decided for a model, and why."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from tvm import relax

from tessera_tvm.base.display import Document, Heading, Table, fact_table, format_si
from tessera_tvm.compiler.kernel_info import kernel_facts
from tessera_tvm.explorer.builds import Build, operators
from tessera_tvm.ir import memory, printer
from tessera_tvm.ir.collectives import group_of, kind_of, payload
from tessera_tvm.ir.graph import Graph, callee, graph_functions, is_collective, is_control, op_name
from tessera_tvm.ir.location import location
from tessera_tvm.schedules import costs
from tessera_tvm.schedules.common.kernel import is_pointwise
from tessera_tvm.schedules.families import subject_of

_LAYOUT_PASSES = ("channels_last", "winograd", "pack_weights", "tile_products")
_LARGEST_VALUES = 5


def _short(place: Any) -> str:
    return printer.one_line(place).rpartition("/")[2]


def _readers(graph: Graph, var: Any) -> Iterator[Any]:
    """The calls that read a value, under any shape; None for the caller."""
    for user in graph.users[var]:
        call = None if user is None else graph.values[user]
        if call is None or callee(call) is not None or is_control(call) or is_collective(call):
            yield call
        else:
            yield from _readers(graph, user)


def _why_stored(trace: Any, call: Any, readers: list[Any]) -> str:
    """The first of the grouping's conditions that keeps a kernel apart from what reads it."""
    if not any(stage.name == "fuse" for stage in trace.runs):
        return "fusion is turned off"
    if None in readers:
        return "it is also a result"
    if any(map(is_control, readers)):
        return "a branch or a loop reads it"
    if any(map(is_collective, readers)):
        return "it goes to other ranks"
    if len(readers) > 1:
        return "several kernels read it, and each would have to compute it again"
    functions = [trace.modules["schedule"][callee(x)] for x in (call, readers[0])]
    if not all(isinstance(function, relax.Function) for function in functions):
        return "one of the two is given as loops, and those are never fused"
    (family, first), (other, second) = (subject_of(x, trace.target) for x in functions)
    if not is_pointwise(first) and not is_pointwise(second):
        return (
            f"a kernel has one anchor, and each of these has its own ({family.name}, {other.name})"
        )
    if not is_pointwise(first) and not family.epilogue:
        return f"a {family.name} kernel takes in nothing that follows it"
    if not is_pointwise(first):
        return f"the reader does not follow the {family.name} element for element"
    if not is_pointwise(second):
        return f"the {other.name} reads it from memory, or reads its elements more than once"
    return "the reader takes its elements more than once, or has too many operators already"


def _unfused(trace: Any) -> Table:
    found: dict[tuple[str, str, str], list[Any]] = defaultdict(list)
    for _, function in graph_functions(trace.modules["schedule"]):
        graph = Graph(function)
        for var, call in graph.values.items():
            readers = list(dict.fromkeys(_readers(graph, var))) if callee(call) is not None else []
            if names := [x for x in readers if x is not None]:
                to = ", ".join({getattr(callee(x), "name_hint", op_name(x)): 0 for x in names})
                found[callee(call).name_hint, to, _why_stored(trace, call, readers)].append(call)
    rows = [
        [first, second, str(len(calls)), why, _short(location(calls[0].span))]
        for (first, second, why), calls in found.items()
    ]
    return Table(["kernel", "read by", "times", "why it is stored", "first at"], rows, "<<>")


def _rules(trace: Any, layouts: bool) -> Any:
    rows = [
        [stage.name, ", ".join(f"{rule} x{count}" for rule, count in stage.rules.items())]
        for stage in trace.runs
        if stage.rules and (stage.name in _LAYOUT_PASSES) == layouts
    ]
    return Table(["pass", "rules"], rows) if rows else "None."


def _memory(trace: Any) -> Iterator[Any]:
    functions = [function for _, function in graph_functions(trace.modules["schedule"])]
    graphs = list(map(Graph, functions))
    weights = sum(costs.size_of(x.ty) for graph in graphs for x in graph.weights)
    arena = sum(int(function.attrs[memory.ARENA_BYTES]) for function in functions)
    calls = [x for graph in graphs for x in graph.values.values() if callee(x) is not None]
    static = [x for x in calls if isinstance(costs.size_of(x.ty), int)]
    yield fact_table(
        ("weights", format_si(weights, "B")),
        ("arena", format_si(arena, "B")),
        ("without reuse", format_si(sum(costs.size_of(x.ty) for x in static), "B")),
        ("sized at run time", len(calls) - len(static)),
    )
    largest = {
        callee(x).name_hint: x.ty for x in sorted(static, key=lambda x: -costs.size_of(x.ty))
    }
    rows = [
        [name, printer.type_text(ty), format_si(costs.size_of(ty), "B")]
        for name, ty in largest.items()
    ]
    yield Table(["largest results", "type", "bytes"], rows[:_LARGEST_VALUES], "<<>")


def _collectives(trace: Any) -> Iterator[Any]:
    graphs = [Graph(function) for _, function in graph_functions(trace.modules["schedule"])]
    rows = Counter(
        (
            kind_of(x),
            ", ".join(map(str, group_of(x).ranks)),
            f"{size:,}" if isinstance(size := payload(x), int) else printer.size_text(size),
            group_of(x).reason,
            _short(location(x.span)),
        )
        for graph in graphs
        for x in filter(is_collective, graph.values.values())
    )
    if rows:
        yield Heading("Collectives")
        cells = [[kind, str(count), *rest] for (kind, *rest), count in rows.items()]
        yield Table(["collective", "times", "ranks", "bytes", "reason", "at"], cells, "<><>")


def explanation(build: Build, *first: Any) -> Document:
    trace, artifact = build.trace, build.artifact
    kernels = artifact.kernels if artifact else kernel_facts(trace.modules["schedule"], None)
    calls = [x for x in operators(build.lines("schedule")) if x.name != "input"]
    uses, places = Counter(x.name for x in calls), {x.name: x.places for x in reversed(calls)}
    fused = [
        [
            x.name,
            str(uses[x.name]),
            ", ".join(x.operators),
            "".join(map(_short, places.get(x.name, ())[:1])),
        ]
        for x in kernels
        if len(x.operators) > 1
    ]
    parts: list[Any] = [
        Heading("Fused"),
        Table(["kernel", "launches", "operators", "first at"], fused, "<>")
        if fused
        else "Nothing.",
        Heading("Tiles"),
        Table(["kernel", "plan", "reason"], [[x.name, x.plan, x.reason] for x in kernels]),
    ]
    if trace is not None:
        parts[2:2] = Heading("Not fused"), _unfused(trace)
        parts[:0] = _collectives(trace)
        parts += [Heading("Layouts"), _rules(trace, True), Heading("Other rewrites")]
        parts += [_rules(trace, False), Heading("Memory"), *_memory(trace)]
    elif artifact:
        sizes = ("weights", artifact.weights.nbytes), ("arena", artifact.arena_bytes)
        parts += [
            Heading("Memory"),
            fact_table(*((label, format_si(n, "B")) for label, n in sizes)),
        ]
        parts.append("A saved model does not record its passes. Explain its source to see those.")
    return Document(f"{build.name}: {len(kernels)} kernels", *first, *parts)
