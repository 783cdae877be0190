"""Matmuls, convolutions and pooling that run on the 8-bit values of quantized tensors."""

import itertools

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from tvm.relax import const
from tvm.relax import op as R

import tessera_tvm as tessera
from tests.relax_kit import fired, module_of

RANDOM = np.random.default_rng(0)


def quantized(dtype, *shape):
    return RANDOM.integers(256, size=shape).astype("u1").view(dtype)


def centred(x, zero, dtype="int32"):
    x, zero = (const(v, v.dtype.name) if isinstance(v, np.ndarray) else v for v in (x, zero))
    return R.astype(x, dtype) - R.astype(zero, dtype)


@pytest.mark.parametrize("options", [{}, {"target": "cuda", "emulate": True}], ids=str)
@pytest.mark.parametrize(("left", "right"), list(itertools.product(["uint8", "int8"], repeat=2)))
def test_integer_gemms_are_exact(left, right, options):
    a, rows, image, zero = (
        quantized(left, 2, 9, 1031),
        quantized(left, 9, 1),
        quantized(left, 2, 7, 6, 5),
        quantized(left),
    )
    b, columns = quantized(right, 1031, 21), quantized(right, 21)
    filters, channels = quantized(right, 10, 7, 3, 3), quantized(right, 10, 1, 1, 1)

    def gemms(a, rows, image, zero):
        convolved = R.nn.conv2d(centred(image, zero), centred(filters, channels), padding=(1, 2))
        return R.matmul(centred(a, rows), centred(b, columns)), convolved

    module = module_of(gemms, a, rows, image, zero)
    assert fired(module)["recognize_integer_product"] == 2
    dense, convolved = tessera.compile(module, **options)(a, rows, image, zero)
    np.testing.assert_array_equal(dense, (a.astype("i8") - rows) @ (b.astype("i8") - columns))
    wide = (torch.tensor(x.astype("f8") - z) for x, z in ((image, zero), (filters, channels)))
    np.testing.assert_array_equal(convolved, F.conv2d(*wide, padding=(1, 2)))


@pytest.mark.parametrize(("scale_shape", "count"), [((12, 1), 1), ((40,), 0)])
def test_dequantized_operands(scale_shape, count):
    """A scale that varies along K cannot be factored out of the sum."""
    a, b, zero = quantized("uint8", 5, 40), quantized("int8", 12, 40), np.array(7, "u1")
    scale = RANDOM.random(scale_shape, np.float32)

    def gemm(a):
        weights = R.astype(const(b, "int8"), "float32") * const(scale)
        return R.matmul(centred(a, zero, "float32") * const(0.5), R.permute_dims(weights))

    assert fired(module_of(gemm, a))["recognize_integer_product"] == count
    expected = (a - 7.0) * 0.5 @ (b * scale.astype("f8")).T
    np.testing.assert_allclose(
        tessera.compile(module_of(gemm, a))(a), expected, rtol=1e-6, atol=0.05
    )


@pytest.mark.parametrize(("scale", "count"), [(0.5, 1), (-0.5, 0)])
def test_max_pool_on_quantized_values(scale, count):
    x, zero = quantized("int8", 1, 5, 7, 7), np.array(9, "i1")

    def pool(x):
        return R.nn.max_pool2d(centred(x, zero, "float32") * const(scale), 3, 2, 1)

    assert fired(module_of(pool, x))["pool_codes"] == count
    expected = F.max_pool2d((torch.tensor(x).float() - 9) * scale, 3, 2, 1)
    np.testing.assert_array_equal(tessera.compile(module_of(pool, x))(x), expected)
