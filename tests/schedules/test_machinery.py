"""The choice of CPU micro-kernels, and the replay of stored MetaSchedule traces."""

import pytest
from tvm import te

from tessera_tvm.schedules.common import traces


@pytest.mark.parametrize(
    "trace",
    [
        "not JSON",
        "3",
        "[]",
        "[[null], []]",
        '[[["Unknown", [], [], []]], []]',
        '[[["GetSBlock", [], ["absent", "main"], ["b0"]]], []]',
        '[[["GetLoops", ["b9"], [], ["l1"]]], []]',
    ],
)
def test_a_damaged_trace_does_not_apply(trace):
    x = te.placeholder((8,))
    function = te.create_prim_func([x, te.compute((8,), lambda i: x[i] + 1)])
    assert traces.applies(function, "[[], []]")
    assert not traces.applies(function, trace)
