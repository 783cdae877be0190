"""Equal calls share one traced decomposition, and calls that differ in any way do not."""

from unittest.mock import patch

import torch
from torch import nn

from tessera_tvm.frontends.torch import internals
from tessera_tvm.frontends.torch.export import export
from tessera_tvm.frontends.torch.importer.program import import_program
from tests.frontends.torch.kit import check, noise


class Unrolled(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRUCell(3, 4)

    def forward(self, x):
        state = None
        for step in x:
            state = self.cell(step, state)
        return state


def count_traces(steps):
    exported = export(Unrolled().eval(), (noise(steps, 2, 3),), None)
    with patch.object(internals, "trace_fake", wraps=internals.trace_fake) as trace:
        import_program(exported)
    return trace.call_count


def test_the_steps_of_an_rnn_share_their_decomposition():
    assert 0 < count_traces(2) == count_traces(6)
    check(Unrolled().eval(), (noise(3, 2, 3),))


def test_calls_that_differ_have_their_own():
    def model(x, y):
        calls = [(x, y, 0.5), (y, x, 0.5), (x, x, 0.5), (x, y, 0.25), (x, y[0], 0.5)]
        return [torch.addcmul(a, a, b, value=value) for a, b, value in calls]

    check(model, (noise(2, 3), noise(2, 3).cos()))


def test_sizes_that_depend_on_data_are_not_shared():
    def model(x, y):
        return x.relu().argwhere(), y.relu().argwhere()

    check(model, (noise(8), noise(8) + 1))
