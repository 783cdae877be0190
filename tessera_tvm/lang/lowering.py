"""From a tape to the Relax module that every front end gives."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from tvm import relax, tirx

from tessera_tvm.base.errors import ModelImportError, TesseraError
from tessera_tvm.base.tensors import as_pairs
from tessera_tvm.frontends.ops import narrow
from tessera_tvm.frontends.table import Unsupported
from tessera_tvm.frontends.torch.complex import Complex, from_pairs, to_pairs
from tessera_tvm.frontends.torch.importer.guards import Guards
from tessera_tvm.frontends.torch.importer.walker import Walker
from tessera_tvm.frontends.torch.symbolic_sizes import Sizes
from tessera_tvm.ir import builder
from tessera_tvm.ir.hints import Hint
from tessera_tvm.ir.imported import ImportedModel
from tessera_tvm.ir.location import to_span
from tessera_tvm.ir.types import tensor_type
from tessera_tvm.ir.weights import Weight, Weights
from tessera_tvm.lang import dims, dtypes
from tessera_tvm.lang.operators import Op, Spec
from tessera_tvm.lang.tape import Tape, flattened
from tessera_tvm.runtime.signature import (
    Parameter,
    Share,
    Signature,
    Symbol,
    SymbolicDim,
    TensorSpec,
    Tree,
)

_PARTS = {"complex64": "float32", "complex128": "float64"}


@dataclass(frozen=True)
class Interface:
    """How a tape is called. Its inputs are those with `names`, then the `captured` ones."""

    name: str
    names: Sequence[str]
    parameters: tuple[Parameter, ...]
    result: Tree
    captured: Sequence[np.ndarray] = ()
    state: Mapping[int, np.ndarray] = field(default_factory=dict)  # first values, by input
    updates: tuple[tuple[int, int], ...] = ()
    share: Share | None = None


def leaf(number: int, spec: Spec) -> Tree:
    return Tree("complex" if spec.dtype in _PARTS else "tensor", number)


def _stored(spec: Spec) -> Spec:
    return Spec(_PARTS[spec.dtype], (*spec.shape, 2)) if spec.dtype in _PARTS else spec


def _described(size: Any, name: str) -> int | SymbolicDim:
    if isinstance(size, int):
        return size
    offset, term = size.expr.as_coeff_Add()
    scale, symbol = term.as_coeff_Mul()
    if not symbol.is_Symbol or scale < 1:
        message = f"{name} has the size {size}, which is not of the form a * size + b"
        raise ModelImportError(message, code="E_SHAPE_MISMATCH", hints="give it a name of its own")
    return SymbolicDim(symbol.name, int(scale), int(offset))


def _decoded(stored: Any, dtype: str) -> Any:
    if dtype in _PARTS:
        return from_pairs(stored)
    return narrow.decode(narrow.Narrow(stored, dtype)) if dtype in dtypes.FP8 else stored


def _encoded(value: Any, dtype: str) -> Any:
    if dtype in _PARTS:
        return to_pairs(value)
    return narrow.convert(value, dtype, saturate=False).bits if dtype in dtypes.FP8 else value


def _bits(array: np.ndarray) -> np.ndarray:
    return array.view(np.uint8) if array.dtype.name in dtypes.FP8 else as_pairs(array)


def _bind(sizes: dict[str, Any], specs: Sequence[Spec], values: Sequence[Any]) -> None:
    """A name that data decides may stand for several sizes in turn, so operands have the say."""
    for spec, value in zip(specs, values, strict=True):
        if not spec.is_static:
            actual = builder.shape(value.real if isinstance(value, Complex) else value)
            pairs = zip(spec.shape, actual, strict=True)
            sizes |= {str(a): b for a, b in pairs if isinstance(a, dims.Dim) and a.expr.is_Symbol}


def _convert(op: Op, operands: list[Any], sizes: dict[str, Any]) -> list[Any]:
    _bind(sizes, op.operands, operands)
    if op.definition.result:
        results = [op.definition.function(*operands, **op.parameters)]
    else:
        graph, symbols, environment = op.trace
        own = Sizes()
        for name, symbol in symbols.items():
            own.bind(symbol, sizes[name])
        walker = Walker(own, Guards(environment, own), _no_key)
        results = walker.expand(graph, [*operands, *(sizes[name] for name in symbols)])
    results = [x.map(builder.emit) if isinstance(x, Complex) else builder.emit(x) for x in results]
    _bind(sizes, op.results, results)
    return results


def _no_key() -> Any:
    raise Unsupported("without a seed")


def _converted(
    tape: Tape, values: list[Any], sizes: dict[str, Any], hints: dict[str, Hint]
) -> list[Any]:
    """The outputs, as they are stored."""
    flat, outputs = flattened(tape)
    where = None
    for number, ((op, reads, hint), place) in enumerate(zip(flat.steps, flat.places, strict=True)):
        where = place.location(node_name(op, number))
        if hint != Hint():
            hints[where.node] = hint
        try:
            with builder.current().at(to_span(where)):
                values += _convert(op, [values[x] for x in reads], sizes)
        except TesseraError as error:
            error.place(where)
            raise
        except Exception as error:
            given, reason = " and ".join(map(str, op.operands)), str(error).partition("\n")[0]
            raise ModelImportError(
                f"{op.definition.name} of {given} cannot be compiled: {reason or 'no converter'}",
                code="E_UNSUPPORTED_OP",
                where=where,
                hints="convert the operands with .astype, or write it with other operators",
            ) from error
    with builder.current().at(where and to_span(where)):
        return [_encoded(values[x], flat.specs[x].dtype) for x in outputs]


def node_name(op: Op, number: int) -> str:
    return f"{op.definition.name}#{number}"


def import_tape(tape: Tape, interface: Interface) -> ImportedModel:
    given = list(zip(interface.names, map(_stored, tape.inputs), strict=False))
    inputs = tuple(
        TensorSpec(name, x.dtype, tuple(_described(n, name) for n in x.shape)) for name, x in given
    )
    sizes = {name: tirx.Var(name, "int64") for name in dims.names_in(tape.inputs)}
    symbols, hints = tuple(Symbol(name, 1) for name in sizes), dict[str, Hint]()
    with Weights().active() as weights, builder.Builder() as flat:
        variables = [
            relax.Var(
                name,
                tensor_type(
                    dims.resolved(x.shape, sizes), "uint8" if x.dtype in dtypes.FP8 else x.dtype
                ),
            )
            for name, x in given
        ]
        constants = [builder.constant(_bits(x), "captured") for x in interface.captured]
        with flat.at(to_span(tape.places[0].location()) if tape.places else None):
            stored = zip([*variables, *constants], tape.inputs, strict=True)
            values = [_decoded(value, spec.dtype) for value, spec in stored]
        results = _converted(tape, values, sizes, hints)
        specs = [*tape.inputs, *(spec for op, _, _ in tape.steps for spec in op.results)]
        outputs = tuple(
            TensorSpec(
                f"output_{n}", x.dtype, tuple(d if isinstance(d, int) else None for d in x.shape)
            )
            for n, x in enumerate(_stored(specs[number]) for number in tape.outputs)
        )
        state = tuple(
            (index, weights.add("first", Weight.of(as_pairs(first))))
            for index, first in interface.state.items()
        )
        module = flat.finish(variables, results)
    call = interface.parameters, interface.result, symbols, state, interface.updates
    signature = Signature(inputs, outputs, *call, share=interface.share)
    return ImportedModel(module, weights, signature, interface.name, hints=hints)
