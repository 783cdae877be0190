"""Seeded random graphs of awkward sizes, mixed dtypes, NaN and infinity, against eager PyTorch.

Values stay small integers and halves, so that rounding cannot flip a comparison.
TESSERA_TEST_GRAPHS sets how many graphs are tried.
"""

import math
import os
import random

import pytest
import torch
from torch.nn import functional as F

import tessera_tvm as tessera
from tests.marks import with_slow

SIZES = (1, 2, 3, 7, 16, 17, 33)
DTYPES = (torch.float32, torch.float32, torch.float64, torch.int64, torch.int32, torch.bool)

STEPS = [
    lambda a, b, n: a + b,
    lambda a, b, n: a * b,
    lambda a, b, n: torch.maximum(a, b),
    lambda a, b, n: torch.where(a > b, a, b * 0.5),
    lambda a, b, n: a != b,
    lambda a, b, n: n - a,
    lambda a, b, n: a // (n + 2) + a % -3,
    lambda a, b, n: a.relu().clamp(max=n),
    lambda a, b, n: a.sum(n % a.ndim, keepdim=n > 2),
    lambda a, b, n: a.amax(n % a.ndim, keepdim=True),
    lambda a, b, n: a.argmin(n % a.ndim, keepdim=True),
    lambda a, b, n: a.cumsum(n % a.ndim),
    lambda a, b, n: a.sort(n % a.ndim).values,
    lambda a, b, n: a.transpose(n % a.ndim, -1),
    lambda a, b, n: a.flip(n % a.ndim),
    lambda a, b, n: a[..., n // 2 :: 2],
    lambda a, b, n: a.flatten(n % a.ndim),
    lambda a, b, n: a.reshape(a.shape[::-1]),
    lambda a, b, n: torch.cat([a, b], n % a.ndim),
    lambda a, b, n: F.pad(a, (n, 1), value=1),
    lambda a, b, n: a[..., b.flatten()[:5].isnan().long() - 1],
    lambda a, b, n: a.float() @ b.float().mT,
    lambda a, b, n: a.float() @ (torch.arange(a.shape[-1] * 19).view(-1, 19) % 3 - 1.0),
    lambda a, b, n: F.conv1d(a.float(), torch.ones(n + 1, a.shape[-2], 3), padding=1),
    lambda a, b, n: F.max_pool1d(a.float(), 2, padding=1),
]


def random_tensor(rng, shape):
    dtype = rng.choice(DTYPES)
    values = [-2, -1, 0, 0, 1, 2, 3] * 20
    if dtype.is_floating_point and rng.random() < 0.5:
        values += [math.nan, math.inf, -math.inf]
    return torch.tensor(rng.choices(values, k=math.prod(shape))).view(shape).to(dtype)


def random_graph(seed):
    rng = random.Random(seed)
    shape = rng.choices(SIZES, k=3)
    inputs = [random_tensor(rng, [n if rng.random() < 0.8 else 1 for n in shape]) for _ in range(3)]
    values, steps = list(inputs), []
    while len(steps) < 14:
        recent = range(max(len(values) - 4, 0), len(values))
        step = rng.choice(STEPS), rng.choice(recent), rng.randrange(len(values)), rng.randrange(6)
        try:
            result = step[0](values[step[1]], values[step[2]], step[3])
        except (RuntimeError, IndexError):
            continue
        exact = result.double().nan_to_num(0, 0, 0).abs().sum() < 2**18
        if result.ndim and 0 < result.numel() < 20_000 and exact:
            values.append(result)
            steps.append(step)
    unread = set(range(3, len(values))) - {step[1] for step in steps}

    def model(*values):
        for function, a, b, n in steps:
            values += (function(values[a], values[b], n),)
        return [values[n] for n in sorted(unread)]

    return model, tuple(inputs)


@pytest.mark.parametrize(
    "seed",
    range(int(os.environ.get("TESSERA_TEST_GRAPHS", 0))) or with_slow(range(16), *range(8, 16)),
)
def test_levels_zero_and_two_agree_with_eager(seed):
    model, inputs = random_graph(seed)
    program = tessera.import_model(model, inputs)
    for opt_level in (0, 2):
        results = tessera.compile(program, opt_level=opt_level)(*inputs)
        torch.testing.assert_close(results, model(*inputs), equal_nan=True)
