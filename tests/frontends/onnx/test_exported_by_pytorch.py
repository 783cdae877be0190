"""Files from PyTorch's exporter in which ranks and sizes are hard to follow."""

import io

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import tessera_tvm as tessera
from tessera_tvm import session
from tessera_tvm.errors import TesseraError
from tests.frontends.onnx.kit import compare, i64, noise

pytestmark = pytest.mark.filterwarnings("ignore")


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def exported(function, feed, free):
    file, inputs = io.BytesIO(), tuple(map(torch.from_numpy, feed.values()))
    options = {"input_names": list(feed), "dynamic_axes": free, "dynamo": False}
    torch.onnx.export(Calls(function), inputs, file, **options)
    return onnx.load_from_string(file.getvalue())


@pytest.mark.extended
def test_repeat_interleave():
    def model(x, counts):
        return x.repeat_interleave(counts, 0) + 1, x.repeat_interleave(3, 1)

    feeds = [{"x": noise(len(n), 2), "counts": i64(n)} for n in ([1, 3, 2], [2, 0, 1, 4])]
    compare(exported(model, feeds[0], {"x": [0], "counts": [0]}), *feeds)


@pytest.mark.parametrize("mode", ["sum", pytest.param("mean", marks=pytest.mark.extended)])
def test_embedding_bag(mode):
    feeds = [{"ids": i64(range(n)), "starts": i64(x)} for n, x in ((6, [0, 2]), (9, [0, 1, 5]))]
    compare(
        exported(nn.EmbeddingBag(9, 4, mode=mode), feeds[0], {"ids": [0], "starts": [0]}), *feeds
    )


def test_a_squeeze_whose_rank_depends_on_the_input():
    feeds = [{"x": noise(*shape)} for shape in ((1, 3), (2, 3))]
    compare(exported(lambda x: x.squeeze(0).relu().sum(0).sum(), feeds[0], {"x": [0]}), *feeds)
    model = exported(lambda x: x.squeeze(0).relu(), feeds[0], {"x": [0]})
    runner = session.InferenceSession(model.SerializeToString())
    for feed in feeds:
        expected = torch.from_numpy(feed["x"]).squeeze(0).relu()
        np.testing.assert_array_equal(runner.run(None, feed)[0], expected, strict=True)
    compiled = tessera.compile(model)
    assert compiled(**feeds[0]).shape == (3,)
    with pytest.raises(TesseraError, match="another rank"):
        compiled(**feeds[1])


def test_two_squeezes():
    def squeezed(x):
        return x.squeeze(0).squeeze(0) * 2

    x = noise(1, 1, 4)  # the file declares the rank that this gives
    model = exported(squeezed, {"x": x}, {"x": [0, 1]})
    np.testing.assert_array_equal(tessera.compile(model)(x), squeezed(torch.tensor(x)), strict=True)
    runner = session.InferenceSession(model.SerializeToString())
    for x in noise(2, 1, 4), noise(1, 5, 4), noise(1, 1, 4):
        expected = squeezed(torch.tensor(x))
        np.testing.assert_array_equal(runner.run(None, {"x": x})[0], expected, strict=True)
