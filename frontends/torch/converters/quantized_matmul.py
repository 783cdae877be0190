"""PyTorch's matmuls of integers, and of floats by 8-bit and 4-bit weights.

Each is written in the form that the `integer_products` or the `block_products` pass finds.
"""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from tessera_tvm.frontends.torch import internals
from tessera_tvm.frontends.torch.decompose import decomposes
from tessera_tvm.frontends.torch.operators import aten


@decomposes(aten._int_mm)
def int_mm(a: Tensor, b: Tensor) -> Tensor:
    return a.int() @ b.int()


def _linear(x: Tensor, weight: Tensor) -> Tensor:
    return (x.float() @ weight.mT).to(x.dtype)


@decomposes(aten._weight_int8pack_mm)
def int8_weights(x: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    return _linear(x, weight.float() * scales.float()[:, None])


@cache
def _int4_runs(count: int) -> list[tuple[int, np.ndarray]]:
    """Finds how PyTorch packs `count` columns of 4-bit weights, which depends on the CPU.

    It stores runs of blocks, each block as (K, column). Returns, for each run, its number of blocks
    and the column at each place of a block. They are read from a packed matrix of numbered columns.
    """

    def nibbles(values: np.ndarray) -> np.ndarray:
        with internals.pause_tracing():
            matrix = torch.from_numpy(np.broadcast_to(values, (count, 2)).astype(np.int32))
            packed = aten._convert_weight_to_int4pack_for_cpu(matrix, 1).numpy()
        return np.stack([packed & 15, packed >> 4], -1).ravel().astype(np.int64)

    numbers, steps = np.arange(count)[:, None], nibbles(np.arange(2))
    columns = sum(nibbles(numbers >> n & 15) << n for n in range(0, count.bit_length(), 4))
    blocks = np.split(np.asarray(columns), np.flatnonzero(np.diff(steps) < 0) + 1)
    orders = [np.argsort(block[: len(block) // 2]) for block in blocks]
    whole = sum(np.array_equal(order, orders[0]) for order in orders)
    return [(whole, orders[0]), *((1, order) for order in orders[whole:])]


def _run_sizes(count: int) -> list[int]:
    return [blocks * len(order) for blocks, order in _int4_runs(count)]


@decomposes(aten._convert_weight_to_int4pack_for_cpu)
def pack_int4(weight: Tensor, _inner_tiles: int) -> Tensor:
    count, k = weight.shape
    runs = []
    for part, (blocks, order) in zip(
        weight.split(_run_sizes(count)), _int4_runs(count), strict=True
    ):
        placed = part.reshape(blocks, -1, k).index_select(1, torch.tensor(np.argsort(order)))
        pairs = placed.mT.reshape(-1, 2).to(torch.uint8)
        runs.append(pairs[:, 0] | pairs[:, 1] << 4)
    return torch.cat(runs).reshape(count, k // 2)


@decomposes(aten._weight_int4pack_mm_for_cpu)
def int4_weights(x: Tensor, packed: Tensor, group: int, grids: Tensor) -> Tensor:
    """A weight is `(value - 8) * scale + offset`. The offsets multiply each group's sum of `x`."""
    count, k = packed.shape[0], 2 * packed.shape[1]
    runs = []
    for part, (blocks, order) in zip(
        packed.split(_run_sizes(count)), _int4_runs(count), strict=True
    ):
        values = torch.stack([part & 15, part >> 4], -1).reshape(blocks, k, -1)
        runs.append(values.mT.index_select(1, torch.tensor(order)).reshape(-1, k))
    scales, offsets = grids.float().unbind(2)
    weight = (torch.cat(runs).float() - 8) * scales.mT.index_select(1, torch.arange(k) // group)
    sums = x.float().unflatten(1, (-1, group)).sum(2)
    return (x.float() @ weight.mT + sums @ offsets).to(x.dtype)
