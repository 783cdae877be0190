"""Sizes that change between calls, or that depend on data."""

import pytest
import torch
import torch.nn.functional as F
from torch import tensor
from torch.export import Dim

import tessera_tvm as tessera
from tessera_tvm.errors import LaunchError
from tests.frontends.torch.kit import check, noise


def test_ranges_and_agreement_are_refused_by_name():
    def model(x, y):
        return x[:, -1], (x + y).reshape(-1, 2) / x.shape[1]

    even = {1: 2 * Dim("half", min=2, max=16)}
    calls = [(noise(2, n), noise(1, n)) for n in (8, 4, 12)]
    compiled = check(model, *calls, dynamic_shapes=(even, even))
    for first, second in ((34, 34), (7, 7), (4, 6)):
        with pytest.raises(LaunchError, match="half"):
            compiled(noise(2, first), noise(1, second))


def test_sizes_of_one_work_as_examples_and_after_slicing():
    def model(x, bias):
        return x[:, 1:] - x[:, :-1] + bias, x.roll(1, 1), x.mean(0)

    calls = [(noise(*sizes), noise(1)) for sizes in ((1, 5), (3, 2), (2, 1), (0, 4))]
    check(model, *calls, dynamic_shapes={"x": {0: Dim("batch"), 1: Dim("length", min=1)}})


def test_a_wider_range_for_one_size_does_not_narrow_another():
    def model(x):
        return (x.contiguous() if x.shape[0] > 1 else x)[:, 1:] * 2

    check(model, (noise(3, 5),), (noise(1, 2),), dynamic_shapes=({0: Dim.AUTO, 1: Dim.AUTO},))


@pytest.mark.extended
def test_images_of_any_size():
    def model(x):
        pooled = F.max_pool2d(x, 3, 2, 1), F.max_pool1d(x[0], 2)
        paired = F.cosine_similarity(x, x + 1), x.take_along_dim(x[:, :1].argmax(2, True), 2)
        return pooled, paired, F.interpolate(x, scale_factor=1.5, mode="bilinear")

    calls = [(noise(1, 2, *sizes),) for sizes in ((8, 9), (11, 6))]
    check(model, *calls, dynamic_shapes=({2: Dim.DYNAMIC, 3: Dim.DYNAMIC},), rtol=1e-4, atol=1e-5)


def test_numbers_from_arguments_and_from_tensors():
    def model(x, n, k):
        return x[:n] * n, x[k.item()], torch.arange(k.item()), x[x > k].sum(), int(x.shape[0])

    x = noise(4, 2)
    check(model, (x, 2, tensor(1)), (x, 3, tensor(3)), dynamic_shapes={"n": Dim.DYNAMIC})


@pytest.mark.parametrize(
    ("model", "rows", "message"),
    [
        (lambda x: x.argmax(0), 0, "elements to choose from"),
        (lambda x: x.squeeze(), 1, "squeeze keeps an axis"),
    ],
)
def test_a_size_that_export_did_not_foresee_is_an_error(model, rows, message):
    compiled = check(model, (noise(3, 2),), dynamic_shapes=({0: Dim("rows")},))
    with pytest.raises(tessera.errors.RuntimeError, match=message) as caught:
        compiled(noise(rows, 2))
    assert caught.value.location.file == __file__
