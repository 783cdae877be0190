import re

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from tvm.relax import op as R

import tessera_tvm as tessera
from tests.relax_kit import fired, module_of, noise, run


def test_every_choice_of_axes(target):
    x = noise(5, 7, 3, 67)
    x[1, 2, 0, 66] = np.nan
    cases = [("sum", (3,)), ("mean", (0, 2)), ("max", (1, 3)), ("min", (0,)), ("prod", (2,))]
    cases += [("max", (0, 1, 2, 3)), ("mean", (2, 3))]
    results = run(lambda x: tuple(getattr(R, op)(x, axes) for op, axes in cases), x, target=target)
    for result, (op, axes) in zip(results, cases, strict=True):
        np.testing.assert_allclose(result, getattr(np, op)(x, axes), rtol=1e-4, atol=1e-5)


def test_long_sums_stay_accurate():
    x = np.full((1 << 20, 3), 0.1, "f4")
    columns, total = run(lambda x: (R.sum(x, 0), R.mean(x)), x)
    np.testing.assert_allclose(columns, 0.1 * (1 << 20), rtol=1e-6)
    np.testing.assert_allclose(total, 0.1, rtol=1e-6)


def test_an_empty_symbolic_axis_gives_the_identity():
    spec = (("n", "m"), "float32")
    model = tessera.compile(module_of(lambda x: (R.sum(x, 0), R.prod(x, 0), R.sum(x, 1)), spec))
    for x in (noise(9, 21), noise(0, 21), noise(3, 0)):
        for result, reference in zip(model(x), (x.sum(0), x.prod(0), x.sum(1)), strict=True):
            np.testing.assert_allclose(result, reference, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_pooling(layout):
    x = noise(2, 19, 11, 12)
    x[0, 3, 4, 5] = np.nan
    order = ["NCHW".index(name) for name in layout]

    def pools(x):
        largest = R.nn.max_pool2d(x, 3, 2, 1, layout=layout)
        return largest, R.nn.avg_pool2d(x, 3, 2, 1, count_include_pad=True, layout=layout)

    for result, pool in zip(
        run(pools, x.transpose(order)), (F.max_pool2d, F.avg_pool2d), strict=True
    ):
        expected = pool(torch.tensor(x), 3, 2, 1).permute(order)
        np.testing.assert_allclose(result, expected, rtol=1e-5, atol=1e-6)


def rows(x, gamma):
    return (
        R.nn.softmax(x + x),
        R.nn.log_softmax(x),
        R.nn.softmax(x, 0),
        R.nn.layer_norm(x, gamma, gamma, -1),
        R.nn.rms_norm(x, gamma, -1, 1e-5) + x,
    )


def check_rows(model, length):
    x, gamma = torch.tensor(noise(6, length)) * 3 + 20, torch.tensor(noise(length))
    x[1, 0], x[2], x[3, -1] = -np.inf, -np.inf, np.nan
    expected = (
        (x + x).softmax(-1),
        x.log_softmax(-1),
        x.softmax(0),
        F.layer_norm(x, (length,), gamma, gamma),
        F.rms_norm(x, (length,), gamma, 1e-5) + x,
    )
    torch.testing.assert_close(model(x, gamma), expected, rtol=1e-4, atol=2e-5, equal_nan=True)


@pytest.mark.parametrize("length", [197, 50_257])
def test_softmax_and_norms(target, length):
    check_rows(
        tessera.compile(module_of(rows, noise(6, length), noise(length)), target=target), length
    )


@pytest.mark.parametrize("opt_level", [0, 2])
def test_softmax_and_norms_of_symbolic_length(opt_level):
    module = module_of(rows, (("n", "m"), "float32"), (("m",), "float32"))
    model = tessera.compile(module, opt_level=opt_level)
    for length in (2, 8, 133):
        check_rows(model, length)


def test_one_long_reduction_is_shared_between_threads():
    x = noise(701, 3, 100) + 1

    def totals(x):
        return R.sum(x), R.mean(x), R.max(x)

    assert fired(module_of(totals, x), target="cuda")["split_long_reduction"] == 3
    np.testing.assert_allclose(
        run(totals, x), [x.sum(dtype="f8"), x.mean(dtype="f8"), x.max()], 1e-6
    )


def test_few_results_are_cut_into_the_same_pieces_for_any_threads():
    x = noise(9001, 35)
    module = module_of(lambda x: (R.sum(x), R.sum(x, 0)), x)
    alone, shared = (tessera.compile(module, threads=n) for n in (1, 32))
    assert re.findall(r"T.parallel\((\d+)\)", str(shared.inspect("tile"))) == ["32", "32"]
    for a, b, exact in zip(alone(x), shared(x), (x.sum(dtype="f8"), x.sum(0, "f8")), strict=True):
        np.testing.assert_array_equal(a, b)
        np.testing.assert_allclose(a, exact, 1e-6, 1e-4)


def test_a_transposed_operand_is_reduced_as_it_is_stored():
    def model(x):
        return R.sum(R.permute_dims(x, (2, 0, 1)), 1)

    x = noise(5, 7, 9)
    assert fired(module_of(model, x))["reduce_before_transpose"] == 1
    np.testing.assert_allclose(run(model, x), x.sum(0).T, 1e-5, 1e-6)
