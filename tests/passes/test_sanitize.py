"""Users' own Relax modules, which TVM alone would refuse or compute wrongly."""

import numpy as np
import pytest
import torch
from tvm.relax import const
from tvm.relax import op as R

import tessera_tvm as tessera
from tests.relax_kit import fired, module_of, noise, run

NAN = np.nan


def check(function, expected, *inputs):
    for result, reference in zip(run(function, *inputs), expected, strict=True):
        np.testing.assert_array_equal(result, reference, strict=True)


def test_bools_keep_their_meaning():
    a, b = np.array([[0, 0, 1, 1], [0, 0, 0, 0]], bool), np.array([[0, 1, 0, 1]] * 2, bool)

    def model(a, b):
        product = R.matmul(a, R.permute_dims(b))
        return a + b, a * b, R.less(a, b), R.max(a, 1), R.min(b, 0), R.argmax(a, 1), product

    check(model, (a + b, a * b, a < b, a.max(1), b.min(0), a.argmax(1), a @ b.T), a, b)
    rules = fired(module_of(model, a, b))
    assert all(rules[f"bool_{name}"] for name in ("arithmetic", "order", "reduction", "as_integer"))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_nan_in_extrema_and_sorts(dtype):
    x = np.array([[1, NAN, 3, NAN, -2], [4, 4, -np.inf, 0, 9]], dtype)
    order, downwards = (
        torch.tensor(x).argsort(dim=1, stable=True, descending=d).numpy() for d in (False, True)
    )

    def model(x):
        top = R.topk(x, 2, dtype="int64")
        sorts = R.sort(x), R.argsort(x), R.argsort(x, descending=True, dtype="int64"), top[1]
        return R.max(x, 1), R.min(x, 1), R.argmax(x, 1), R.argmin(x), R.clip(x, 0, 2), *sorts

    extrema = x.max(1), x.min(1), x.argmax(1), x.argmin(), x.clip(0, 2)
    check(model, (*extrema, np.sort(x), order.astype("i4"), downwards, downwards[:, :2]), x)


def test_cumulative_sums_and_wide_accumulators():
    x, halves = np.uint8([[250, 9, 130], [1, 2, 3]]), np.ones(4096, "f2")

    def model(x, halves):
        sums = R.cumsum(x, 1, "int64"), R.cumsum(x), R.cumprod(x, 1, "int32", exclusive=True)
        return *sums, R.sum(halves), R.cumsum(halves), R.variance(halves + halves)

    sums = x.cumsum(1, "i8"), x.cumsum(dtype="u1"), np.int32([[1, 250, 2250], [1, 1, 2]])
    check(
        model,
        (*sums, np.float16(4096), halves.cumsum(dtype="f4").astype("f2"), np.float16(0)),
        x,
        halves,
    )


@pytest.mark.parametrize("dtype", ["int16", "int32", "int64"])
def test_indices_of_any_width_are_checked(dtype):
    x, good, bad = (
        noise(3, 200),
        np.array([[199], [0], [130]], dtype),
        np.array([[0], [200], [1]], dtype),
    )
    rows, scattered = np.arange(3)[:, None], x.copy()
    scattered[rows, good] = 7
    sevens = const(np.full((3, 1), 7, "f4"))
    cases = [
        (lambda x, i: R.take(x, i, 1), x[:, good]),
        (lambda x, i: R.gather_elements(x, i, 1), x[rows, good]),
        (lambda x, i: R.scatter_elements(x, i, sevens, 1), scattered),
        (lambda x, i: R.index_tensor(R.permute_dims(x), [i]), x.T[good]),
    ]
    for function, expected in cases:
        model = tessera.compile(module_of(function, x, good))
        with pytest.raises(tessera.errors.RuntimeError, match=r"E_ILLEGAL_ADDRESS.*index 200"):
            model(x, bad)
        np.testing.assert_array_equal(model(x, good), expected)


def test_nd_gathers_and_scatters_are_checked():
    x, good = noise(3, 4, 2), np.array([[2, -1], [0, 1]])
    added = x.copy()
    added[good[:, 0], good[:, 1]] *= 2

    def model(x, i):
        picked = R.gather_nd(x, i)
        return picked, R.scatter_nd(x, i, picked, "add")

    check(model, (x[good[:, 0], good[:, 1]], added), x, good)
    with pytest.raises(tessera.errors.RuntimeError, match="E_ILLEGAL_ADDRESS"):
        run(model, x, good * 10**9)


def test_dividing_an_integer_by_zero_is_an_error_unless_guards_are_off():
    a, zeros = np.arange(5), np.zeros(5, "i8")
    with pytest.raises(tessera.errors.RuntimeError, match="E_DIVISION_BY_ZERO"):
        run(R.floor_mod, a, zeros)
    assert run(R.floor_mod, a, zeros, guards=False).shape == (5,)


def test_a_bool_beside_a_number_counts_as_zero_or_one():
    x, mask = np.float32([0.5, -2, 1]), np.array([True, False, True])

    def model(x, mask):
        return x + mask, mask * x - x * mask, R.less(mask, x), R.where(mask, mask, x)

    check(model, (x + mask, x * 0, mask < x, np.where(mask, mask, x)), x, mask)


@pytest.mark.parametrize(
    ("function", "shapes", "good", "bad"),
    [
        (R.matmul, [(6, "n"), ("m", 4)], [(6, 2), (2, 4)], [(6, 5), (2, 4)]),
        (lambda x: R.reshape(x, (4, 5)), [("n", 2)], [(10, 2)], [(6, 2)]),
        (lambda x: R.sum(R.nn.max_pool1d(x, 5)), [(1, 1, "n")], [(1, 1, 6)], [(1, 1, 3)]),
    ],
)
def test_sizes_that_relax_assumes_are_checked(function, shapes, good, bad):
    model = tessera.compile(module_of(function, *((shape, "float32") for shape in shapes)))
    assert np.isfinite(model(*(noise(*shape) for shape in good))).all()
    with pytest.raises(tessera.errors.RuntimeError, match="E_SHAPE_MISMATCH"):
        model(*(noise(*shape) for shape in bad))


def test_a_partial_window_keeps_nan_and_an_integer_mean_does_not_wrap():
    x, small = noise(1, 1, 6, 6), np.full(200, 100, "i1")
    x[0, 0, 2, 2] = NAN
    pooled = torch.nn.functional.max_pool2d(torch.tensor(x), 3, 2, ceil_mode=True).numpy()

    def model(x, small):
        return R.nn.max_pool2d(x, 3, 2, ceil_mode=True), R.mean(small)

    check(model, (pooled, np.int8(100)), x, small)
