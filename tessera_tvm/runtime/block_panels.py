"""Lays out a (K, N) matrix that is quantized in blocks, in panels of `WIDTH` columns.

| Array   | Shape                             | Holds                                          |
|---------|-----------------------------------|------------------------------------------------|
| `words` | (panels, K / per word, `WIDTH`)   | Consecutive values of a column, lowest first   |
| `grids` | (panels, blocks, 2, `WIDTH`)      | The scale and the zero point of each block     |
"""

import numpy as np

from tessera_tvm.runtime.weight_ops import Pack

WIDTH = 64
WORD_BITS = 32


def pack_words(bits: int, length: int, lowest: int, values: np.ndarray) -> np.ndarray:
    """Stores each value less `lowest`. Zeros pad K to `length`."""
    columns = np.zeros((values.shape[1], length), np.uint8)
    columns[:, : len(values)] = values.T.view(np.uint8) - np.uint8(lowest % 256)
    per_byte = 8 // bits
    packed = columns[:, ::per_byte].copy()
    for n in range(1, per_byte):
        packed |= columns[:, n::per_byte] << n * bits
    return Pack(WIDTH)(packed.view("<u4").T)


def pack_grids(lowest: int, scales: np.ndarray, zeros: np.ndarray) -> np.ndarray:
    zeros = np.broadcast_to(zeros.astype(np.float32) - lowest, scales.shape)
    return np.stack([Pack(WIDTH)(x) for x in (scales.astype(np.float32), zeros)], 2)


def dequantize_blocks(k: int, n: int, words: np.ndarray, grids: np.ndarray) -> np.ndarray:
    """Returns the matrix in float32. `k` is a whole number of blocks."""
    (panels, blocks), bits = grids.shape[:2], WORD_BITS * words.shape[1] // k
    shifts = np.arange(0, WORD_BITS, bits, dtype=np.uint32)[:, None]
    values = (words[:, :, None] >> shifts & (1 << bits) - 1).reshape(panels, blocks, -1, WIDTH)
    weights = (values.astype(np.float32) - grids[:, :, 1:]) * grids[:, :, :1]
    return weights.reshape(panels, k, WIDTH).swapaxes(0, 1).reshape(k, -1)[:, :n]
