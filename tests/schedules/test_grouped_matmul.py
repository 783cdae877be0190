"""A grouped matmul multiplies each run of rows by its own matrix, whatever the runs' lengths."""

import dataclasses

import pytest
import torch
import transformers.integrations.moe  # noqa: F401  (it defines a grouped matmul for float32)
from torch import nn
from torch.export import Dim

import tessera_tvm as tessera
from tessera_tvm.base.target import resolve
from tests.family_kit import assert_plans_match_reference
from tests.frontends.torch.kit import noise
from tests.relax_kit import fired

X = noise(41, 36)
ENDS = [[0, 0, 0, 41], [1, 8, 8, 41], [13, 15, 20, 30], [0, 0, 0, 0]]


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = nn.Parameter(noise(4, 44, 36), requires_grad=False)

    def forward(self, x, ends):
        return torch.ops.transformers.grouped_mm_fallback(x, self.weights.mT, ends) + 1


def assert_matches(model, x, ends, tolerance=1e-5):
    weights, expected = Experts().weights, torch.ones(len(x), 44)
    for matrix, start, end in zip(weights, [0, *ends], ends, strict=False):
        expected[start:end] += x[start:end] @ matrix.T
    result = model(x, torch.tensor(ends, dtype=torch.int32))
    torch.testing.assert_close(result, expected, rtol=tolerance, atol=tolerance)
    return result


def test_any_lengths_give_the_same_bits_on_any_threads():
    inputs = X, torch.tensor(ENDS[0], dtype=torch.int32)
    program = tessera.import_model(Experts(), inputs, dynamic_shapes=({0: Dim.DYNAMIC}, None))
    one, many = (tessera.compile(program, threads=threads) for threads in (1, 7))
    assert "# plan: grouped_matmul(" in one.inspect("schedule")
    for x, ends in [*((X, ends) for ends in ENDS), (X[:2], [0, 1, 1, 2])]:
        assert torch.equal(assert_matches(one, x, ends), assert_matches(many, x, ends))


@pytest.mark.extended
@pytest.mark.parametrize(
    ("options", "tolerance"),
    [({"target": "cuda", "emulate": True}, 1e-5), ({"precision": "int8-weights"}, 0.2)],
)
def test_separate_matmuls(options, tolerance):
    model = tessera.compile(Experts(), (X, torch.tensor(ENDS[0], dtype=torch.int32)), **options)
    assert_matches(model, X, ENDS[2], tolerance)


@pytest.mark.slow
def test_every_plan_matches_the_reference():
    ends = torch.tensor(ENDS[2], dtype=torch.int32)
    assert_plans_match_reference("grouped_matmul", Experts(), X, ends)


@pytest.mark.extended
def test_gathered_weights_are_not_copied():
    weights = noise(4, 44, 36)

    def model(x, ids):
        return weights[ids] @ x[:, None, :, None], x.view(-1, 1, 2, 18) @ weights[:, :18][ids]

    inputs = X, torch.arange(82).view(41, 2) % 3 - 1
    program = tessera.import_model(model, inputs)
    assert fired(program)["group_by_expert"] == 2
    torch.testing.assert_close(
        tessera.compile(program)(*inputs), model(*inputs), rtol=1e-5, atol=1e-4
    )


def test_many_groups_share_one_kernel():
    weights = noise(300, 40, 8)

    def model(x, ids):
        return x @ weights[ids]

    inputs = noise(3, 1, 40), torch.tensor([299, 0, 7])
    target = dataclasses.replace(resolve("cpu", 1), l2_bytes=1 << 10)  # no panel fits
    compiled = tessera.compile(model, inputs, target=target)
    assert "# plan: grouped_matmul(" in compiled.inspect("schedule")
    torch.testing.assert_close(compiled(*inputs), model(*inputs), rtol=1e-5, atol=1e-4)
    without = tessera.import_model(model, inputs).lower(
        "schedule", disabled_passes=["grouped_matmul_kernel"]
    )
    assert str(without).count("# plan:") < 10
