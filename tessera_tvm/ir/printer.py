"""Prints Graph, Schedule and Tile IR as text for a person to read.

Relax is printed one call to a line, with the user's source location beside it, and TIR is printed
as TVMScript.
"""

import keyword
import re
from collections.abc import Sequence

from tvm import ir, relax

from tessera_tvm.base.errors import Location
from tessera_tvm.ir import memory
from tessera_tvm.ir.collectives import payload
from tessera_tvm.ir.graph import Graph, callee, dims, is_collective, op_name
from tessera_tvm.ir.location import locations
from tessera_tvm.ir.loops import ROUTINES, routines_of
from tessera_tvm.ir.plan import PLAN, plan_fields
from tessera_tvm.ir.types import Dim, as_dim, type_shape

Line = tuple[str, list[Location]]  # a line of text, and the source locations that it came from

_MAX_LOCATIONS = 3


def module_text(module: ir.IRModule) -> str:
    return "".join(f"{line}\n" for line, _ in module_lines(module))


def module_lines(module: ir.IRModule) -> list[Line]:
    """Prints `main`, then the other functions in the order of their first calls."""
    names = [module.get_global_var("main")]
    for name in names:
        if isinstance(module[name], relax.Function):
            values = Graph(module[name]).values.values()
            called = [x for v in values if isinstance(v, ir.Call) for x in (v.op, *v.args)]
            functions = dict.fromkeys(x for x in called if isinstance(x, ir.GlobalVar))
        else:
            functions = dict.fromkeys(map(module.get_global_var, routines_of(module[name])))
        names += [x for x in functions if x not in names]
    gap: list[Line] = [("", [])] * 2
    return [x for name in names for x in (*gap, *_function_lines(name.name_hint, module[name]))][2:]


def any_module_lines(module: ir.IRModule) -> list[Line]:
    """Prints a module that may not be flat, such as a user's own or the result of their pass."""
    try:
        return module_lines(module)
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError):  # it is not flat
        return [(line, []) for line in module.script().splitlines()]


def plan_text(function: ir.BaseFunc) -> tuple[str, str]:
    """Returns a kernel's plan as text, and the reason for that plan."""
    plan = plan_fields(function)
    family, reason = plan.pop("family"), plan.pop("reason")
    fields = (f"{key}={field_text(value)}" for key, value in sorted(plan.items()) if value != "")
    return f"{family}({', '.join(fields)})", str(reason)


def field_text(value: object) -> str:
    """Prints the value of a plan's field. Only a MetaSchedule trace is long enough to be cut."""
    return str(value)[:40]


def one_line(text: object) -> str:
    """Returns `text` with line breaks and other unprintable characters escaped."""
    return "".join(x if x.isprintable() else repr(x)[1:-1] for x in str(text))


def _function_lines(name: str, function: ir.BaseFunc) -> list[Line]:
    lines: list[Line] = []
    if PLAN in function.attrs:
        plan, reason = plan_text(function)
        lines = [(f"# plan: {plan}", []), (f"# reason: {one_line(reason)}", [])]
    if isinstance(function, relax.Function):
        return [*lines, *_Printer(function).lines(name)]
    script = function.without_attr(PLAN).without_attr(ROUTINES).script(name=name)
    script = re.sub(r"T\.int64\((-?\d+)\)", r"\1", script).replace(", layout=None", "")
    script = re.sub(r"^def main\(", f"def {name}(", script[script.index("@T.") :], flags=re.M)
    return [*lines, *((line, []) for line in script.split("\n"))]


def parameter_names(function: relax.Function) -> dict[ir.Var, str]:
    """Gives each parameter a distinct Python name, unlike the `v0`, `v1`, ... of other values."""
    names: dict[str, ir.Var] = {}
    for var in function.params:
        name = re.sub(r"\W", "_", var.name, flags=re.ASCII)
        while name in names or keyword.iskeyword(name) or re.fullmatch(r"\d.*|v\d+|", name):
            name = f"_{name}"
        names[name] = var
    return {var: name for name, var in names.items()}


