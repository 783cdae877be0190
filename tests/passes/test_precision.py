import pytest
import torch
from torch.nn import functional as F

import tessera_tvm as tessera


@pytest.mark.parametrize(
    ("precision", "dtype"), [("fp16", torch.float16), ("bf16", torch.bfloat16)]
)
@pytest.mark.parametrize(
    "options", [{}, {"opt_level": 0}, {"target": "cuda", "emulate": True}], ids=str
)
def test_only_the_operands_are_rounded(precision, dtype, options):
    def products(a, b, image, filters):
        return (
            a @ b,
            a[:1] @ b,
            F.conv2d(image, filters, padding=1),
            F.conv2d(image, filters[..., :1, :1]),
        )

    torch.manual_seed(0)
    shapes = (9, 64), (64, 20), (1, 8, 5, 5), (12, 8, 3, 3)
    inputs = tuple(100 + 50 * torch.rand(shape) for shape in shapes)  # sums overflow float16
    model = tessera.compile(products, inputs, precision=precision, **options)
    expected = products(*(x.to(dtype).float() for x in inputs))
    torch.testing.assert_close(model(*inputs), expected, rtol=2e-6, atol=0)
    assert not torch.allclose(expected[0], products(*inputs)[0], rtol=2e-6)
