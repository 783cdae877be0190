"""A slice of PyTorch's own operator samples."""

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db

import tessera_tvm as tessera

NAMES = ["addmm", "amax", "cumprod", "index_add", "roll", "tril", "nn.functional.avg_pool2d"]


@pytest.mark.parametrize("name", NAMES)
def test_samples_match_eager(name):
    (op,) = (op for op in op_db if op.full_name == name)
    samples = list(op.sample_inputs("cpu", torch.float32))[:3]

    def model(*inputs):
        return [op.op(x, *s.args, **s.kwargs) for x, s in zip(inputs, samples, strict=True)]

    inputs = tuple(sample.input for sample in samples)
    actual = tessera.compile(model, inputs)(*inputs)
    torch.testing.assert_close(actual, model(*inputs), rtol=1e-4, atol=1e-4)