class _Printer:
    def __init__(self, function: relax.Function) -> None:
        self.function, self.graph = function, Graph(function)
        self.names = parameter_names(function)
        self.names |= {var: f"v{n}" for n, var in enumerate(self.graph.values)}
        self.notes: dict[ir.Var, list[str]] = {var: [] for var in self.graph.values}
        if memory.OFFSETS in function.attrs:
            blocks, storage = memory.find_blocks(self.graph)
            offsets = memory.block_offsets(function, blocks)
            for var, value in self.graph.values.items():
                if is_collective(value):
                    self.notes[var].append(f"{size_text(payload(value))} bytes")
                if is_collective(value) or callee(value) is not None:
                    self.notes[var] += [_placement(x, offsets[x]) for x in storage[var]]

    def lines(self, name: str) -> list[Line]:
        graph, attrs = self.graph, self.function.attrs
        head = [f"def {name}("]
        head += [f"    {self.names[x]}: {type_text(x.ty)}," for x in graph.inputs]
        head += [f"    {self.names[x]}: {type_text(x.ty)},  # weight" for x in graph.weights]
        head.append("):")
        if memory.ARENA_BYTES in attrs:
            head.append(f"    # arena: {int(attrs[memory.ARENA_BYTES]):,} bytes")
        lines: list[Line] = [(line, []) for line in head]
        for var, value in graph.values.items():
            # A kernel is shared between call sites, so only its callers have locations.
            sources = [] if PLAN in attrs else locations(value.span)
            shown = list(dict.fromkeys(map(one_line, sources)))
            if len(shown) > _MAX_LOCATIONS:
                shown[_MAX_LOCATIONS:] = [f"{len(shown) - _MAX_LOCATIONS} more"]
            notes = "; ".join(filter(None, [*self.notes[var], *shown]))
            line = f"    {self.names[var]}: {type_text(var.ty)} = {self._expr(value)}"
            lines.append((f"{line}  # {notes}" if notes else line, sources))
        return [*lines, (f"    return {', '.join(map(self._expr, graph.outputs))}", [])]

    def _expr(self, value: ir.Expr) -> str:
        if isinstance(value, ir.GlobalVar):
            return str(value.name_hint)
        if isinstance(value, ir.GenericConst):
            return f"{value.ty.dtype}({'...' if value.ty.ndim else value.value.numpy()!s})"
        if isinstance(value, ir.Tuple | relax.ShapeExpr):
            parts = value.fields if isinstance(value, ir.Tuple) else value.values
            return f"[{', '.join(map(self._expr, parts))}]"
        if isinstance(value, ir.TupleGetItem):
            return f"{self._expr(value.tuple_value)}[{value.index}]"
        if isinstance(value, ir.Call) and not isinstance(value.ty, ir.PrimType):
            parts = [*map(self._expr, value.args), *_attributes(value.attrs)]
            return f"{op_name(value) or value.op.name_hint}({', '.join(parts)})"
        return self.names.get(value) or size_text(value)


def _placement(block: memory.Block, offset: int) -> str:
    if block.output is not None:
        return f"output {block.output}"
    return f"arena + {offset}" if offset >= 0 else "sized at run time"


def size_text(size: Dim) -> str:
    return re.sub(r"T\.int64\((-?\d+)\)", r"\1", str(as_dim(size))).replace("T.", "")


def type_text(ty: ir.Type) -> str:
    if isinstance(ty, relax.TensorType):
        return f"{ty.dtype}[{', '.join(map(size_text, type_shape(ty))) or '()'}]"
    if isinstance(ty, ir.TupleType):
        return f"tuple[{', '.join(map(type_text, ty.fields))}]"
    return str(ty).removeprefix("R.").removeprefix("T.")


def _attributes(attrs: ir.Attrs | None) -> list[str]:
    if attrs is None:
        return []
    if isinstance(attrs, ir.DictAttrs):
        pairs = sorted(attrs.items())
    else:
        pairs = [(f.name, getattr(attrs, f.name)) for f in attrs.__tvm_ffi_type_info__.fields]
    return [f"{key}={_python_value(value)!r}" for key, value in pairs if value is not None]


def _python_value(value: object) -> object:
    if isinstance(value, str):
        return str(value)
    return list(dims(value)) if isinstance(value, Sequence) else getattr(value, "value", value)
