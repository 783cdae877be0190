import dataclasses
import re

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from tvm.relax import const
from tvm.relax import op as R

import tessera_tvm as tessera
from tessera_tvm.base.target import resolve
from tests.relax_kit import module_of, noise, run


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5 * np.abs(expected).max())


def test_matmul_at_sizes_that_do_not_divide_the_tile(target):
    sizes = [(1, 67, 1003), (7, 3, 2), (197, 50, 131), (13, 1, 17), (49, 64, 64)]
    inputs = [noise(m, k) for m, k, _ in sizes]
    weights = [noise(k, n) for _, k, n in sizes]

    def layers(*xs):
        pairs = zip(xs, weights, strict=True)
        return tuple(R.nn.relu(R.matmul(x, const(w)) + const(w[0])) for x, w in pairs)

    model = tessera.compile(module_of(layers, *inputs), target=target)
    assert str(model.inspect("schedule")).count("# plan: matmul") == len(sizes)
    for result, x, w in zip(model(*inputs), inputs, weights, strict=True):
        close(result, np.maximum(x @ w + w[0], 0))


def test_a_matmul_with_a_long_k_takes_several_passes(target):
    x, w = noise(31, 1001), noise(1001, 150)
    small = dataclasses.replace(target, l2_bytes=32 << 10)
    model = tessera.compile(module_of(lambda x: R.matmul(x, const(w)), x), target=small)
    assert "passes=1," not in model.inspect("schedule")
    close(model(x), x @ w)


@pytest.mark.parametrize(
    ("l2_bytes", "k"), [(2 << 20, 701), pytest.param(1 << 20, 3000, marks=pytest.mark.extended)]
)
def test_few_rows_load_the_weights_in_streams_and_keep_their_bits(l2_bytes, k):
    target = resolve("cpu", 2).without_amx()
    target = dataclasses.replace(target, vector_bytes=64, registers=32, l2_bytes=l2_bytes)
    weights, x = noise(k, 250), noise(100, k)
    module = module_of(lambda x: R.nn.relu(R.matmul(x, const(weights))), (("m", k), "float32"))
    model = tessera.compile(module, target=target)
    assert f"streams={l2_bytes >> 18}" in model.inspect("schedule")
    whole = model(x)
    np.testing.assert_allclose(whole, np.maximum(x.astype("f8") @ weights, 0), 1e-5, 1e-3)
    for rows in range(31):
        np.testing.assert_array_equal(model(x[:rows]), whole[:rows])


def test_batches_broadcast_and_vectors_multiply(target):
    inputs = noise(2, 1, 9, 20), noise(3, 20, 33), noise(20)

    def products(a, b, v):
        return R.matmul(a, b), R.matmul(a, v), R.matmul(v, b), R.matmul(v, v)

    a, b, v = inputs
    expected = a @ b, a @ v, v @ b, v @ v
    for result, reference in zip(run(products, *inputs, target=target), expected, strict=True):
        close(result, reference)


def test_one_build_serves_every_size(target):
    w = noise(24, 40)

    def products(x, a, b):
        return R.matmul(x, const(w)), R.matmul(a, b)

    specs = [(shape, "float32") for shape in (("b", "m", 24), ("b", "m", "k"), ("b", "k", "n"))]
    model = tessera.compile(module_of(products, *specs), target=target)
    for batch, m, k, n in [
        (1, 1, 1, 1),
        (1, 7, 5, 3),
        (3, 13, 9, 70),
        (2, 400, 8, 16),
        (2, 3, 0, 4),
    ]:
        x, a, b = noise(batch, m, 24), noise(batch, m, k), noise(batch, k, n)
        shared, batched = model(x, a, b)
        close(shared, x @ w)
        close(batched, a @ b)
    assert model(noise(0, 2, 24), noise(0, 2, 3), noise(0, 3, 4))[1].shape == (0, 2, 4)


