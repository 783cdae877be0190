"""Imports an ONNX model as a Relax module, with its weights and its signature."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
from tvm import ir, relax

from tessera_tvm.frontends.onnx import containers, random_state, sizes
from tessera_tvm.frontends.onnx.dtypes import storage_dtype
from tessera_tvm.frontends.onnx.external_data import DataFolder
from tessera_tvm.frontends.onnx.forms import Form
from tessera_tvm.frontends.onnx.initializers import TensorReader
from tessera_tvm.frontends.onnx.inputs import declared_inputs
from tessera_tvm.frontends.onnx.loading import load, read_file
from tessera_tvm.frontends.onnx.walker import Walker
from tessera_tvm.frontends.ops import narrow
from tessera_tvm.frontends.ops.promotion import add
from tessera_tvm.ir.block_builder import current_block_builder
from tessera_tvm.ir.builder import Builder, shape
from tessera_tvm.ir.imported import ImportedModel
from tessera_tvm.ir.types import Dim, tensor_type
from tessera_tvm.ir.weights import Weight, Weights
from tessera_tvm.runtime.signature import Signature, SymbolicDim, TensorSpec, Tree, flat_signature


def import_onnx(
    source: onnx.ModelProto | Path,
    example_inputs: object = None,
    *,
    path: Path | None = None,
    contents: memoryview | None = None,
    folder: DataFolder | None = None,
    forms: Mapping[str, Form] | None = None,
) -> ImportedModel:
    """Converts a model to Graph IR. The file's symbolic sizes stay symbolic.

    `example_inputs` are checked against the file, and supply any rank that it omits. `path` is the
    file that a `ModelProto` was read from, which locates its external data. `contents` are that
    file's bytes, if `load` was given them or `source` is the file. `folder` locates the external
    data, if that is not beside `path`.

    `forms` describes the inputs that are sequences or absent, whose tensors the graph must list in
    their place. Outputs may be sequences or absent only if it is given, even empty.
    """
    if not isinstance(source, onnx.ModelProto):
        source = path = Path(source)
        contents = read_file(path) if contents is None else contents
    model = load(source, contents)
    with (
        Weights().active() as weights,
        Builder() as builder,
        current_block_builder(),
        sizes.import_scope(),
        random_state.import_scope() as rng,
    ):
        inputs = {
            name: narrow.tagged(relax.Var(name, tensor_type(dims, storage_dtype(dtype))), dtype)
            for name, (dims, dtype) in declared_inputs(model.graph, example_inputs).items()
        }
        reader = TensorReader(folder or DataFolder.of(path), contents)
        walker = Walker(model, reader, any_rank=forms is not None)
        results = walker.convert(containers.assemble_inputs(inputs, forms or {}))
        named, tree = containers.flatten_outputs(model.graph.output, results, forms is not None)
        signature, outputs = _signature(inputs, named, tree), [x for _, x in named]
        if rng.counter is not None:
            first = weights.add("random_counter_first", Weight.of(np.zeros(1, np.int64)))
            signature = _with_counter(signature, first)
            inputs[""], outputs = rng.counter, [*outputs, add(rng.counter, 1)]
        parameters = [narrow.stored(x) for x in inputs.values()]
        module = builder.finish(parameters, [narrow.stored(x) for x in outputs])
    name = path.stem if path else model.graph.name or "model"
    return ImportedModel(module, weights, signature, name, random_op_location=rng.first_location)


def _with_counter(signature: Signature, first: str) -> Signature:
    """Adds the random counter as a hidden input and output. `first` names its initial weight."""
    spec, slot = TensorSpec("random.counter", "int64", (1,)), len(signature.inputs)
    return replace(
        signature,
        inputs=(*signature.inputs, spec),
        outputs=(*signature.outputs, spec),
        state=((slot, first),),
        updates=((len(signature.outputs), slot),),
    )


def _signature(
    inputs: dict[str, narrow.Tensor], outputs: Sequence[tuple[str, narrow.Tensor]], result: Tree
) -> Signature:
    dims = [size for x in inputs.values() for size in shape(narrow.stored(x))]
    symbols = {size: size.name for size in dims if not isinstance(size, int)}

    def spec(name: str, value: narrow.Tensor) -> TensorSpec:
        stored_shape = shape(narrow.stored(value))
        return TensorSpec(name, narrow.element_type(value), tuple(map(dim, stored_shape)))

    def dim(size: Dim) -> int | SymbolicDim | None:
        if isinstance(size, int):
            return size
        return SymbolicDim(symbols[size]) if isinstance(size, ir.Var) and size in symbols else None

    specs = [spec(*pair) for pair in inputs.items()], [spec(*pair) for pair in outputs]
    return flat_signature(*specs, result, list(symbols.values()))
