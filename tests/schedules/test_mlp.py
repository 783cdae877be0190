"""Narrow linear layers that are fused into one kernel."""

import dataclasses

import pytest
import torch
from torch import nn

import tessera_tvm as tessera
from tests.family_kit import assert_plans_match_reference


def chain():
    hidden = nn.Linear(13, 37), nn.GELU(), nn.Linear(37, 24, bias=False), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear(24, 13)).eval()


def fused_kernels(model):
    return str(model.inspect("schedule")).count("# plan: mlp")


@pytest.mark.extended
def test_fused_layers_keep_their_bits(target):
    layers, x = chain(), torch.randn(3, 151, 13)
    x[0, 0, 0], x[2, 150, 12] = torch.nan, torch.inf
    program = tessera.import_model(lambda x: layers(x) + x, (x,))
    small = dataclasses.replace(target, l2_bytes=32 << 10)
    fused = tessera.compile(program, target=small)
    apart = tessera.compile(program, target=small, disabled_passes=["fuse_mlp"])
    assert fused_kernels(fused) == 1 and "# plan: matmul" not in fused.inspect("schedule")
    torch.testing.assert_close(fused(x), apart(x), rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(fused(x), layers(x) + x, equal_nan=True)


def test_symbolic_rows_and_a_hidden_layer_that_is_needed_too():
    layers, x = chain(), torch.randn(4, 211, 13)

    def both(x):
        hidden = layers[:2](x)
        return hidden, layers[2:](hidden)

    model = tessera.compile(both, (x,), dynamic_shapes=({0: torch.export.Dim("b")},), threads=2)
    assert fused_kernels(model) == 1 and "# plan: matmul" in model.inspect("schedule")
    for part in (x, x[:1]):
        torch.testing.assert_close(model(part), both(part))


@pytest.mark.slow
def test_other_plans():
    assert_plans_match_reference("mlp", chain(), torch.randn(50001, 13))
