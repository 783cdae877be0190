"""Faults that the verifier refuses, and those that the emulator finds."""

import itertools
from contextlib import ExitStack
from functools import partial

import numpy as np
import pytest
import tvm
from tvm import ir, relax, s_tir, te, tirx
from tvm.relax import op as R

import tessera_tvm as tessera
from tessera_tvm.errors import CompileError
from tessera_tvm.ir.loops import custom_kernel, load
from tessera_tvm.ir.types import as_expr
from tessera_tvm.schedules.families.attention import fused_attention
from tessera_tvm.schedules.gpu.emitter import GpuEmitter
from tests.gpu.kit import force_plan, matmul
from tests.relax_kit import module_of, noise, program_of


@pytest.mark.parametrize(
    ("fields", "code", "words"),
    [
        ({"depth": 512, "stages": 8}, "E_TILE_LOWERING", "bytes of shared memory"),
        (
            {"rows": 128, "columns": 128, "warps_down": 8, "warps_across": 8},
            "E_TILE_LOWERING",
            "threads",
        ),
        ({"padding": 1}, "E_MISALIGNED_ACCESS", "-bit alignment"),
        ({"mma": "m48n48k48"}, "E_TILE_LOWERING", "dtype=float16 tile=m48n48k48"),
        ({"depth": 24}, "E_TILE_LOWERING", "no matrix instruction"),
    ],
)
@pytest.mark.parametrize("target", ["cuda:sm_90", "rocm:gfx942"])
def test_the_verifier_refuses_a_plan(target, fields, code, words, monkeypatch):
    force_plan(monkeypatch, "matmul", **fields)
    with pytest.raises(CompileError, match=words) as caught:
        tessera.import_model(matmul()[0]).lower("tile", target=target)
    assert (caught.value.code, caught.value.pass_name) == (code, "emit_kernels")
    assert caught.value.hints and caught.value.where


def scheduled_by_hand(threads, size=4096):
    """y = reversed x within each block, through shared memory."""
    x = te.placeholder((size,), name="x")
    y = te.compute((size,), lambda i: x[i // threads * threads + threads - 1 - i % threads], "y")
    schedule = s_tir.Schedule(te.create_prim_func([x, y]))
    outer, inner = schedule.split(schedule.get_loops("y")[0], [None, threads])
    schedule.bind(outer, "blockIdx.x")
    schedule.bind(inner, "threadIdx.x")
    staged = schedule.cache_read("y", 0, "shared")
    schedule.compute_at(staged, inner)
    schedule.bind(schedule.get_loops(staged)[-1], "threadIdx.x")
    blocks, var = relax.BlockBuilder(), relax.Var("x", relax.TensorType([size], "float32"))
    kernel = blocks.add_func(schedule.mod["main"].without_attr("global_symbol"), "mirror")
    with blocks.function("main", [var]):
        blocks.emit_func_output(relax.call_tir(kernel, [var], var.ty))
    return tvm.IRModule(dict(blocks.get().functions_items()))


def test_a_kernel_that_the_user_scheduled_runs_or_is_refused():
    x = noise(4096)
    model = tessera.compile(scheduled_by_hand(128), target="cuda", emulate=True)
    np.testing.assert_array_equal(model(x), x.reshape(-1, 128)[:, ::-1].ravel())
    with pytest.raises(CompileError, match="2048 threads"):
        tessera.compile(scheduled_by_hand(2048), target="cuda", emulate=True)


def test_axes_of_two_lengths_are_refused():
    def write(loops, x, y):
        for start, count in ((0, 64), (64, 32)):
            axis = tirx.IterVar(
                None, tirx.Var("i", "int64"), tirx.IterVar.ThreadIndex, "threadIdx.x"
            )
            bound = partial(tirx.AttrStmt, axis, "thread_extent", as_expr(count))
            scopes.enter_context(loops.nested(bound))
            loops.store(y, load(x, axis.var), axis.var + start)
        scopes.close()

    scopes = ExitStack()
    program = program_of(
        lambda x: custom_kernel("two", [x], [((96,), "float32")], write), noise(64)
    )
    with pytest.raises(CompileError, match="different lengths"):
        program.lower("tile", target="cuda")


def test_an_assertion_makes_the_call_wait_and_read_back_arrays_may_alias():
    def write(loops, x, y):
        loops.add(
            tirx.AssertStmt(load(x, 0) > 0.0, ir.StringImm("RuntimeError"), [ir.StringImm("x")])
        )
        loops.store(y, load(x, 0), 0)
        loops.store(y, load(y, 0), 1)

    program = program_of(lambda x: custom_kernel("f", [x], [((2,), "float32")], write), noise(1))
    model = tessera.compile(program, target="cuda", emulate=True)
    assert model._artifact.device.checks
    assert str(model.inspect("target")).count("__restrict__") == 1
    with pytest.raises(tessera.errors.RuntimeError, match="kernel f failed"):
        model(-np.ones(1, "f4"))


def _attention():
    q = noise(1, 200, 1, 16)
    return module_of(lambda q: fused_attention(q, q, q, scale=0.3), q), q


def _softmax():
    return module_of(R.nn.softmax, noise(1, 700)), noise(1, 700)


# Each program, and the calls that order its shared memory.
ORDERINGS = [
    (
        lambda: matmul(depth=320)[:2],
        "cuda",
        ["wait_copies", "sync_block", "sync_block", "sync_warp"],
    ),
    (_attention, "rocm", ["sync_block", "sync_warp", "sync_block", "sync_warp"]),
    (_softmax, "cuda", ["sync_block", "sync_block"]),
]


@pytest.mark.parametrize(
    ("make", "target", "calls", "dropped"),
    [(*row, n) for row in ORDERINGS for n in range(len(row[2]))],
)
def test_the_emulator_notices_any_missing_barrier(make, target, calls, dropped, monkeypatch):
    force_plan(monkeypatch, "matmul", depth=64, stages=2)
    force_plan(monkeypatch, "attention", queries=16, warps=2, keys=32)
    original, numbers, seen = GpuEmitter.call, itertools.count(), []

    def call(self, function, *operands):
        if function.startswith(("sync_", "wait_")):
            seen.append(function.partition("<")[0])
            if next(numbers) == dropped:
                return
        original(self, function, *operands)

    monkeypatch.setattr(GpuEmitter, "call", call)
    module, x = make()
    model = tessera.compile(module, target=target, emulate=True)
    assert seen[: len(calls)] == calls
    with pytest.raises(tessera.errors.RuntimeError, match="shared memory") as caught:
        model(x)
    assert caught.value.code == "E_NONDETERMINISTIC"


def test_the_emulator_notices_an_access_outside_a_tensor(monkeypatch):
    monkeypatch.setattr("tessera_tvm.schedules.gpu.emitter.in_bounds", lambda *_: None)
    model = tessera.compile(module_of(R.exp, noise(100)), target="cuda", emulate=True)
    with pytest.raises(tessera.errors.RuntimeError, match="element 100 of 100") as caught:
        model(noise(100))
    assert caught.value.code == "E_ILLEGAL_ADDRESS"