CONVOLUTIONS = [
    ((2, 3, 17, 15), (20, 3, 7, 7), {"stride": 2, "padding": 3}),
    ((1, 12, 9, 9), (35, 12, 1, 1), {}),
    ((1, 12, 9, 9), (8, 12, 1, 1), {"stride": 2}),
    ((1, 12, 10, 11), (18, 4, 3, 2), {"groups": 3, "dilation": 2, "padding": 1}),
    ((2, 19, 9, 10), (19, 1, 3, 3), {"groups": 19, "padding": 1}),
    ((1, 6, 9, 10), (12, 1, 5, 5), {"groups": 6, "stride": 2, "padding": 2}),
    ((2, 5, 50), (9, 5, 3), {"stride": 2, "padding": 1}),
    ((1, 2, 5, 6, 7), (5, 2, 2, 3, 3), {"padding": 1}),
]


def convolve(x, w, stride=1, **options):
    return getattr(R.nn, f"conv{w.ndim - 2}d")(x, const(w), strides=stride, **options)


def check_convolutions(**options):
    inputs = [noise(*shape) for shape, _, _ in CONVOLUTIONS]
    layers = [(noise(*shape), settings) for _, shape, settings in CONVOLUTIONS]

    def network(*xs):
        return tuple(convolve(x, w, **o) for x, (w, o) in zip(xs, layers, strict=True))

    for result, x, (w, o) in zip(run(network, *inputs, **options), inputs, layers, strict=True):
        reference = getattr(F, f"conv{w.ndim - 2}d")(torch.tensor(x), torch.tensor(w), **o)
        close(result, reference.numpy())


def test_convolutions(target):
    check_convolutions(target=target)


@pytest.mark.parametrize("opt_level", [0, 1])
def test_unpacked_convolutions(opt_level):
    check_convolutions(opt_level=opt_level)


def test_a_convolution_with_a_long_k_and_symbolic_size(target):
    w = noise(20, 64, 3, 3)
    spec = (("n", 64, "h", "w"), "float32")
    small = dataclasses.replace(target, l2_bytes=16 << 10)
    model = tessera.compile(
        module_of(lambda x: convolve(x, w, padding=1), spec),
        target=small,
        disabled_passes=["winograd", "direct_convolutions"],
    )
    assert "passes=3," in model.inspect("schedule")
    for x in (noise(1, 64, 1, 1), noise(2, 64, 9, 5)):
        close(model(x), F.conv2d(torch.tensor(x), torch.tensor(w), padding=1).numpy())


@pytest.mark.parametrize(("dtype", "rtol"), [("float16", 1e-3), ("float64", 1e-12)])
def test_other_float_dtypes_accumulate_in_at_least_float32(dtype, rtol):
    x, w = np.abs(noise(9, 3000, dtype=dtype)), np.abs(noise(3000, 21, dtype=dtype))
    result = run(lambda x: R.matmul(x, const(w, dtype)), x)
    assert result.dtype == dtype
    np.testing.assert_allclose(result, x.astype("f8") @ w.astype("f8"), rtol=rtol)


@pytest.mark.parametrize("groups", [1, 19])
def test_results_are_stored_within_their_padding(target, groups):
    w, widths = noise(19, 19 // groups, 3, 3), [0, 1, 2, 0, 0, 3, 1, 2]

    def padded(x):
        return R.nn.pad(R.nn.relu(convolve(x, w, groups=groups)), widths, pad_value=-2.5)

    model = tessera.compile(module_of(padded, (("n", 19, "h", 9), "float32")), target=target)
    assert "relu_pad" in model.inspect("schedule")
    for x in (noise(2, 19, 8, 9), noise(1, 19, 3, 9), noise(0, 19, 4, 9)):
        y = F.conv2d(torch.tensor(x), torch.tensor(w), groups=groups).relu().numpy()
        close(model(x), np.pad(y, np.reshape(widths, (4, 2)), constant_values=-2.5))


@pytest.mark.parametrize("cpu", ["x86-64-v3", "znver4"])
def test_an_epilogue_with_a_tail_leaves_the_accumulators_in_registers(cpu):
    layer, x = torch.nn.Linear(2048, 1000), torch.randn(512, 2048)
    program = tessera.import_model(lambda x: F.gelu(layer(x)), (x,))
    assembly = str(program.lower("target", target=f"cpu:{cpu}"))
    loops = re.findall(r"^(\.LBB\w+):.*\n((?:\t.*\n)+?)\tj\w+\t\1\n", assembly, re.MULTILINE)
    hot = [body for _, body in loops if body.count("vfmadd231ps") >= 40]
    assert hot and not any(re.search(r"mm\d+, -?\d*\(%rsp\)", body) for body in hot)
