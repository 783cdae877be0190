"""The choice of CPU micro-kernels, and the replay of stored MetaSchedule traces."""

import dataclasses

import pytest
from tvm import te

from tessera_tvm.base.target import resolve
from tessera_tvm.schedules.common import blocks
from tessera_tvm.schedules.cpu import microkernels


@pytest.mark.parametrize(
    ("features", "width", "dtypes", "name"),
    [
        (("avx512vnni",), 64, ("uint8", "int8"), "vpdpbusd"),
        (("avxvnni",), 32, ("uint8", "int8"), "vpdpbusd"),
        (("avxvnni",), 64, ("uint8", "int8"), "int16_pairs"),
        (("avx512bf16",), 64, ("bfloat16", "bfloat16"), "dpbf16ps"),
        ((), 32, ("bfloat16", "bfloat16"), "bfloat16_pairs"),
        (("avx512bf16",), 64, ("float32", "bfloat16"), ""),
    ],
)
def test_plans_name_the_best_microkernel(features, width, dtypes, name):
    changes = {"features": features, "vector_bytes": width, "bfloat16_dot": True}
    target = dataclasses.replace(resolve("cpu", 1), **changes)
    assert microkernels.best(target, *dtypes) is microkernels.BY_NAME[name]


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
    assert blocks.trace_applies(function, "[[], []]")
    assert not blocks.trace_applies(function, trace)
