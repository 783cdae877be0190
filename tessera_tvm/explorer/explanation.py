"""Says what the compiler decided for a model, and why."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from tvm import ir, relax

from tessera_tvm.base.display import Document, Heading, Part, Table, fact_table, format_si
from tessera_tvm.base.errors import Location
from tessera_tvm.compiler.pass_trace import PassTrace
from tessera_tvm.explorer.builds import Build, operators
from tessera_tvm.ir import memory, printer
from tessera_tvm.ir.collectives import group_of, kind_of, payload
from tessera_tvm.ir.graph import Graph, callee, graph_functions, is_collective, is_control, op_name
from tessera_tvm.ir.location import location
from tessera_tvm.schedules import costs
from tessera_tvm.schedules.common.kernel import is_pointwise
from tessera_tvm.schedules.dispatch import subject_of

_LAYOUT_PASSES = (
    "channels_last",
    "winograd",
    "direct_convolutions",
    "pack_weights",
    "tile_products",
)
_LARGEST_VALUES = 5


def _graphs(trace: PassTrace) -> list[Graph]:
    return [Graph(function) for _, function in graph_functions(trace.modules["schedule"])]


def _name(call: ir.Call) -> str:
    kernel = callee(call)
    return op_name(call) if kernel is None else kernel.name_hint


def _short(place: Location) -> str:
    return printer.one_line(place).rpartition("/")[2]


def _readers(graph: Graph, var: ir.Var) -> Iterator[ir.Call | None]:
    """Yields the calls that read a value or a view of it, and None if it is an output."""
    for user in graph.users[var]:
        call = None if user is None else graph.values[user]
        if call is None or callee(call) is not None or is_control(call) or is_collective(call):
            yield call
        else:
            yield from _readers(graph, user)


def _why_stored(trace: PassTrace, call: ir.Call, readers: list[ir.Call | None]) -> str:
    """Returns the first reason why a kernel was not fused with the kernels that read its result."""
    if not any(run.name == "fuse" for run in trace.runs):
        return "fusion is turned off"
    if None in readers:
        return "it is also an output"
    if any(map(is_control, readers)):
        return "a branch or a loop reads it"
    if any(map(is_collective, readers)):
        return "it is sent to other ranks"
    if len(readers) > 1:
        return "several kernels read it, and each would have to compute it again"
    functions = [trace.modules["schedule"][callee(x)] for x in (call, readers[0])]
    if not all(isinstance(function, relax.Function) for function in functions):
        return "one of the two kernels is written in TIR, and such kernels are never fused"
    (family, first), (other, second) = (subject_of(x, trace.target) for x in functions)
    if not is_pointwise(first) and not is_pointwise(second):
        return f"a kernel has only one anchor, and these have one each: {family.name}, {other.name}"
    if not is_pointwise(first) and not family.epilogue:
        return f"a {family.name} kernel cannot have an epilogue"
    if not is_pointwise(first):
        return f"the reader is not elementwise in the result of the {family.name}"
    if not is_pointwise(second):
        return f"the {other.name} reads it from memory, or reads its elements more than once"
    return "the reader uses its elements more than once, or has too many operators already"


def _unfused(trace: PassTrace) -> Table:
    found: dict[tuple[str, str, str], list[ir.Call]] = defaultdict(list)
    for graph in _graphs(trace):
        for var, call in graph.values.items():
            readers = list(dict.fromkeys(_readers(graph, var))) if callee(call) is not None else []
            if to := ", ".join(dict.fromkeys(_name(x) for x in readers if x is not None)):
                found[_name(call), to, _why_stored(trace, call, readers)].append(call)
    rows = [
        [first, second, str(len(calls)), why, _short(location(calls[0].span))]
        for (first, second, why), calls in found.items()
    ]
    return Table(["kernel", "read by", "times", "why it is stored", "first at"], rows, "<<>")


def _rules(trace: PassTrace, layouts: bool) -> Part:
    """Lists the rules that the layout passes applied, or those that the other passes applied."""
    rows = [
        [run.name, ", ".join(f"{rule} x{count}" for rule, count in run.rules.items())]
        for run in trace.runs
        if run.rules and (run.name in _LAYOUT_PASSES) == layouts
    ]
    return Table(["pass", "rules"], rows) if rows else "None."


def _memory(trace: PassTrace) -> Iterator[Part]:
    graphs = _graphs(trace)
    weights = sum(costs.size_of(x.ty) for graph in graphs for x in graph.weights)
    arena = sum(int(graph.function.attrs[memory.ARENA_BYTES]) for graph in graphs)
    calls = [x for graph in graphs for x in graph.values.values() if callee(x) is not None]
    static = [x for x in calls if isinstance(costs.size_of(x.ty), int)]
    yield fact_table(
        ("weights", format_si(weights, "B")),
        ("arena", format_si(arena, "B")),
        ("without reuse", format_si(sum(costs.size_of(x.ty) for x in static), "B")),
        ("sized at run time", len(calls) - len(static)),
    )
    static.sort(key=lambda x: -costs.size_of(x.ty))
    rows = [
        [name, printer.type_text(ty), format_si(costs.size_of(ty), "B")]
        for name, ty in {_name(x): x.ty for x in static}.items()
    ]
    yield Table(["largest results", "type", "bytes"], rows[:_LARGEST_VALUES], "<<>")


def _collectives(trace: PassTrace) -> Iterator[Part]:
    rows = Counter(
        (
            kind_of(x),
            ", ".join(map(str, group_of(x).ranks)),
            f"{size:,}" if isinstance(size := payload(x), int) else printer.size_text(size),
            group_of(x).reason,
            _short(location(x.span)),
        )
        for graph in _graphs(trace)
        for x in filter(is_collective, graph.values.values())
    )
    if rows:
        yield Heading("Collectives")
        cells = [[kind, str(count), *rest] for (kind, *rest), count in rows.items()]
        yield Table(["collective", "times", "ranks", "bytes", "reason", "at"], cells, "<><>")


def _fused(build: Build) -> Part:
    calls = [x for x in operators(build.lines("schedule")) if x.name != "input"]
    launches = Counter(x.name for x in calls)
    first_at = {x.name: "".join(map(_short, x.locations[:1])) for x in reversed(calls)}
    rows = [
        [x.name, str(launches[x.name]), ", ".join(x.operators), first_at.get(x.name, "")]
        for x in build.kernels()
        if len(x.operators) > 1
    ]
    header = ["kernel", "launches", "operators", "first at"]
    return Table(header, rows, "<>") if rows else "Nothing."


def explanation(build: Build, *first: Part) -> Document:
    """Returns the report of `graph.explain`, which opens with the parts in `first`."""
    trace, artifact, kernels = build.trace, build.artifact, build.kernels()
    plans = Table(["kernel", "plan", "reason"], [[x.name, x.plan, x.reason] for x in kernels])
    parts: list[Part] = [*first, *(_collectives(trace) if trace else ())]
    parts += [Heading("Fused"), _fused(build)]
    if trace:
        parts += [Heading("Not fused"), _unfused(trace), Heading("Tiles"), plans]
        parts += [Heading("Layouts"), _rules(trace, True), Heading("Other rewrites")]
        parts += [_rules(trace, False), Heading("Memory"), *_memory(trace)]
    elif artifact:
        sizes = ("weights", artifact.weights.nbytes), ("arena", artifact.arena_bytes)
        parts += [Heading("Tiles"), plans, Heading("Memory")]
        parts.append(fact_table(*((label, format_si(n, "B")) for label, n in sizes)))
        parts.append("A saved model does not record its passes. Explain its source to see those.")
    return Document(f"{build.name}: {len(kernels)} kernels", *parts)
