"""Weights that are quantized in blocks stay packed, and give ONNX Runtime's results."""

import ml_dtypes
import numpy as np
import pytest

import tessera_tvm as tessera
from tests.frontends.onnx.kit import compare, integers, model_of, noise


def layer(k, n, block, bits=4, zeros=None, rows=(1, 3, 4, 23), dtype=np.float32, level=0):
    """Returns a `MatMulNBits` with a bias, and a feed for each number of rows."""
    blocks = -(-k // block)
    constants = {
        "w": integers(n, blocks, block * bits // 8),
        "s": (noise(n * blocks) / 2**bits / k**0.5).astype(dtype),
        "b": noise(n, dtype=dtype),
    }
    if zeros == "packed":
        constants["z"] = integers(n * -(-blocks * bits // 8))
    elif zeros == "float":
        constants["z"] = (noise(n, blocks) + 2 ** (bits - 1)).astype(dtype)
    options = f"K={k}, N={n}, bits={bits}, block_size={block}, accuracy_level={level}"
    given = "z" if zeros else '""'
    node = f'y = com.microsoft.MatMulNBits<{options}>(x, w, s, {given}, "", b)'
    feeds = [{"x": noise(1, m, k, dtype=dtype)} for m in rows]
    return model_of(node, *feeds, **constants), feeds


def is_packed(model):
    return "block_matmul" in str(model.inspect("schedule"))


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("k", "n", "block", "bits", "zeros"),
    [
        (200, 150, 32, 4, "packed"),
        slow(256, 128, 128, 4, None),
        slow(40, 6, 16, 4, "float"),
        slow(100, 70, 256, 4, "packed"),
        slow(96, 65, 32, 8, "packed"),
        slow(96, 65, 64, 8, None),
        slow(80, 64, 16, 2, None),
    ],
)
def test_matmul_n_bits_keeps_its_bits(k, n, block, bits, zeros):
    model, feeds = layer(k, n, block, bits, zeros, rows=(1, 3, 4, 23, 401))
    compiled = compare(model, *feeds)
    padded = -(-k // block) * block * -(-n // 64) * 64
    assert is_packed(compiled)
    assert compiled._artifact.weights.nbytes <= padded * (bits / 8 + 8 / block) + 4 * n + 256
    assert compiled(np.zeros((1, 0, k), np.float32)).shape == (1, 0, n)


@pytest.mark.slow
@pytest.mark.parametrize("rows", [1, 2, 5, 9])
def test_a_fixed_number_of_rows(rows):
    model, feeds = layer(64, 70, 32, zeros="packed", rows=[rows])
    assert is_packed(compare(model, *feeds))


@pytest.mark.slow
def test_float16():
    model, feeds = layer(64, 70, 32, zeros="packed", dtype=np.float16)
    assert is_packed(compare(model, *feeds, tolerance=5e-3))


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"target": "cpu:x86-64-v2"},
        {"threads": 2},
        {"disabled_passes": ["block_matmul_kernel"]},
        {"precision": "int4-weights"},
        {"opt_level": 0},
    ],
    ids=str,
)
def test_other_options_give_the_same_results(options):
    model, feeds = layer(200, 150, 32, zeros="packed")
    usual, other = compare(model, *feeds), tessera.compile(model, **options)
    for feed in feeds:
        np.testing.assert_allclose(other(**feed), usual(**feed), rtol=0, atol=5e-6)


@pytest.mark.slow
def test_another_precision_applies_to_the_dequantized_weights():
    model, feeds = layer(64, 70, 32, rows=[4])
    exact = compare(model, *feeds)(**feeds[0])
    narrow = tessera.compile(model, precision="int8-weights")
    assert not is_packed(narrow)
    assert 1e-4 < np.abs(narrow(**feeds[0]) - exact).max() < 2e-2
    assert tessera.triage(model, precision="int8-weights").ok


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, slow(ml_dtypes.uint4), slow(np.int8)])
def test_a_matmul_of_blocks_that_are_dequantized(dtype):
    limits, feed = ml_dtypes.iinfo(dtype), {"x": noise(2, 72)}
    w, z = (integers(k, 20, dtype=np.int8, low=limits.min, high=limits.max) for k in (72, 3))
    model = model_of(
        "d = DequantizeLinear<axis=0, block_size=32>(w, s, z)  y = MatMul(x, d)",
        feed,
        w=w.astype(dtype),
        z=z.astype(dtype),
        s=noise(3, 20) / 2**limits.bits,
    )
    assert is_packed(compare(model, feed))
