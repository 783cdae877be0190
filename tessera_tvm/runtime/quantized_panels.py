"""The layout of 8-bit and 4-bit weights on a CPU, and the NumPy functions that produce it.

A *panel* holds 16 columns of a (K, N) matrix, as lines of one 32-bit word for each column. K is
padded to whole *blocks* of 64. An integer w is stored as the unsigned byte w + 128.

With 8 bits, a block has 16 lines, and a word holds four consecutive rows. That is the operand of
the dot-product instructions. With 4 bits, a block has 9 lines. Each of the first 8 stands for two
such lines, in the low and the high halves of its bytes. The last holds the step and the offset of
each of the block's two groups.
"""

import numpy as np

from tessera_tvm.runtime.weight_ops import copy

PANEL = 16  # columns
BLOCK = 64  # rows
GROUP = 32  # the rows of 4-bit weights that share a step and an offset
BIAS = 128
BLOCK_LINES = {8: 16, 4: 9}  # by the weights' bits


def panels_shape(k: int, n: int, bits: int) -> tuple[int, int, int]:
    return -(-n // PANEL), -(-k // BLOCK) * BLOCK_LINES[bits], PANEL


def expand_int4(values: np.ndarray, steps: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Returns the int8 matrix that 4-bit weights stand for."""
    groups = np.arange(len(values)) // GROUP
    return (values * steps[groups] + offsets.view(np.uint8)[groups]).view(np.int8)


def pack_int8(values: np.ndarray) -> np.ndarray:
    columns = _columns(values, BLOCK)
    columns ^= BIAS
    return _as_panels(columns)


def pack_int4(values: np.ndarray, steps: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    words = _columns(values, BLOCK).view("<u4")
    halves = words[:, ::2] | words[:, 1::2] << 4
    groups = BLOCK // GROUP
    pairs = np.stack([_columns(steps, groups), _columns(offsets, groups) ^ BIAS], -1)
    lines = halves.reshape(len(words), -1, 8), pairs.reshape(len(words), -1, 4).view("<u4")
    return _as_panels(np.concatenate(lines, -1).reshape(len(words), -1))


def alternate(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Takes a panel of each of two packed matrices in turn, or a panel's worth of their scales."""
    if first.ndim == 1:
        return alternate(first.reshape(-1, PANEL), second.reshape(-1, PANEL)).ravel()
    return np.stack([first, second], 1).reshape(-1, *first.shape[1:])


def _columns(matrix: np.ndarray, multiple: int) -> np.ndarray:
    """Returns the bytes of a matrix's transpose, padded to whole panels and a `multiple` of K."""
    k, n = matrix.shape
    columns = np.zeros((n + -n % PANEL, k + -k % multiple), np.uint8)
    copy(columns[:n, :k], matrix.view(np.uint8).T)
    return columns


def _as_panels(columns: np.ndarray) -> np.ndarray:
    words = columns.view("<i4")
    return np.ascontiguousarray(words.reshape(-1, PANEL, words.shape[1]).swapaxes(1, 2))
