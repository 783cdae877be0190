"""Lowers a tape to Relax, and returns the same imported model as any other front end."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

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
from tessera_tvm.ir.block_builder import current_block_builder
from tessera_tvm.ir.hints import Hint
from tessera_tvm.ir.imported import ImportedModel
from tessera_tvm.ir.location import to_span
from tessera_tvm.ir.types import Dim, Value, tensor_type
from tessera_tvm.ir.weights import Weight, Weights
from tessera_tvm.lang import dims, dtypes
from tessera_tvm.lang.operators import Op, Spec, Tape
from tessera_tvm.lang.tape import flatten
from tessera_tvm.runtime.signature import (
    Parameter,
    Share,
    Signature,
    Symbol,
    SymbolicDim,
    TensorSpec,
    Tree,
)
from tessera_tvm.runtime.structure import with_output_names

_COMPLEX_PARTS = {"complex64": "float32", "complex128": "float64"}


@dataclass(frozen=True)
class Interface:
    """Says how a tape is called. Its inputs are those with `names`, then the `captured` weights."""

    name: str
    names: Sequence[str]
    parameters: tuple[Parameter, ...]
    result: Tree
    captured: Sequence[np.ndarray] = ()
    state: Mapping[int, np.ndarray] = field(default_factory=dict)  # initial values, by input
    updates: tuple[tuple[int, int], ...] = ()  # each output that overwrites an input
    share: Share | None = None


def leaf(number: int, spec: Spec) -> Tree:
    return Tree("complex" if spec.dtype in _COMPLEX_PARTS else "tensor", number)


def _storage_spec(spec: Spec) -> Spec:
    """A complex tensor is stored as pairs of floats along an extra axis."""
    part = _COMPLEX_PARTS.get(spec.dtype)
    return Spec(part, (*spec.shape, 2)) if part else spec


def _signature_dim(size: dims.Size, name: str) -> int | SymbolicDim:
    if isinstance(size, int):
        return size
    offset, term = size.expr.as_coeff_Add()
    scale, symbol = term.as_coeff_Mul()
    if not symbol.is_Symbol or scale < 1:
        message = f"{name} has the size {size}, which is not of the form a * size + b"
        raise ModelImportError(message, code="E_SHAPE_MISMATCH", hints="give it a name of its own")
    return SymbolicDim(symbol.name, int(scale), int(offset))


def _from_storage(stored: Value, dtype: str) -> Value:
    if dtype in _COMPLEX_PARTS:
        return from_pairs(stored)
    return narrow.decode(narrow.Narrow(stored, dtype)) if dtype in dtypes.FP8 else stored


def _to_storage(value: Value, dtype: str) -> Value:
    if dtype in _COMPLEX_PARTS:
        return to_pairs(value)
    return narrow.convert(value, dtype, saturate=False).bits if dtype in dtypes.FP8 else value


def _bits(array: np.ndarray) -> np.ndarray:
    return array.view(np.uint8) if array.dtype.name in dtypes.FP8 else as_pairs(array)


def _bind_sizes(sizes: dict[str, Dim], specs: Sequence[Spec], values: Sequence[Value]) -> None:
    """Binds symbols to actual sizes. A data-dependent symbol is rebound at each operator."""
    for spec, value in zip(specs, values, strict=True):
        if not spec.is_static:
            actual = builder.shape(value.real if isinstance(value, Complex) else value)
            pairs = zip(spec.shape, actual, strict=True)
            sizes |= {str(a): b for a, b in pairs if isinstance(a, dims.Dim) and a.expr.is_Symbol}


def _convert(op: Op, operands: list[Value], sizes: dict[str, Dim]) -> list[Value]:
    _bind_sizes(sizes, op.operands, operands)
    if op.definition.infer:
        results = [op.definition.function(*operands, **op.parameters)]
    else:
        graph, symbols, environment = op.trace
        own = Sizes()
        for name, symbol in symbols.items():
            own.bind(symbol, sizes[name])
        walker = Walker(own, Guards(environment, own), _no_random_key)
        results = walker.expand(graph, [*operands, *(sizes[name] for name in symbols)])
    results = [x.map(builder.emit) if isinstance(x, Complex) else builder.emit(x) for x in results]
    _bind_sizes(sizes, op.results, results)
    return results


def _no_random_key() -> Value:
    raise Unsupported("without a seed")


def _convert_steps(
    tape: Tape, values: list[Value], sizes: dict[str, Dim], hints: dict[str, Hint]
) -> list[Value]:
    """Emits every step, and returns the outputs in their storage dtypes."""
    flat, outputs = flatten(tape)
    where = None
    for number, ((op, reads, hint), site) in enumerate(zip(flat.steps, flat.sites, strict=True)):
        where = site.location(f"{op.definition.name}#{number}")  # `programs.run` reads the number
        if hint != Hint():
            hints[where.node] = hint
        try:
            with builder.current().at(to_span(where)):
                values += _convert(op, [values[x] for x in reads], sizes)
        except TesseraError as error:
            error.place(where)
            raise
        except Exception as error:  # a converter has refused the operands, or has failed
            given, reason = " and ".join(map(str, op.operands)), str(error).partition("\n")[0]
            raise ModelImportError(
                f"{op.definition.name} of {given} cannot be compiled: {reason or 'no converter'}",
                code="E_UNSUPPORTED_OP",
                where=where,
                hints="convert the operands with .astype, or write it with other operators",
            ) from error
    with builder.current().at(where and to_span(where)):
        return [_to_storage(values[x], flat.specs[x].dtype) for x in outputs]


def _variable(name: str, spec: Spec, sizes: dict[str, Dim]) -> relax.Var:
    dtype = "uint8" if spec.dtype in dtypes.FP8 else spec.dtype
    return relax.Var(name, tensor_type(dims.substitute(spec.shape, sizes), dtype))


def import_tape(tape: Tape, interface: Interface) -> ImportedModel:
    given = list(zip(interface.names, map(_storage_spec, tape.inputs), strict=False))
    inputs = tuple(
        TensorSpec(name, x.dtype, tuple(_signature_dim(n, name) for n in x.shape))
        for name, x in given
    )
    outputs = tuple(
        TensorSpec(f"output_{n}", dtype, tuple(d if isinstance(d, int) else None for d in shape))
        for n, (dtype, shape) in enumerate(map(_storage_spec, tape.results))
    )
    sizes = {name: tirx.Var(name, "int64") for name in dims.names_in(tape.inputs)}
    symbols, hints = tuple(Symbol(name, 1) for name in sizes), dict[str, Hint]()
    with Weights().active() as weights, builder.Builder() as flat, current_block_builder():
        variables = [_variable(name, spec, sizes) for name, spec in given]
        constants = [builder.constant(_bits(x), "captured") for x in interface.captured]
        with flat.at(to_span(tape.sites[0].location()) if tape.sites else None):
            stored = zip([*variables, *constants], tape.inputs, strict=True)
            values = [_from_storage(value, spec.dtype) for value, spec in stored]
        results = _convert_steps(tape, values, sizes, hints)
        state = tuple(
            (index, weights.add("first", Weight.of(as_pairs(initial))))
            for index, initial in interface.state.items()
        )
        module = flat.finish(variables, results)
    call = interface.parameters, interface.result, symbols, state, interface.updates
    signature = with_output_names(Signature(inputs, outputs, *call, share=interface.share))
    return ImportedModel(module, weights, signature, interface.name, hints=hints)
