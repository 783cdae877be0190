"""Tests how weights are placed, shared and computed, and how tensors are placed in the arena."""

import itertools
import random
import threading
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from tessera_tvm.base import config
from tessera_tvm.compiler import weight_writer
from tessera_tvm.compiler.weight_writer import writing_weights
from tessera_tvm.ir.equal_weights import EqualWeights
from tessera_tvm.ir.memory import Block, aligned
from tessera_tvm.ir.weight_layout import WeightLayout
from tessera_tvm.ir.weights import Weight
from tessera_tvm.passes.schedule import memory
from tessera_tvm.runtime import weight_ops
from tessera_tvm.runtime.weight_ops import Pack, Transpose
from tests.frontends.onnx.kit import noise
from tests.frontends.torch.kit import check


def step(make, *operands):
    result = make(*(x.array() for x in operands))
    return Weight(result.shape, result.dtype.name, make, operands)


def layout_of(*weights):
    *offsets, total = itertools.accumulate((aligned(x.nbytes) for x in weights), initial=0)
    return WeightLayout({}, dict(zip(weights, offsets, strict=True)), total)


def written(*weights):
    layout = layout_of(*weights)
    with writing_weights(layout) as wait:
        block = wait()
    return [block[start : start + x.nbytes].tobytes() for x, start in layout.stored.items()]


@pytest.fixture
def small_pieces(monkeypatch):
    """Makes small arrays take the paths of large ones, on three cores."""
    monkeypatch.setattr(config, "usable_cores", lambda: 3)
    monkeypatch.setattr(weight_ops, "_TILE_BYTES", 2000)
    for name in "_TASK_BYTES", "_PIECE_BYTES", "_SCRATCH_BYTES":
        monkeypatch.setattr(weight_writer, name, 5000)


@pytest.mark.parametrize("dtype", ["int8", "float32"])
def test_arrays_are_copied_from_any_order(small_pieces, dtype):
    array = (50 * noise(70, 3, 1, 131)).astype(dtype)
    for axes in itertools.permutations(range(4)):
        for source in array.transpose(axes), array[::-1, :, :, ::2].transpose(axes):
            weight_ops.copy(destination := np.zeros(source.shape, dtype), source)
            np.testing.assert_array_equal(destination, source)


@pytest.mark.parametrize("shape", [(100, 203), (2, 50, 64), (1, 700, 5), (9, 0), (0, 9)])
def test_panels_are_written_in_place(small_pieces, shape):
    matrix = noise(*shape)
    padded = np.pad(matrix, [*[(0, 0)] * (len(shape) - 1), (0, -shape[-1] % 16)])
    expected = padded.reshape(*shape[:-1], padded.shape[-1] // 16, 16).swapaxes(-3, -2).tobytes()
    for array in matrix, np.asfortranarray(matrix):
        panels = step(Pack(16), Weight.of(array))
        assert written(panels) == [expected] and panels.array().tobytes() == expected


def test_a_shared_step_runs_once(small_pieces):
    def negate(x):
        calls.append(x)
        return -x

    calls, arrays = [], [noise(60, 60) for _ in range(4)]
    shared = [step(negate, Weight.of(x)) for x in arrays]
    weights = [step(f, x) for f in (np.abs, Pack(16)) for x in shared]
    weights += [step(np.add, *shared[:2]), shared[3]]
    expected = [x.array().tobytes() for x in weights]
    calls.clear()
    assert written(*weights) == expected and len(calls) == 4


def test_temporaries_are_bounded(small_pieces):
    def record(x):
        assert running.acquire(blocking=False), "two large temporaries exist at once"
        result = np.sort(x)
        running.release()
        return result

    running = threading.Lock()
    written(*(step(record, Weight.of(noise(200, 200))) for _ in range(3)))


def test_errors_arrive_and_no_thread_is_left(small_pieces):
    before, broken = threading.active_count(), Weight((9000,), "float32", partial(int, "recipe"))
    with pytest.raises(ValueError, match="recipe"):
        written(Weight.of(noise(9000)), broken)
    with pytest.raises(KeyError), writing_weights(layout_of(broken)):
        raise KeyError
    assert threading.active_count() == before


def test_weights_are_equal_only_bit_for_bit():
    array, first = noise(300, 200), EqualWeights().first
    array[0, :2] = np.nan, 0
    original, transposed = Weight.of(array), step(Transpose((1, 0)), Weight.of(array.T.copy()))
    assert first(original) is first(transposed) is first(Weight.of(array.copy()))
    for place in (0, 1), (299, 198):
        other = array.copy()
        other[place] *= -1
        assert first(Weight.of(other)) is not first(original)
    assert first(Weight.of(array.view("int32"))) is not first(original)
    assert first(step(Pack(8), original)) is first(step(Pack(8), transposed))
    assert first(step(np.abs, original)) is not first(step(np.negative, original))
    assert first(step(lambda x: x + 1, original)) is not first(step(lambda x: x + 2, original))


def test_equal_layers_and_equal_state_are_stored_once():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(*(nn.Linear(128, 128) for _ in range(3)))
            self.layers[2].weight.data.copy_(self.layers[0].weight)
            self.a, self.b = nn.Buffer(torch.zeros(2, 128)), nn.Buffer(torch.zeros(2, 128))

        def forward(self, x):
            return self.a.add_(self.layers(x)) * self.b.add_(x)

    artifact = check(Net(), *[(torch.randn(2, 128),)] * 2)._artifact
    assert artifact.weights.nbytes // (128 * 128 * 4) == 2
    assert artifact.state[0] is artifact.state[1] and not artifact.state[0].any()


@pytest.mark.parametrize("largest", [1000, 1 << 25])
def test_live_tensors_never_overlap(largest):
    choose = random.Random(0).choice
    sizes = [0, 64, 100, largest, largest // 3]
    blocks = [Block(choose(sizes), n, n + choose([0, 1, 2, 5, 50])) for n in range(300)]
    offsets, arena = memory._offsets(blocks)
    placed = [(start, start + x.size, x) for start, x in zip(offsets, blocks, strict=True)]
    for (start, end, a), (other_start, other_end, b) in itertools.combinations(placed, 2):
        assert a.last < b.first or min(end, other_end) <= max(start, other_start)
    peak = max(sum(aligned(x.size) for x in blocks if x.first <= n <= x.last) for n in range(300))
    assert max(end for _, end, _ in placed) <= arena <= 1.5 * peak
