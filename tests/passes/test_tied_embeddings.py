"""An embedding table that is also the weight of a GEMM is stored once."""

import numpy as np
import pytest
import torch
from torch import nn

import tessera_tvm as tessera
from tessera_tvm.base.errors import TesseraError
from tessera_tvm.compiler.lowering import Lowering
from tessera_tvm.compiler.options import check_options
from tests.frontends.onnx import kit as onnx_kit
from tests.frontends.torch.kit import check
from tests.marks import with_slow

ROWS, LENGTH = 1003, 71  # neither fills the last panel or the last group
TOKENS = torch.tensor([[0, ROWS - 1, 64, 63, 500], [1, 1, 999, 17, 128]])
NODES = "x = Gather(table, tokens) h = Tanh(x) y = MatMul(h, head)"
GPU = {"target": "cuda", "emulate": True}


class Tied(nn.Embedding):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(ROWS, LENGTH)

    def forward(self, tokens):
        rows = super().forward(tokens)
        return rows, rows.tanh() @ self.weight.T


def lowered(source, *arguments, **options):
    return Lowering(tessera.import_model(source, *arguments)._imported, check_options(**options))


def copies(lowering, itemsize=4):
    return round(lowering.weight_layout.nbytes / (ROWS * LENGTH * itemsize))


def test_rows_are_read_from_the_panels():
    model = Tied()
    compiled = check(model, (TOKENS,), atol=1e-4, rtol=1e-4)
    assert compiled._artifact.weights.nbytes < 1.1 * model.weight.nbytes
    with pytest.raises(TesseraError, match="E_ILLEGAL_ADDRESS"):
        compiled(TOKENS + 1)


@pytest.mark.parametrize("dtype", with_slow(["bfloat16", "float16"], extended=["float16"]))
def test_the_bits_are_those_of_two_copies(dtype):
    model, options = (
        Tied().to(getattr(torch, dtype)),
        {"dynamic_shapes": ({1: torch.export.Dim("count")},)},
    )
    program = tessera.import_model(model, (TOKENS,), **options)
    once, twice = (
        tessera.compile(program, disabled_passes=x) for x in ([], ["gather_from_panels"])
    )
    assert once._artifact.weights.nbytes < 0.6 * twice._artifact.weights.nbytes
    for tokens in TOKENS, TOKENS[:, :2].contiguous():
        torch.testing.assert_close(once(tokens), twice(tokens), atol=0, rtol=0)


def test_a_transposed_copy_in_an_onnx_file_is_found():
    table, feed = onnx_kit.noise(ROWS, LENGTH), {"tokens": np.array([5, -1, 64])}
    head = table.T.copy()
    compiled = onnx_kit.check(NODES, feed, tolerance=1e-4, table=table, head=head)
    assert compiled._artifact.weights.nbytes < 1.1 * table.nbytes
    assert copies(lowered(onnx_kit.model_of(NODES, feed, table=table, head=head), **GPU)) == 1
    head[3, 5] += 1
    for options in {}, GPU:
        model = onnx_kit.model_of(NODES, feed, table=table, head=head)
        assert copies(lowered(model, **options)) == 2


@pytest.mark.extended
def test_an_int8_table_is_read_from_its_groups():
    table = onnx_kit.integers(ROWS, LENGTH, dtype=np.int8, low=-60, high=60)
    feed = {"tokens": np.array([5, -1, 64]), "h": onnx_kit.integers(20, LENGTH)}
    nodes = "x = Gather(table, tokens) y = MatMulInteger(h, head)"
    compiled = onnx_kit.check(nodes, feed, table=table, head=table.T.copy())
    assert compiled._artifact.weights.nbytes < 1.2 * table.nbytes


def test_the_gemm_may_be_in_a_branch():
    class Branching(Tied):
        def forward(self, tokens):
            sides = lambda x: x.sin() @ self.weight.T, lambda x: x.cos() @ self.weight.T
            return torch.cond(
                tokens[0, 0] > 0, *sides, (nn.functional.embedding(tokens, self.weight),)
            )

    assert copies(lowered(Branching(), (TOKENS,))) == 1


def test_a_table_with_other_uses_stays_in_rows():
    class Scaled(Tied):
        def forward(self, tokens):
            return *super().forward(tokens), self.weight * tokens.sum()

    many = torch.zeros(2, ROWS, dtype=torch.int64)
    assert "take_packed" in lowered(Tied(), (TOKENS,)).text("schedule")
    for model, tokens in (Scaled(), TOKENS), (Tied(), many):
        assert "take_packed" not in lowered(model, (tokens,)).text("schedule")
