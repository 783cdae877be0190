"""`find_risks` lints a model's IR, before it is sanitized, for patterns that often hide a fault."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from tvm import ir, relax

from tessera_tvm.base.errors import Location
from tessera_tvm.base.tensors import numpy_dtype
from tessera_tvm.compiler.options import check_options
from tessera_tvm.compiler.program import import_model
from tessera_tvm.ir.graph import Graph, graph_functions, op_name, operands
from tessera_tvm.ir.location import location
from tessera_tvm.ir.types import is_float, is_integer
from tessera_tvm.ir.weights import Weights
from tessera_tvm.passes.sanitize.prepare import prepare

_DIVISIONS = {"divide", "floor_divide", "mod", "floor_mod"}
_ARITHMETIC = {"add", "subtract", "multiply", "power", "matmul", "maximum", "minimum", *_DIVISIONS}
_ORDERINGS = {"less", "less_equal", "greater", "greater_equal"}
_REDUCTIONS = {"sum", "prod", "mean", "max", "min", "argmax", "argmin", "cumsum"}


@dataclass(frozen=True)
class Risk:
    """One finding of `find_risks`."""

    kind: str  # "bool_arithmetic", "mixed_dtypes", "narrowing_cast" or "integer_division"
    message: str
    location: Location

    def __str__(self) -> str:
        return f"{self.location or 'main'}: {self.kind}: {self.message}".removeprefix(": ")


def find_risks(
    source: object, example_inputs: object = None, *, dynamic_shapes: object = None
) -> list[Risk]:
    """Lists where a model computes with bools, mixes dtypes, narrows a value or divides integers.

    Tessera compiles all of these correctly. They are where other compilers and users' own passes
    go wrong, and where a model may not mean what it says.
    """
    imported = import_model(source, example_inputs, dynamic_shapes=dynamic_shapes)._imported
    with Weights(imported.weights).active(), check_options().context().active():
        graphs = [Graph(function) for _, function in graph_functions(prepare(imported.module))]
    found = (
        Risk(kind, message, location(call.span))
        for graph in graphs
        for call in graph.values.values()
        for kind, message in _risks(call, graph)
    )
    return list(dict.fromkeys(found))


def _risks(call: ir.Expr, graph: Graph) -> Iterator[tuple[str, str]]:
    name, inputs = op_name(call), [x for x in operands(call) if isinstance(x.ty, relax.TensorType)]
    if not inputs or not isinstance(call.ty, relax.TensorType):
        return
    result = str(call.ty.dtype)
    if name == "astype" and _loses_range(source := str(inputs[0].ty.dtype), result):
        yield "narrowing_cast", f"{source} is cast to {result}, which cannot hold all its values"
    if name not in _ARITHMETIC | _ORDERINGS | _REDUCTIONS:
        return
    dtypes = list(dict.fromkeys(_written_dtype(x, call, graph) for x in inputs))
    if "bool" in dtypes:
        yield "bool_arithmetic", f"{name} of {' and '.join(dtypes)}"
    elif len(dtypes) > 1:
        yield "mixed_dtypes", f"{name} of {' and '.join(dtypes)} gives {result}"
    if name in _DIVISIONS and is_integer(result) and isinstance(inputs[-1], relax.Var):
        yield "integer_division", f"{name} by an integer that may be zero"


def _written_dtype(value: ir.Expr, user: ir.Call, graph: Graph) -> str:
    """Looks through an implicit promotion, which is a cast with the same location as its user."""
    cast = graph.values.get(value)
    if cast is not None and op_name(cast) == "astype" and cast.span is not None:
        value = cast.args[0] if location(cast.span) == location(user.span) else value
    return str(value.ty.dtype)


def _loses_range(source: str, result: str) -> bool:
    if "bool" in (source, result) or (is_integer(source) and is_float(result)):
        return False
    return not np.can_cast(numpy_dtype(source), numpy_dtype(result))
