"""Narrows the operands of GEMMs to the dtype that `precision` asks for.

A GEMM here is a matmul or convolution in float32, float16 or bfloat16. Accumulators stay in float32
or int32, and everything between GEMMs stays in the model's own dtype. Attention counts as a GEMM on
targets where narrowing it is faster. Its result is an average of its values, so it is rounded too.
The precisions that quantize only weights apply to embedding tables as well.
"""

import difflib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np
from tvm import ir
from tvm.relax import op as R

from tessera_tvm.base.errors import OptionError
from tessera_tvm.base.target import GpuTarget
from tessera_tvm.frontends.ops.promotion import cast
from tessera_tvm.ir.builder import Builder, dtype
from tessera_tvm.ir.graph import all_values, op_name, with_args
from tessera_tvm.ir.quantized import BLOCK_MATMUL, as_float_matmul
from tessera_tvm.ir.types import Value, is_one, type_shape
from tessera_tvm.ir.weights import Weight
from tessera_tvm.ir.windows import CONVOLUTIONS, gemm_like
from tessera_tvm.passes.context import context
from tessera_tvm.passes.graph.constants import fold_constants
from tessera_tvm.passes.quantization import weights
from tessera_tvm.passes.quantization.layers import is_exempt, is_float_gemm, is_within, layer_names
from tessera_tvm.passes.quantization.probes import with_probes
from tessera_tvm.passes.quantization.survey import Survey, survey
from tessera_tvm.passes.rewrite import Apply, Rule, rewrite, rewriter, rule

_GEMMS = ("matmul", *CONVOLUTIONS, "tessera.attention")


def _round_operands(to: str, call: ir.Call) -> Value:
    operands = [cast(x, to) for x in call.args[:3]]
    if op_name(call) != "tessera.attention":
        return gemm_like(call, operands[0], operands[1], "float32")
    return with_args(call, *operands, *call.args[3:])  # a mask is not narrowed, to keep its range


class _Precision(NamedTuple):
    narrow: Apply | None  # None if the kernels do the rounding, with no change to the graph
    operand_dtype: str | None  # of the right operand, in a model that already has this precision
    applies_to: str


_ANY_GEMM = "matmuls and convolutions, but not those in float64"
_CONSTANT = "with constant weights and 16 or more inputs"
_LAYERS = f"matmuls {_CONSTANT}, and embeddings"
WEIGHT_BITS = {"int8-weights": 8, "int4-weights": 4}
QUANTIZED = ("int8", *WEIGHT_BITS)
PRECISIONS = {
    "tf32": _Precision(None, "float32", "float32 matmuls, convolutions and attention"),
    "fp16": _Precision(partial(_round_operands, "float16"), "float16", _ANY_GEMM),
    "bf16": _Precision(partial(_round_operands, "bfloat16"), "bfloat16", _ANY_GEMM),
    "int8": _Precision(weights.int8, "int8", f"matmuls and ungrouped convolutions {_CONSTANT}"),
    "int8-weights": _Precision(weights.weights_only, "int8", _LAYERS),
    "int4-weights": _Precision(weights.weights_only, None, _LAYERS),
}


def _narrows_attention() -> bool:
    target = context().target
    return isinstance(target, GpuTarget) or (context().precision == "bf16" and target.bfloat16_dot)


def _is_outer_product(call: ir.Call) -> bool:
    """Narrowing an outer product gains nothing, and would round a rotary embedding's positions."""
    return op_name(call) == "matmul" and is_one(type_shape(call.args[0].ty)[-1])


@rule(*_GEMMS, required=True)
def narrow_gemm(call: ir.Call) -> Value | None:
    apply, operand_dtype, _ = PRECISIONS[context().precision or ""]
    if not is_float_gemm(call) or _is_outer_product(call):
        return None
    if op_name(call) == "tessera.attention" and not _narrows_attention():
        return None
    return _narrow_layer(call, None if dtype(call) == operand_dtype else apply)


