"""Expands `flex_attention` into ordinary operators.

Its `score_mod` and `mask_mod` are graphs for one score, which `vmap` applies to all. If the first
only adds to a score, the two become the mask of the attention kernel. Otherwise the scores are
written out. As in eager PyTorch, the lists of blocks in a `BlockMask` are not read.
"""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node

from tessera_tvm.frontends.torch import internals
from tessera_tvm.frontends.torch.decompose import try_pure_graph
from tessera_tvm.frontends.torch.fx.programs import example_of, kind_of, map_nodes
from tessera_tvm.frontends.torch.operators import aten

_FLASH = aten._scaled_dot_product_flash_attention_for_cpu  # tracing leaves this one whole


class _Mod(Interpreter):
    """Runs a mod's graph, in which a captured tensor is indexed through a wrapper."""

    def call_function(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if indexed := internals.flex_indexing(target, args):
            return aten.index(indexed[0], list(indexed[1:]))
        return super().call_function(target, args, kwargs)


def _for_all(
    mod: GraphModule, scores: tuple[Tensor, ...], *others: object
) -> Callable[..., Tensor]:
    """Returns a function of the indices along the four axes, which applies a mod everywhere."""
    function: Callable[..., Tensor] = lambda *own: _Mod(mod).run(*own, *others)  # noqa: E731
    for axis in reversed(range(4)):
        mapped = [0 if x.ndim else None for x in scores] + [
            0 if n == axis else None for n in range(4)
        ]
        function = torch.vmap(function, tuple(mapped))
    return partial(function, *scores)


def _only_adds(mod: GraphModule) -> bool:
    """Whether a `score_mod` gives the score plus a bias, or minus infinity."""
    shifted = set(mod.graph.find_nodes(op="placeholder")[:1])
    for node in (x for x in mod.graph.nodes if not shifted.isdisjoint(x.all_input_nodes)):
        places = [n for n, x in enumerate(node.args) if isinstance(x, Node) and x in shifted]
        is_sum = kind_of(node) is aten.add and len(places) == 1 and not node.kwargs
        is_difference = kind_of(node) is aten.sub and places == [0]
        hides = kind_of(node) is aten.where and len(places) == 1 and -math.inf in node.args
        if not (is_sum or is_difference or hides or node.op == "output"):
            return False
        shifted.add(node)
    return mod.graph.output_node() in shifted


def _unexpanded(x: Tensor) -> Tensor:
    """Keeps one element of each axis along which `vmap` has only repeated its result."""
    is_repeated = [isinstance(stride, int) and not stride for stride in x.stride()]
    return x[tuple(slice(0, 1) if same else slice(None) for same in is_repeated)]


def _flash(operands: list[Tensor], mask: Tensor, scale: float) -> Tensor:
    """The operator takes one head size, so zeros widen the values, or the queries and keys."""
    key_size, value_size = (x.shape[3] for x in operands[1:])
    if internals.sympy_expr(key_size) == internals.sympy_expr(value_size):
        return _FLASH(*operands, attn_mask=mask, scale=scale)[0]
    width = torch.sym_max(key_size, value_size)
    padded = (aten.constant_pad_nd(x, (0, width - x.shape[3])) for x in operands)
    return _FLASH(*padded, attn_mask=mask, scale=scale)[0].narrow(3, 0, value_size)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: GraphModule,
    block_mask: tuple[Any, ...],
    scale: float,
    _kernel_options: object,
    score_buffers: tuple[object, ...] = (),
    mask_buffers: tuple[object, ...] = (),
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the result, and each query's log-sum-exp and largest score, both in base 2."""
    wide, group = torch.promote_types(query.dtype, torch.float32), query.shape[1] // key.shape[1]
    indices = [torch.arange(size) for size in (*query.shape[:3], key.shape[2])]
    seen = _unexpanded(_for_all(block_mask[-1], (), *mask_buffers)(*indices))
    scores = query.to(wide) @ key.to(wide).repeat_interleave(group, 1).mT * scale
    if _only_adds(score_mod):
        bias = _for_all(score_mod, (torch.zeros((), dtype=wide),), *score_buffers)(*indices)
        mask = torch.where(seen, _unexpanded(bias).to(wide), -math.inf)
        result = _flash([x.to(wide) for x in (query, key, value)], mask, scale)
        scores = scores + mask
    else:
        scores = torch.where(
            seen, _for_all(score_mod, (scores,), *score_buffers)(*indices), -math.inf
        )
        weights = aten._safe_softmax(scores, -1).to(query.dtype)
        result = weights @ value.repeat_interleave(group, 1)
    totals, peaks = scores.logsumexp(-1), scores.amax(-1)
    return result.to(query.dtype), totals / math.log(2), peaks / math.log(2)


def expansion(node: Node, inputs: Mapping[Node, object]) -> tuple[GraphModule | None, list[Any]]:
    """Returns a graph that computes a call, and which of the converted `inputs` it takes."""
    mods = {x: value for x, value in inputs.items() if isinstance(value, GraphModule)}
    others = [x for x in inputs if x not in mods]

    def run(*values: object) -> object:
        return _attend(*map_nodes(node.args, dict(zip(others, values, strict=True)) | mods))

    return try_pure_graph(run, list(map(example_of, others))), [inputs[x] for x in others]
