"""Builds the call signature of a model that takes only tensors, as ONNX and Relax models do."""

from __future__ import annotations

from collections.abc import Sequence

from tessera_tvm.runtime.signature import Parameter, Signature, Symbol, TensorSpec, Tree


def flat_signature(
    inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec], result: Tree, symbols: list[str]
) -> Signature:
    parameters = tuple(Parameter(spec.name, Tree("tensor", i)) for i, spec in enumerate(inputs))
    return Signature(tuple(inputs), tuple(outputs), parameters, result, tuple(map(Symbol, symbols)))