@rule("take", required=True)
def narrow_embedding(call: ir.Call) -> Value | None:
    return _narrow_layer(call, weights.embedding) if survey().is_table(call) else None


def _narrow_layer(call: ir.Call, apply: Apply | None) -> Value | None:
    """Records a layer's names, and narrows it unless `keep_float32` has one of them."""
    shared, driver = context(), rewriter()
    layers = layer_names(driver.span)
    shared.layers.update(dict.fromkeys(layers))
    if is_exempt(driver.span) or apply is None or (narrow := apply(call)) is None:
        return None
    narrow = cast(narrow, dtype(call))
    if shared.gates is None:
        return narrow
    gate = shared.gates.setdefault(layers[0], Weight.of(np.array(True)))
    return R.where(driver.weight(gate, "gate"), narrow, Builder.bind(driver, call))


@rule(BLOCK_MATMUL.name, required=True)
def dequantize_blocks(call: ir.Call) -> Value | None:
    """Makes a layer that arrived quantized into a plain matmul, unless it has the precision."""
    if context().precision != "int4-weights" or int(call.attrs["bits"]) > 4:
        return as_float_matmul(call)
    return _narrow_layer(call, None)


def _has_blocks(module: ir.IRModule) -> bool:
    return any(op_name(x) == BLOCK_MATMUL.name for x in all_values(module))


@contextmanager
def narrowing(module: ir.IRModule) -> Iterator[tuple[ir.IRModule, list[Rule]]]:
    """Yields the module to rewrite, and the rules that give it its precision within the block."""
    module = rewrite(module, [dequantize_blocks]) if _has_blocks(module) else module
    if (bits := WEIGHT_BITS.get(context().precision or "")) is None:
        yield module, [narrow_gemm]
        return
    # Calibration measures a model with 8 bits, which is small and close to the original.
    with Survey(module, bits if context().probes is None else 8).active():
        yield module, [narrow_gemm, narrow_embedding]


def lower_precision(module: ir.IRModule) -> ir.IRModule:
    shared = context()
    if shared.precision and PRECISIONS[shared.precision].narrow:
        folds = [fold_constants] if shared.opt_level else []
        with narrowing(module) as (module, rules):
            if shared.probes is not None:
                module = with_probes(module, shared.probes)
            module = rewrite(module, [*folds, *rules])
    # A bisection may have cut the pass short.
    if shared.precision and not shared.is_part and shared.has_room("required"):
        _check_layer_names()
        if shared.whole_model and not shared.keep_float32:
            _check_effect(module, shared.precision)
    return module


def _check_layer_names() -> None:
    shared = context()
    for name in shared.keep_float32:
        if not any(is_within(layer, name) for layer in shared.layers):
            close = difflib.get_close_matches(name, shared.layers, n=3, cutoff=0)
            raise OptionError(
                f"no layer called {name!r} has a matmul, convolution or embedding to narrow",
                where="keep_float32",
                hints=f"the nearest are: {', '.join(close) or 'none'}",
            )


def _check_effect(module: ir.IRModule, precision: str) -> None:
    """Refuses a precision that this pass gave to no GEMM, and that no GEMM had already."""
    if any(made.rule in (narrow_gemm.name, narrow_embedding.name) for made in context().rewrites):
        return
    if _has_blocks(module):  # those are still there only if they have the precision
        return
    gemms = (x for x in all_values(module) if op_name(x) in _GEMMS and not _is_outer_product(x))
    found = {str(gemm.args[1].ty.dtype) for gemm in gemms}
    if PRECISIONS[precision].operand_dtype not in found:
        has = f"GEMMs in {', '.join(sorted(found))}" if found else "no matmul or convolution"
        raise OptionError(
            f"precision={precision!r} would change nothing in this model, which has {has}",
            where="precision",
            hints=["leave it out", f"it applies to {PRECISIONS[precision].applies_to}"],
        )
