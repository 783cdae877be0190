"""Parses the text of Graph IR, after a person has edited it.

The text is never executed. If the original has the same call, on operands of the same types, that
call is reused. Any other call is built by the function of the same name in `tvm.relax.op`.
"""

import ast
import hashlib
import linecache
import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import Any, NamedTuple

import tvm
import tvm_ffi
from tvm import ir, relax

from tessera_tvm.base import formulas
from tessera_tvm.base.errors import Location, ModelImportError, TesseraError
from tessera_tvm.ir import builder, printer
from tessera_tvm.ir.graph import Graph, operands, with_args, with_main
from tessera_tvm.ir.imported import ImportedModel
from tessera_tvm.ir.location import to_span
from tessera_tvm.ir.types import DTYPES, Value, as_expr, symbols_in

_NUMBERS = {"inf": float("inf"), "nan": float("nan")}
_SYNTAX_HINT = "write one operator to a line, such as `y = nn.relu(x)`, and end with a return"


class Operators(NamedTuple):
    """What the parser needs to know about the operators that have kernels."""

    elementwise: Collection[str]  # these take only tensors, and so refuse a bare number
    parsers: Mapping[str, Callable[..., Value]]  # these build the calls of Tessera's own operators


def read_edited(
    original: ImportedModel, edited: str | os.PathLike[str], operators: Operators
) -> ImportedModel:
    """Returns `original` with its `main` parsed from `edited`, which is text or a file's path."""
    source, file = _source(edited)
    try:
        functions = ast.parse(source).body
    except (SyntaxError, ValueError, RecursionError) as error:
        place = Location(file, getattr(error, "lineno", None) or 0)
        message = f"the text does not parse: {getattr(error, 'msg', error)}"
        raise ModelImportError(message, where=place, hints=_SYNTAX_HINT) from None
    before = ast.parse(printer.module_text(original.module)).body
    assert isinstance(before[0], ast.FunctionDef)
    if len(source.splitlines()) == 1 and os.path.exists(source):
        raise ModelImportError(f"{source} is a file's name", hints="give it as a pathlib.Path")
    if not functions or list(map(ast.dump, functions[1:])) != list(map(ast.dump, before[1:])):
        hint = "keep the functions after main as they are"
        raise ModelImportError("only the body of main can be edited", where=file, hints=hint)
    with original.weights.active():
        main = _Parser(original, before[0], file, operators).read(functions[0])
    return replace(original, module=with_main(original.module, main), sizes_checked=False)


def _source(edited: str | os.PathLike[str]) -> tuple[str, str]:
    """Returns the text, and a file name under which error messages can quote its lines."""
    if isinstance(edited, os.PathLike):
        try:
            source, file = Path(edited).read_text(), os.path.abspath(edited)
        except (OSError, ValueError) as error:
            message = f"cannot read {os.fspath(edited)}: {getattr(error, 'strerror', error)}"
            raise ModelImportError(message, hints="give a file that `save` wrote") from None
    else:
        source = str(edited)
        file = f"graph-ir-{hashlib.sha256(source.encode(errors='replace')).hexdigest()[:6]}"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    return source, file


def _with_operands(value: ir.Expr, given: Iterator[Value]) -> ir.Expr:
    """Returns a flat expression with its tensor operands replaced by `given`, in order."""
    if not operands(value):
        return value
    if isinstance(value, ir.Tuple):
        return ir.Tuple([_with_operands(part, given) for part in value.fields])
    if isinstance(value, ir.Call):
        return with_args(value, *(_with_operands(arg, given) for arg in value.args))
    return next(given)


def _differences(original: ast.AnnAssign, line: ast.stmt | None) -> list[bool]:
    """Returns whether two assignments differ in their type annotation, and in their target."""
    if not isinstance(line, ast.AnnAssign):
        return [True, True]
    parts = ("annotation", "target")
    return [ast.dump(getattr(original, x)) != ast.dump(getattr(line, x)) for x in parts]


