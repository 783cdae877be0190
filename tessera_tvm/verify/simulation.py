"""Simulates `precision=` by fake quantization, as the reference for a reduced-precision model.

The operands of each GEMM and convolution are rounded, but the arithmetic stays in float32, so no
quantized kernel runs. The rounding follows the manual, independently of the pass that it checks.
The two share the choice of which operators to narrow, and the 4-bit values, which a search finds.
"""

import dataclasses
from collections.abc import Callable
from functools import partial

import numpy as np
from tvm.relax import op as R

from tessera_tvm.compiler.lowering import Lowering
from tessera_tvm.compiler.options import check_options
from tessera_tvm.frontends.ops.promotion import add, cast, maximum, mul
from tessera_tvm.ir import evaluate, ops
from tessera_tvm.ir.builder import Builder, dtype, emit, scalar
from tessera_tvm.ir.graph import op_name, with_args
from tessera_tvm.ir.types import Value
from tessera_tvm.ir.weights import Weight, Weights
from tessera_tvm.ir.windows import gemm_like
from tessera_tvm.passes.context import Options
from tessera_tvm.passes.quantization.integers import reduction_axes
from tessera_tvm.passes.quantization.precision import (
    WEIGHT_BITS,
    narrow_embedding,
    narrow_gemm,
    narrowing,
)
from tessera_tvm.passes.quantization.survey import Matrix, survey
from tessera_tvm.passes.quantization.weights import is_never_negative
from tessera_tvm.passes.rewrite import Rule, rewrite, rewriter
from tessera_tvm.runtime.weight_rounding import GROUP
from tessera_tvm.verify.calls import Caller
from tessera_tvm.verify.perturbation import Perturbation
from tessera_tvm.verify.references import CompiledReference

_FORMATS = {"fp16": "float16", "bf16": "bfloat16"}
# Relative changes of the weights that outweigh the errors from rounding the activations.
_PERTURBATION_SIZES = {"tf32": 2.0**-8, "fp16": 2.0**-8, "bf16": 2.0**-5, "int8": 2.0**-3}
# An operand this near to a tie may round either way: as a fraction of it, and of an int8 step.
_NEAR_TIE, _NEAR_INT8_TIE = 2.0**-18, 2.0**-11
_TINY = 1e-30


class Simulation(CompiledReference):
    """A reference that rounds the operands of the lowering `full` to `options.precision`."""

    def __init__(self, caller: Caller, full: Lowering, options: Options) -> None:
        self._precision = options.precision or ""
        self._rounding = _Rounding(self._precision)
        module, weights = full.module("graph"), Weights(full.weights)
        with weights.active(), options.context().active(), narrowing(module) as (module, rules):
            operators = frozenset(name for rule in rules for name in rule.operators)
            simulate = Rule("simulate", operators, self._rounding.rewrite, True)
            module = rewrite(module, [simulate])
        imported = dataclasses.replace(full.imported, module=module, weights=weights)
        simpler = check_options(opt_level=min(options.opt_level, 1), guards=options.guards)
        simpler = dataclasses.replace(simpler, disabled=options.disabled)
        super().__init__(f"a simulation of {self._precision}", caller, imported, simpler)
        if self._precision in _PERTURBATION_SIZES:
            self.is_low_precision = True
            self.large_perturbation = _PERTURBATION_SIZES[self._precision]

    def _perturbed_weight(self, weight: Weight, x: np.ndarray, perturb: Perturbation) -> np.ndarray:
        if weight is self._rounding.bias:
            return np.sign([perturb.size])
        return super()._perturbed_weight(weight, x, perturb)


