"""Computes a mean and a variance, or a minimum and a maximum, with one pass over their operand."""

from tvm import ir
from tvm.relax import op as R

from tessera_tvm.ir.builder import dtype, emit, producer, shape
from tessera_tvm.ir.graph import Graph, op_name, reduced_axes
from tessera_tvm.ir.types import HALF_FLOATS, Value, same_shape, type_shape
from tessera_tvm.passes.rewrite import rewriter, rule
from tessera_tvm.schedules.families.reduction.statistics import EXTREMA, MOMENTS, moments

_Statistic = tuple[Value, tuple[int, ...]]  # a tensor, and the axes along which it is reduced


def _call_of(graph: Graph, value: Value, name: str) -> ir.Call | None:
    call = graph.values.get(value)
    return call if op_name(call) == name else None


def _variance_of(graph: Graph, call: ir.Call) -> _Statistic | None:
    """Returns (x, axes) if a call in `graph` is the mean of (x - mean(x)) squared, along `axes`."""
    square = _call_of(graph, call.args[0], "multiply") if op_name(call) == "mean" else None
    if square is None or not square.args[0].same_as(square.args[1]):
        return None
    if (centred := _call_of(graph, square.args[0], "subtract")) is None:
        return None
    (x, centre), axes = centred.args, reduced_axes(call)
    view = _call_of(graph, centre, "reshape")
    mean = _call_of(graph, centre if view is None else view.args[0], "mean")
    if mean is None or not mean.args[0].same_as(x) or reduced_axes(mean) != axes:
        return None
    kept = [1 if axis in axes else size for axis, size in enumerate(type_shape(x.ty))]
    return (x, axes) if same_shape(type_shape(centre.ty), kept) else None


@rule("mean")
def mean_with_variance(call: ir.Call) -> Value | None:
    """Takes a variance, and every mean of the same elements, from one call of `moments`."""
    driver = rewriter()
    graph, original = driver.graph, driver.graph.values[driver.origin]
    if MOMENTS not in driver.notes:  # a mean comes before its variance, so all are found first
        driver.notes[MOMENTS] = True
        for found in filter(None, (_variance_of(graph, x) for x in graph.values.values())):
            driver.notes[MOMENTS, *found] = True
    variance = _variance_of(graph, original)
    x, axes = variance or (original.args[0], reduced_axes(original))
    if (MOMENTS, x, axes) not in driver.notes or dtype(call) != "float32":
        return None
    x = driver.mapped.get(x, x)
    if (cast := producer(x, "astype")) is not None and dtype(cast.args[0]) in HALF_FLOATS:
        x = cast.args[0]
    return R.reshape(moments(x, axes)[variance is not None], shape(call))


@rule("min", "max")
def minimum_with_maximum(call: ir.Call) -> Value | None:
    """Takes the minimum and the maximum of the same elements from one call of `extrema`."""
    graph, axes = rewriter().graph, reduced_axes(call)
    source = graph.values[rewriter().origin].args[0]
    users = (graph.values[user] for user in graph.users[source] if user is not None)
    kinds = {op_name(x) for x in users if op_name(x) in ("min", "max") and reduced_axes(x) == axes}
    if len(kinds) < 2 or not axes:
        return None
    both = emit(EXTREMA(call.args[0], axis=list(axes)))
    return R.reshape(both[int(op_name(call) == "max")], shape(call))