class _Parser:
    def __init__(
        self, original: ImportedModel, before: ast.FunctionDef, file: str, operators: Operators
    ) -> None:
        self.elementwise, self.parsers = operators
        self.function, self.before, self.file = original.module["main"], before, file
        self.graph, self.signature = Graph(self.function), original.signature
        self.values = {name: var for var, name in printer.parameter_names(self.function).items()}
        types = [x.ty for x in (*self.function.params, *self.graph.values)]
        self.sizes = {printer.size_text(x): x for x in symbols_in(types)}
        # The original's bindings and their lines, keyed by `_pattern`.
        self.known: dict[str, list[tuple[relax.Binding, ast.AnnAssign]]] = defaultdict(list)
        lines = [line for line in before.body if isinstance(line, ast.AnnAssign)]
        names = {*self.values, *(ast.unparse(line.target) for line in lines)}
        for line, binding in zip(lines, self.graph.bindings, strict=True):
            assert line.value is not None
            self.known[self._pattern(line.value, names, [])].append((binding, line))

    def _pattern(self, node: ast.expr, names: Collection[str], tensors: list[ast.expr]) -> str:
        """Returns an expression's text with `_` for each tensor, and appends those to `tensors`."""
        is_constant = isinstance(node, ast.Call) and ast.unparse(node.func) in DTYPES
        if is_constant or (isinstance(node, ast.Name) and node.id in names):
            tensors.append(node)
            return "_"
        if not isinstance(node, ast.Call | ast.List):
            return ast.unparse(node)
        inner = node.args if isinstance(node, ast.Call) else node.elts
        others = [node.func, *node.keywords] if isinstance(node, ast.Call) else []
        parts = [self._pattern(x, names, tensors) for x in inner]
        return f"({', '.join([*parts, *map(ast.unparse, others)])})"

    def read(self, main: ast.stmt) -> relax.Function:
        with builder.Builder() as flat:
            flat.adopt_weights(self.graph.weights)
            line = main
            try:
                if not isinstance(main, ast.FunctionDef) or not self._keeps_parameters(main):
                    raise ValueError("the parameters of main cannot change")
                for line in main.body[:-1]:
                    with flat.at(to_span(Location(self.file, line.lineno))):
                        self._assign(line)
                results = self._results(line := main.body[-1])
            except Exception as error:  # TVM's operators raise all kinds for bad arguments
                raise self._import_error(error, line) from None
            function = flat.function(self.graph.inputs, results)
        return function.with_attrs(dict(self.function.attrs.items()))

    def _keeps_parameters(self, main: ast.FunctionDef) -> bool:
        return (main.name, ast.dump(main.args)) == ("main", ast.dump(self.before.args))

    def _import_error(self, error: Exception, line: ast.stmt) -> TesseraError:
        """Converts `error` to one that points at `line`, without TVM's dump of the operator."""
        text = re.sub(
            r'ir\.Op\(.*? name="(?:relax\.)?([\w.]+)".*?support_level=\d+.*?\)', r"\1", str(error)
        )
        message = text.strip().splitlines()[-1:] or [type(error).__name__]
        if not isinstance(error, TesseraError):
            error = ModelImportError(message[0][:400], hints=_SYNTAX_HINT)
        error.place(Location(self.file, line.lineno))
        return error

    def _assign(self, line: ast.stmt) -> None:
        match line:
            case ast.Assign([ast.Name(name)], x) | ast.AnnAssign(ast.Name(name), _, x) if x:
                self.values[name] = self._tensor(x, line)
            case _:
                raise ValueError("this line does not give a value to one name")

    def _results(self, line: ast.stmt) -> list[Value]:
        if not isinstance(line, ast.Return):
            raise ValueError("main must end with a return")
        nodes = line.value.elts if isinstance(line.value, ast.Tuple) else filter(None, [line.value])
        with builder.current().at(to_span(Location(self.file, line.lineno))):
            results = [self._tensor(node) for node in nodes]
        if len(results) != len(self.graph.outputs):
            raise ValueError(f"main must return {len(self.graph.outputs)} tensors")
        if not all(isinstance(x.ty, relax.TensorType) for x in results):
            raise ValueError("main can return only tensors")
        for number, _ in self.signature.updates:
            if str(results[number].ty) != str(self.graph.outputs[number].ty):
                raise ValueError(f"result {number} is written back, so its type cannot change")
        return results

    def _tensor(self, node: ast.expr, line: ast.stmt | None = None) -> Value:
        """Emits an expression, reusing the original's call if it has a matching one.

        Two symbolic sizes may print alike, so the original whose line is most like `line` wins.
        """
        nodes: list[ast.expr] = []
        candidates = self.known.get(self._pattern(node, self.values, nodes), [])
        tensors = [self._value(x) for x in nodes] if candidates else []
        types = [x.ty for x in tensors]
        for pair in sorted(candidates, key=lambda pair: _differences(pair[1], line)):
            binding, original = pair
            value = binding.value
            same = tvm_ffi.structural_equal([x.ty for x in operands(value)], types)
            if isinstance(binding, relax.MatchCast):
                if same and not _differences(original, line)[0]:
                    # A cast defines its sizes, so it can be reused only once.
                    candidates[:] = [x for x in candidates if x is not pair]
                    self.sizes |= {printer.size_text(x): x for x in symbols_in([binding.ty])}
                    return builder.current().match_cast(tensors[0], binding.ty)
            elif isinstance(value, ir.Call) and same:
                return builder.emit(_with_operands(value, iter(tensors)))
        result = self._call(node) if isinstance(node, ast.Call) else self._value(node)
        if not isinstance(getattr(result, "ty", None), relax.TensorType | ir.TupleType):
            raise ValueError(f"{ast.unparse(node)} is not a tensor")
        return result

    def _call(self, node: ast.Call) -> Value:
        name = ast.unparse(node.func)
        if name in DTYPES:
            return builder.scalar(*map(self._value, node.args), name)  # type: ignore[call-arg]
        args = [self._value(x) for x in node.args]
        attributes = {str(x.arg): self._value(x.value) for x in node.keywords}
        if name in self.parsers:
            return builder.emit(self.parsers[name](*args, **attributes))
        is_known = f"relax.{name}" in set(ir.Op.list_op_names())
        if not is_known or name.startswith(("call_", "vm.", "builtin.")):
            raise ValueError(f"there is no operator {name}, or a call of it cannot change")
        attributes.pop("assume_inbound", None)  # it was true only of the original bounds
        if name in self.elementwise and any(type(x) in (int, float, bool) for x in args):
            raise ValueError("a number needs its dtype, as in float32(2.0)")
        return builder.emit(reduce(getattr, name.split("."), relax.op)(*args, **attributes))

    def _value(self, node: ast.expr) -> Any:
        """Evaluates an argument, which may be a tensor, a size, a literal or a list of them."""
        if isinstance(node, ast.Name) and node.id in self.values:
            return self.values[node.id]
        if isinstance(node, ast.Constant):
            return node.value
        if isinstance(node, ast.List | ast.Tuple):
            return [self._value(x) for x in node.elts]
        if isinstance(node, ast.Subscript):
            return builder.emit(ir.TupleGetItem(self._value(node.value), self._value(node.slice)))
        if isinstance(node, ast.Call) and ast.unparse(node.func) not in formulas.FUNCTIONS:
            return self._call(node) if ast.unparse(node.func) in DTYPES else self._tensor(node)
        try:
            return formulas.evaluate(node, self.sizes | _NUMBERS, _SYMBOLIC)
        except KeyError as error:
            if (name := error.args[0]) in self.values:
                raise ValueError(f"{name} takes no arithmetic signs: write add(a, b)") from None
            raise ValueError(f"{name} is not defined") from None


_SYMBOLIC = {
    "min": lambda a, b: tvm.tirx.min(as_expr(a), as_expr(b)),
    "max": lambda a, b: tvm.tirx.max(as_expr(a), as_expr(b)),
}