class _Rounding:
    """Rewrites operators to round their operands.

    `bias` is a weight that is normally 0. A perturbed run sets it to 1 or -1, which rounds near
    ties up or down, and skips the roundings that a kernel is free to leave out.
    """

    def __init__(self, precision: str) -> None:
        self._precision = precision
        self.bias = Weight.of(np.zeros(1, np.float32))

    def rewrite(self, call: Value) -> Value | None:
        driver = rewriter()
        if op_name(call) == "take":
            return _lookup(call)
        if self._precision == "tf32":  # a kernel's plan may or may not use TF32
            if dtype(call) != "float32":
                return None
        elif narrow_gemm.apply(call) is None:
            return None
        if op_name(call) == "tessera.attention":  # its kernels round the probabilities too
            parts = [self._optionally_rounded(x) for x in call.args[:3]]
            result = self._optionally_rounded(_emit_final(with_args(call, *parts, *call.args[3:])))
        else:
            parts = self._operands(call)
            result = _emit_final(gemm_like(call, parts[0], parts[1], "float32"))
        return driver.emit(cast(result, dtype(call)))

    def _operands(self, call: Value) -> list[Value]:
        if self._precision == "tf32":
            return [self._optionally_rounded(x) for x in call.args]
        if self._precision in _FORMATS:
            return [self._rounded(cast(x, "float32")) for x in call.args]
        left, right = call.args
        axes = reduction_axes(call)
        matrix = survey().matrix_of(call) if self._precision in WEIGHT_BITS else None
        if matrix and matrix.bits == 4:
            weights = rewriter().weight(_expanded(matrix), "rounded")
        else:
            weights = _derived_weight(right, partial(_as_int8, tuple(axes[1])))
        if self._precision != "int8":
            return [cast(left, "float32"), weights]
        return [self._as_int8(cast(left, "float32"), axes[0], is_never_negative(left)), weights]

    def _biased(self, like: Value, size: float) -> Value:
        """Returns `bias * size`, broadcast from a variable so that it cannot be constant-folded."""
        bias = rewriter().weight(self.bias, "rounding_bias")
        return mul(mul(R.isfinite(like).astype("float32"), bias), size)

    def _rounded(self, x: Value) -> Value:
        if evaluate.weight(x) is None:
            x = mul(x, add(self._biased(x, _NEAR_TIE), 1))
        if self._precision in _FORMATS:
            return cast(cast(x, _FORMATS[self._precision]), "float32")
        bits = add(ops.bitcast(x, "uint32"), 0x1000)
        tf32 = ops.bitcast(emit(R.bitwise_and(bits, scalar(0xFFFFE000, "uint32"))), "float32")
        return emit(R.where(R.isfinite(x), tf32, x))

    def _optionally_rounded(self, x: Value) -> Value:
        x = cast(x, "float32")
        return emit(R.where(R.equal(self._biased(x, 1), scalar(0, "float32")), self._rounded(x), x))

    def _as_int8(self, x: Value, axes: list[int], is_unsigned: bool) -> Value:
        largest = maximum(R.max(R.abs(x), axes, keepdims=True), _TINY)
        factor = emit(R.divide(scalar(255 if is_unsigned else 127, "float32"), largest))
        quantized = R.floor(add(mul(x, factor), add(self._biased(x, _NEAR_INT8_TIE), 0.5)))
        return emit(R.divide(quantized, factor))


def _lookup(call: Value) -> Value | None:
    matrix = survey().embedding_of(call)
    if matrix is None or narrow_embedding.apply(call) is None:
        return None
    if matrix.bits == 4:
        rounded = Weight.derived(
            matrix.weight.shape[::-1], "float32", np.transpose, _expanded(matrix)
        )
        table = rewriter().weight(rounded, "rounded")
    else:
        table = _derived_weight(call.args[0], partial(_as_int8, (1,)))
    return cast(_emit_final(with_args(call, table, call.args[1])), dtype(call))


def _emit_final(call: Value) -> Value:
    """Emits a call that the rewrite driver will not offer to the rule again."""
    driver = rewriter()
    return Builder.bind(driver, driver.typed(call))


def _derived_weight(weights: Value, rounded: Callable[[np.ndarray], np.ndarray]) -> Value:
    recipe = evaluate.weight(weights)
    assert recipe is not None  # only constant weights are quantized
    return rewriter().weight(Weight.derived(recipe.shape, "float32", rounded, recipe), "rounded")


def _as_int8(axes: tuple[int, ...], weights: np.ndarray) -> np.ndarray:
    weights = weights.astype(np.float32)
    scale = np.maximum(np.abs(weights).max(axes, keepdims=True), np.float32(_TINY)) / 127
    return np.rint(weights / scale) * scale


def _expanded(matrix: Matrix) -> Weight:
    return Weight.derived(matrix.weight.shape, "float32", _dequantized, *matrix.recipes)


def _dequantized(values: np.ndarray, scales: np.ndarray, *grids: np.ndarray) -> np.ndarray:
    integers = values.astype(np.float32)
    if grids:
        steps, offsets = (np.repeat(x, GROUP, 0)[: len(values)] for x in grids)
        integers = integers * steps + offsets
    return integers * scales
