"""Runs float32 products on narrower operands, if `precision` asks for it.

Sums are kept in float32 or int32, and everything between the products in float32. Where it gains,
attention counts as a product, and its result, an average of its values, is rounded as they are.
"""

from __future__ import annotations

import difflib
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from tvm.relax import op as R

from tessera_tvm.errors import OptionError
from tessera_tvm.ir.builder import Builder, dtype
from tessera_tvm.ir.graph import op_name, with_args
from tessera_tvm.ir.location import locations
from tessera_tvm.ir.types import Value
from tessera_tvm.ir.weights import Weight
from tessera_tvm.ir.windows import CONVOLUTIONS, product_like
from tessera_tvm.passes.context import context
from tessera_tvm.passes.graph import quantize
from tessera_tvm.passes.graph.constants import fold_constants
from tessera_tvm.passes.rewrite import rewrite, rewriter, rule
from tessera_tvm.target import GpuTarget


def _narrowed(to: str, call: Any) -> Value:
    operands = [R.astype(x, to) for x in call.args[:3]]  # a mask keeps its range
    if op_name(call) != "tessera.attention":
        return product_like(call, operands[0], operands[1], "float32")
    return R.astype(with_args(call, *operands, *call.args[3:]), "float32")


QUANTIZED: dict[str, Callable[[Any], Value]] = {
    "int8": quantize.int8,
    "int8-weights": quantize.int8_weights,
    "int4-weights": quantize.int4_weights,
}
_METHODS: dict[str, Callable[[Any], Value]] = {
    "fp16": partial(_narrowed, "float16"),
    "bf16": partial(_narrowed, "bfloat16"),
    **QUANTIZED,
}
PRECISIONS = ("tf32", *_METHODS)


def _layers(span: Any) -> list[str]:
    """A product's names: its module's path, or else its node's name."""
    return [place.module or place.node or str(place) for place in locations(span)] or [""]


def _is_within(layer: str, name: str) -> bool:
    return layer == name or layer.startswith(f"{name}.")


def _narrows_attention() -> bool:
    target = context().target
    return isinstance(target, GpuTarget) or (context().precision == "bf16" and target.bfloat16_dot)


@rule("matmul", *CONVOLUTIONS, "tessera.attention", required=True)
def narrow_product(call: Any) -> Value:
    shared, driver = context(), rewriter()
    if any(dtype(x) != "float32" for x in (call, *call.args[:2])):
        return None
    if op_name(call) == "tessera.attention" and not _narrows_attention():
        return None
    layers = _layers(driver.span)
    shared.layers.update(dict.fromkeys(layers))
    if any(_is_within(layer, name) for layer in layers for name in shared.keep_float32):
        return None
    narrow = _METHODS[shared.precision or ""](call)
    if narrow is None or shared.gates is None:
        return narrow
    gate = shared.gates.setdefault(layers[0], Weight.of(np.array(True)))
    return R.where(driver.weight(gate, "gate"), narrow, Builder.bind(driver, call))


def lower_precision(module: Any) -> Any:
    shared = context()
    if shared.precision not in _METHODS:
        return module
    folds = [fold_constants] if shared.opt_level else []
    module = rewrite(module, [*folds, narrow_product])
    for name in shared.keep_float32:
        if not any(_is_within(layer, name) for layer in shared.layers):
            close = difflib.get_close_matches(name, shared.layers, n=3, cutoff=0)
            raise OptionError(
                f"no layer called {name!r} has a float32 product",
                where="keep_float32",
                hints=f"the nearest are: {', '.join(close) or 'none'}",
            )
    return module
