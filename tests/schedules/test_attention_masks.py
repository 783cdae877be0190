"""Masks must do to scores and values exactly what eager PyTorch's arithmetic does."""

import math

import pytest
import torch
from torch.nn import functional as F

import tessera_tvm as tessera
from tests.marks import with_slow

KEYS = 40


def _zero_nan(weights):
    return torch.where(weights.isnan(), 0, weights)


def _scores(q, k):
    return q @ k.mT / 4


FORMS = {
    "whole": lambda q, k, v, hide, bias: F.scaled_dot_product_attention(q, k, v, ~hide),
    "added": lambda q, k, v, hide, bias: (_scores(q, k) + bias).softmax(-1) @ v,
    "zeroed": lambda q, k, v, hide, bias: _zero_nan((_scores(q, k) + bias).softmax(-1)) @ v,
    "filled": lambda q, k, v, hide, bias: (
        _scores(q, k).masked_fill(hide, -math.inf).softmax(-1) @ v
    ),
    "finite fill": lambda q, k, v, hide, bias: (
        _scores(q, k).masked_fill(hide, -1e9).softmax(-1) @ v
    ),
    "added, filled": lambda q, k, v, hide, bias: (
        (_scores(q, k) + bias).masked_fill(hide.roll(-4, -1), -1e4).softmax(-1) @ v
    ),
    "filled, added": lambda q, k, v, hide, bias: (
        (_scores(q, k).masked_fill(hide.roll(-4, -1), -math.inf) + bias).softmax(-1) @ v
    ),
}
BUILDS = {
    "flash": (5, torch.float32, {}),
    "one query": (1, torch.float32, {}),
    "decomposed": (5, torch.float32, {"disabled_passes": ["attention_kernel"]}),
    "gpu": (5, torch.float32, {"target": "cuda", "emulate": True}),
    "float64": (5, torch.float64, {}),
}


def _calls(queries, dtype):
    """Yields an ordinary call, and then calls with extreme values. The last ten keys are hidden."""

    def fresh():
        random = torch.Generator().manual_seed(0)
        q, k, v = (torch.randn(1, 2, n, 16, generator=random) for n in (queries, KEYS, KEYS))
        hide = (torch.arange(KEYS) >= 30).expand(1, 1, queries, KEYS).clone()
        bias = torch.randn(hide.shape, generator=random).masked_fill(hide, -math.inf)
        return q.to(dtype), k.to(dtype), v.to(dtype), hide, bias.to(dtype)

    yield fresh()
    for value in (math.nan, math.inf):
        for key in (3, 32, KEYS - 1):
            for operands in ((1,), (2,), (1, 2)):
                call = fresh()
                for n in operands:
                    call[n][0, 0, key, 1] = value
                yield call
            call = fresh()
            call[4][..., key] = value
            yield call
    for operand in (None, 0, 2):  # a query that sees nothing
        call = fresh()
        call[3][:], call[4][:] = True, -math.inf
        if operand is not None:
            call[operand][0, 0, 0, 1] = math.nan
        yield call
    q, k, *rest = fresh()
    k[..., 0], q[..., 0] = 1e6, -1e6  # every score lies below a finite fill
    yield q * (torch.arange(16) == 0), k, *rest


@pytest.mark.parametrize("build", with_slow(BUILDS, "one query", "decomposed", "gpu", "float64"))
@pytest.mark.parametrize("form", with_slow(FORMS, "added", "filled", "added, filled"))
def test_hidden_keys_and_values_count_as_in_eager(form, build):
    attend, (queries, dtype, options) = FORMS[form], BUILDS[build]
    calls = list(_calls(queries, dtype))
    model = tessera.compile(attend, calls[0], **options)
    assert "tessera.attention(" in model.inspect("graph")
    for call in calls:
        torch.testing.assert_close(model(*call), attend(*call), equal_nan=True)
