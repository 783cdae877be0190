"""Surveys a whole model for "int8-weights" and "int4-weights", before any call is rewritten.

Equal weights are rounded once, wherever they are used. So a layer that repeats, and an embedding
table that is also the last layer's matrix, are still stored once.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from tvm import ir, relax

from tessera_tvm.base.scopes import scoped
from tessera_tvm.ir import evaluate
from tessera_tvm.ir.builder import Builder, dtype, rank
from tessera_tvm.ir.equal_weights import EqualWeights
from tessera_tvm.ir.graph import Graph, graph_functions, is_control, op_name, operands
from tessera_tvm.ir.quantized import BLOCK_MATMUL
from tessera_tvm.ir.types import Value
from tessera_tvm.ir.weights import Weight
from tessera_tvm.ir.windows import CONVOLUTIONS
from tessera_tvm.passes.context import context
from tessera_tvm.passes.quantization.layers import FLOATS, can_quantize, is_exempt, is_float_gemm
from tessera_tvm.passes.quantization.magnitudes import Magnitudes
from tessera_tvm.runtime import weight_rounding as rounding
from tessera_tvm.runtime.weight_ops import Transpose

# No later layer averages out the errors of the last ones, so those keep 8 bits, unless they hold
# more than this share of the weights. The model then still has 71% of int8's bytes at most.
_LAST_LAYERS_SHARE = 1 / 3
_MIN_TABLE = 256, 32  # rows and features; smaller tables hold biases, token types and the like
_VOCABULARY = 8192  # rows; a table with fewer is an embedding only if it is the model's largest


@dataclass(eq=False)
class Matrix:
    """A (K, N) matrix of weights, and how to round it. A table's rows are the columns of one."""

    weight: Weight
    bits: int
    moments: np.ndarray | None = None  # of the inputs, as `round_to_int4` takes them
    is_layer: bool = False
    is_last: bool = True  # whether its results reach no other layer
    is_exempt: bool = True  # whether `keep_float32` names every layer that uses it

    @cached_property
    def recipes(self) -> tuple[Weight, ...]:
        """The values and the scales, and with 4 bits the steps and the offsets."""
        (k, n), weight = self.weight.shape, self.weight
        scales = Weight.derived((n,), "float32", rounding.column_scales, weight)
        if self.bits == 8:
            return Weight.derived((k, n), "int8", rounding.round_to_int8, weight, scales), scales
        groups = -(-k // rounding.GROUP)
        moments = Weight.of(np.ones(k, np.float32) if self.moments is None else self.moments)
        sources = weight, scales, moments
        whole = Weight.derived((k + 2 * groups, n), "uint8", rounding.round_to_int4, *sources)

        def rows(start: int, count: int, to: str) -> Weight:
            pick = partial(rounding.rows_of, start, start + count, to)
            return Weight.derived((count, n), to, pick, whole)

        grids = rows(k, groups, "uint8"), rows(k + groups, groups, "int8")
        return rows(0, k, "uint8"), scales, *grids


class Survey:
    """Finds the layers and the embedding tables of a module, and decides how each is rounded."""

    def __init__(self, module: ir.IRModule, bits: int) -> None:
        self._bits, self._equal = bits, EqualWeights()
        self._matrices: dict[Weight, Matrix] = {}
        self._tables: dict[Matrix, bool] = {}  # whether each is looked up as an embedding is
        self.layers: list[Matrix] = []  # in an order that is the same in every compilation
        for _, function in graph_functions(module):
            with reading(function) as graph:
                self._visit(graph)
        last = [x for x in self.layers if x.is_last]
        if _count(last) <= _LAST_LAYERS_SHARE * _count(self.layers):
            for matrix in last:
                matrix.bits = 8
        for number, moments in context().input_moments.items():
            self.layers[number].moments = moments

    def active(self) -> AbstractContextManager[Survey]:
        return scoped(_ACTIVE, self)

    def matrix_of(self, call: ir.Call) -> Matrix | None:
        """Returns the matrix by which a call multiplies, if it is a layer that can be quantized."""
        if op_name(call) != "matmul" or rank(call.args[1]) != 2 or not is_float_gemm(call):
            return None
        weight = evaluate.weight(call.args[1])
        return self._matrix(weight) if weight and can_quantize(call) else None

    def is_table(self, call: ir.Call) -> bool:
        return self._table_of(call) is not None

    def embedding_of(self, call: ir.Call) -> Matrix | None:
        """Returns the matrix whose columns a call looks up, if that is to be quantized."""
        if (matrix := self._table_of(call)) is None:
            return None
        if matrix.is_layer:
            return None if matrix.is_exempt else matrix
        is_largest = _count([matrix]) == max(_count([x]) for x in [matrix, *self._tables])
        is_large = is_largest or matrix.weight.shape[1] >= _VOCABULARY
        return matrix if is_large and self._tables.get(matrix) else None

    def _matrix(self, weight: Weight) -> Matrix:
        first = self._equal.first(weight)
        return self._matrices.setdefault(first, Matrix(first, self._bits))

    def _table_of(self, call: ir.Call) -> Matrix | None:
        if op_name(call) != "take" or call.attrs.axis not in (0, -2) or call.attrs.mode != "clip":
            return None
        table = evaluate.weight(call.args[0]) if dtype(call) in FLOATS else None
        if table is None or len(table.shape) != 2 or np.less(table.shape, _MIN_TABLE).any():
            return None
        if evaluate.weight(call.args[1]) is not None:  # the rows are constants, not a lookup
            return None
        transposed = Weight.derived(table.shape[::-1], table.dtype, Transpose((1, 0)), table)
        return self._matrix(transposed)

    def _visit(self, graph: Graph) -> None:
        magnitudes = Magnitudes(graph) if self._bits == 4 else None
        (before_layers, before_scores), given = _destinations(graph), set(graph.inputs)
        for var, call in graph.values.items():
            if not given.isdisjoint(operands(call)):
                given.add(var)
            if matrix := self.matrix_of(call):
                if not matrix.is_layer:
                    self.layers.append(matrix)
                    matrix.is_layer = True
                    matrix.moments = magnitudes.importance(call.args[0]) if magnitudes else None
                matrix.is_last &= var not in before_layers
                matrix.is_exempt &= is_exempt(call.span)
            elif matrix := self._table_of(call):
                is_embedding = var in given and var not in before_scores
                self._tables[matrix] = self._tables.get(matrix, True) and is_embedding


@contextmanager
def reading(function: relax.Function) -> Iterator[Graph]:
    """Opens a builder that knows a function's bindings, so that its constants can be evaluated."""
    with Builder() as reader:
        graph = Graph(function)
        reader.adopt_weights(graph.weights)
        reader.producers.update(graph.values)
        yield graph


def _count(matrices: list[Matrix]) -> int:
    return sum(math.prod(x.weight.shape) for x in matrices)


def _destinations(graph: Graph) -> tuple[set[Value], set[Value]]:
    """Returns the values that reach a layer, and those that reach attention without passing one.

    A table whose rows go straight to attention holds rotations, biases or masks, and stays exact.
    """
    before_layers: set[Value] = set()
    before_scores: set[Value] = set()
    for var, call in reversed(graph.values.items()):
        name = op_name(call)
        is_gemm = name in ("matmul", BLOCK_MATMUL.name, *CONVOLUTIONS)
        is_layer = is_gemm and evaluate.weight(call.args[1]) is not None
        if is_layer or is_control(call) or var in before_layers:
            before_layers.update(operands(call))
        scores = is_gemm or "attention" in name or name == "nn.softmax"
        if not is_layer and (scores or var in before_scores):
            before_scores.update(operands(call))
    return before_layers, before_scores


_ACTIVE: ContextVar[Survey] = ContextVar("survey")


def survey() -> Survey:
    return _ACTIVE.get()
