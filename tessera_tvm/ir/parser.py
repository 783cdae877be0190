"""Parses the text of Graph IR, after a person has edited it.

The text is never executed. If the original has the same call, on operands of the same types, that
call is reused. Any other call is built by the function of the same name in `tvm.relax.op`.
"""

import ast
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import tvm
import tvm_ffi
from tvm import ir, relax

from tessera_tvm.base import formulas
from tessera_tvm.base.errors import TesseraError
from tessera_tvm.ir import builder, graph_text, printer
from tessera_tvm.ir.edited_text import EditedText, did_you_mean
from tessera_tvm.ir.graph import Graph, operands, with_args, with_main
from tessera_tvm.ir.graph_text import Mistake
from tessera_tvm.ir.imported import ImportedModel
from tessera_tvm.ir.location import to_span
from tessera_tvm.ir.types import DTYPES, Value, as_expr, symbols_in

_NUMBERS = {"inf": float("inf"), "nan": float("nan")}


class Operators(NamedTuple):
    """What the parser needs to know about the operators that have kernels."""

    elementwise: Collection[str]  # these take only tensors, and so refuse a bare number
    parsers: Mapping[str, Callable[..., Value]]  # these build the calls of Tessera's own operators


def read_edited(original: ImportedModel, edited: EditedText, operators: Operators) -> ImportedModel:
    """Returns `original` with its `main` parsed from `edited`."""
    text = printer.module_text(original.module)
    # TVM names a kernel after a Python function, which may be "<lambda>".
    names = (x.name_hint for x in original.module.get_global_vars())
    for name in sorted((x for x in names if not x.isidentifier()), key=len, reverse=True):
        identifier = re.sub(r"\W|^(?=\d)", "_", name)
        text = text.replace(name, identifier)
        edited = replace(edited, text=edited.text.replace(name, identifier))
    main = graph_text.parse_main(edited, text)
    before = ast.parse(text).body[0]
    assert isinstance(before, ast.FunctionDef)
    with original.weights.active():
        function = _Parser(original, before, edited, operators).read(main)
    return replace(original, module=with_main(original.module, function), sizes_checked=False)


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
        self, original: ImportedModel, before: ast.FunctionDef, text: EditedText, known: Operators
    ) -> None:
        self.elementwise, self.parsers = known
        self.function, self.text = original.module["main"], text
        self.graph, self.signature = Graph(self.function), original.signature
        self.values = {name: var for var, name in printer.parameter_names(self.function).items()}
        types = [x.ty for x in (*self.function.params, *self.graph.values)]
        self.sizes = {printer.size_text(x): x for x in symbols_in(types)}
        # The original's bindings and their lines, keyed by `_pattern`.
        self.known: dict[str, list[tuple[relax.Binding, ast.AnnAssign]]] = defaultdict(list)
        lines = [line for line in before.body if isinstance(line, ast.AnnAssign)]
        self.lines = {ast.unparse(line.target): line for line in lines}
        names = {*self.values, *self.lines}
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

    def read(self, main: ast.FunctionDef) -> relax.Function:
        with builder.Builder() as flat:
            flat.adopt_weights(self.graph.weights)
            try:
                for line in main.body[:-1]:
                    with flat.at(to_span(self.text.at(line.lineno))):
                        self._assign(line)
                results = self._results(line := main.body[-1])
            except Exception as error:  # TVM's operators raise all kinds for bad arguments
                raise graph_text.placed(error, self.text, line) from None
            function = flat.function(self.graph.inputs, results)
        return function.with_attrs(dict(self.function.attrs.items()))

    def _assign(self, line: ast.stmt) -> None:
        match line:
            case ast.Assign([ast.Name(name)], x) | ast.AnnAssign(ast.Name(name), _, x) if x:
                self.values[name] = self._tensor(x, line)
                graph_text.check_annotation(line, self.lines.get(name), self.values[name].ty)
            case _:
                raise ValueError("this line does not give a value to one name")

    def _results(self, line: ast.stmt) -> list[Value]:
        if not isinstance(line, ast.Return):
            raise ValueError("main must end with a return")
        nodes = line.value.elts if isinstance(line.value, ast.Tuple) else filter(None, [line.value])
        with builder.current().at(to_span(self.text.at(line.lineno))):
            results = [self._tensor(node) for node in nodes]
        if len(results) != len(self.graph.outputs):
            count = len(self.graph.outputs)
            raise ValueError(f"main must return {count} tensors, and returns {len(results)}")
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
            raise Mistake(f"{ast.unparse(node)} is not a tensor", node)
        return result

    def _call(self, node: ast.Call) -> Value:
        name = ast.unparse(node.func)
        if name in DTYPES:
            match [self._value(x) for x in node.args]:
                case [int() | float() as number] if not node.keywords:
                    return builder.scalar(number, name)
            raise Mistake(f"{name} takes one number", node, f"to convert, use astype(x, {name!r})")
        build = self.parsers.get(name) or graph_text.relax_operator(node, self.parsers)
        args = [self._value(x) for x in node.args]
        attributes = {str(x.arg): self._value(x.value) for x in node.keywords}
        attributes.pop("assume_inbound", None)  # it was true only of the original bounds
        graph_text.check_keywords(node, build)
        if name in self.elementwise:
            for arg, value in zip(node.args, args, strict=True):
                if type(value) in (int, float, bool):
                    message = f"the number {value} needs its dtype, as in float32({value})"
                    raise Mistake(message, arg)
        try:
            return builder.emit(build(*args, **attributes))
        except TesseraError:
            raise
        except Exception as error:
            raise graph_text.rejected_call(node, args, error) from None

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
                raise Mistake(f"{name} takes no arithmetic signs: write add(a, b)", node) from None
            hints = did_you_mean(name, [*self.values, *self.sizes, "True", "False", "None"])
            if name in DTYPES:
                hints = [f"write it in quotes, as {name!r}"]
            elif name in self.lines:
                hints = ["a value must be defined on an earlier line"]
            raise Mistake(f"{name} is not defined", node, *hints) from None


_SYMBOLIC = {
    "min": lambda a, b: tvm.tirx.min(as_expr(a), as_expr(b)),
    "max": lambda a, b: tvm.tirx.max(as_expr(a), as_expr(b)),
}
