import math

import pytest
import torch

import tessera_tvm as tessera
from tests.family_kit import assert_plans_match_reference
from tests.relax_kit import noise


def scans(x):
    sums = x.cumsum(0), x.cumsum(1), (x > 0).cumsum(1), x.double().cumsum(1)
    return *sums, x.clamp(-1, 1).cumprod(1), *x.cummax(1), x.logcumsumexp(1)


def check(model, rows, length):
    x = torch.tensor(noise(rows, length))
    x[0, :2], x[1, -2], x[-1, 1] = -math.inf, math.nan, math.inf
    torch.testing.assert_close(model(x), scans(x), equal_nan=True)


def test_every_kind_along_both_axes():
    check(tessera.compile(scans, (torch.ones(19, 45),)), 19, 45)


@pytest.mark.slow
def test_every_kind_with_other_vectors(target):
    check(tessera.compile(scans, (torch.ones(19, 1045),), target=target), 19, 1045)


@pytest.mark.extended
def test_symbolic_sizes():
    sizes = [dict.fromkeys((0, 1), torch.export.Dim.AUTO)]
    model = tessera.compile(scans, (torch.ones(4, 5),), dynamic_shapes=sizes)
    for shape in ((3, 3), (37, 21), (3, 70_001)):
        check(model, *shape)


def test_threads_share_a_long_line_and_give_the_same_bits():
    x = torch.tensor(noise(100_003)).relu()
    program = tessera.import_model(lambda x: x.cumsum(0), (x,))
    alone, shared = (tessera.compile(program, threads=n) for n in (1, 4))
    assert "T.parallel(3)" in shared.inspect("tile")
    assert torch.equal(alone(x), shared(x)) and (shared(x).diff() >= 0).all()
    torch.testing.assert_close(shared(x), x.cumsum(0), rtol=2e-7, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("scan", [torch.cumsum, torch.logcumsumexp])
@pytest.mark.parametrize("axis", [0, 1])
def test_plans_match_the_reference(scan, axis):
    assert_plans_match_reference("cumulative", lambda x: scan(x, axis), torch.tensor(noise(37, 45)))
