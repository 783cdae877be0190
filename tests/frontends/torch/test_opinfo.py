"""A slice of PyTorch's own operator samples."""

import random

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

from tests.frontends.torch.kit import check

NAMES = {
    torch.float32: """addmm amax cumprod histc index_add linalg.cholesky linalg.lu linalg.solve
        nn.functional.embedding_bag nn.functional.conv_transpose1d searchsorted segment_reduce
        special.legendre_polynomial_p take_along_dim""",
    torch.int64: "div.floor_rounding lcm nn.functional.avg_pool1d roll scatter_reduce.mean",
    torch.bool: "argwhere index_put masked_scatter tril",
}
OPERATORS = {op.full_name: op for op in op_db}
OPERATORS["segment_reduce"] = OPERATORS["_segment_reduce.lengths"]


@pytest.mark.parametrize(
    ("name", "dtype"), [(name, dtype) for dtype, names in NAMES.items() for name in names.split()]
)
def test_samples_match_eager(name, dtype):
    op = OPERATORS[name]
    samples = list(op.sample_inputs("cpu", dtype))
    random.Random(0).shuffle(samples)
    leaves, tree = pytree.tree_flatten([((s.input, *s.args), s.kwargs) for s in samples[:3]])

    def model(*tensors):
        given = iter(tensors)
        calls = tree.unflatten([next(given) if torch.is_tensor(x) else x for x in leaves])
        return [op.op(*args, **kwargs) for args, kwargs in calls]

    check(model, tuple(filter(torch.is_tensor, leaves)), rtol=1e-3, atol=1e-4)
