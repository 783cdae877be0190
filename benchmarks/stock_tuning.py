"""Tunes single operators with stock MetaSchedule, as the baseline for `benchmarks.tuning`.

Each kernel that beats all earlier ones is saved, with the time at which it was found.
"""

from __future__ import annotations

import contextlib
import json
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tvm
from tvm import relax, te, topi
from tvm.s_tir import meta_schedule as ms

from tessera_tvm.base.target import resolve


@dataclass(frozen=True)
class Operator:
    """An operator that `define(*placeholders)` builds in TVM."""

    shapes: tuple[tuple[int, ...], ...]
    define: Callable[..., Any]
    has_weight: bool = False  # if so, it is the second operand

    def function(self) -> Any:
        operands = [te.placeholder(shape, name=f"x{n}") for n, shape in enumerate(self.shapes)]
        function = te.create_prim_func([*operands, self.define(*operands)])
        # MetaSchedule may then repack the weight, at no cost to the kernel.
        return function.with_attr("layout_free_buffers", [1]) if self.has_weight else function

    def module(self) -> tvm.IRModule:
        """Returns a Relax module that calls the operator's kernel on its parameters."""
        blocks, function = relax.BlockBuilder(), self.function()
        types = [relax.TensorType([*map(int, x.shape)], "float32") for x in function.params]
        inputs = [relax.Var(f"x{n}", ty) for n, ty in enumerate(types[:-1])]
        with blocks.function("main", inputs):
            with blocks.dataflow():
                call = relax.call_tir(blocks.add_func(function, "kernel"), inputs, types[-1])
                result = blocks.emit_output(call)
            blocks.emit_func_output(result)
        return blocks.get()


def _distances(a: te.Tensor, b: te.Tensor) -> te.Tensor:
    """The L1 distance between each row of `a` and each row of `b`."""
    k = te.reduce_axis((0, a.shape[1]), "k")
    shape = a.shape[0], b.shape[0]
    return te.compute(shape, lambda i, j: te.sum(te.abs(a[i, k] - b[j, k]), k), "distances")


def _min_plus(a: te.Tensor, b: te.Tensor) -> te.Tensor:
    """A matmul in the (min, +) semiring, which is one step of all-pairs shortest paths."""
    k = te.reduce_axis((0, a.shape[1]), "k")
    return te.compute((a.shape[0], b.shape[1]), lambda i, j: te.min(a[i, k] + b[k, j], k), "paths")


def _correlation(a: te.Tensor, b: te.Tensor) -> te.Tensor:
    """The cost volume of optical flow: dot products of pixels at up to four steps' distance."""
    padded, c = topi.nn.pad(b, (0, 4, 4)), te.reduce_axis((0, a.shape[0]), "c")
    return te.compute(
        (9, 9, *a.shape[1:]),
        lambda dy, dx, y, x: te.sum(a[c, y, x] * padded[c, y + dy, x + dx], c),
        "correlation",
    )


OPERATORS = {
    "matmul": Operator(((197, 768), (768, 3072)), lambda x, w: topi.nn.matmul(x, w), True),
    "convolution": Operator(
        ((1, 28, 28, 128), (3, 3, 128, 128)), lambda x, w: topi.nn.conv2d_nhwc(x, w, 1, 1, 1), True
    ),
    "softmax": Operator(((1536, 512),), topi.nn.softmax),
}
# Tessera has no kernel family for these, so it too tunes them as TIR.
KERNELS = {
    "distances": Operator(((512, 256), (768, 256)), _distances),
    "min_plus": Operator(((384, 512), (512, 384)), _min_plus),
    "correlation": Operator(((96, 48, 64), (96, 48, 64)), _correlation),
}


def _target(threads: int) -> Any:
    return tvm.target.Target(dict(resolve("cpu", threads).llvm.export()) | {"num-cores": threads})


def _build(module: Any, target: Any, _: Any = None) -> Any:
    """Works like MetaSchedule's default build, without an import that outlasts its timeout."""
    import tvm

    repacked = tvm.s_tir.transform.RemoveWeightLayoutRewriteBlock(skip_tensor_rewrite=True)
    return tvm.tirx.build(repacked(module), target=target)


def search(name: str, seconds: float, threads: int, path: Path) -> None:
    """Tunes an operator, and writes each new best to `path` as (seconds, trials, module)."""
    import tvm.s_tir.tensor_intrin  # slow, so it is left out of the budget

    found: list[tuple[float, int, str]] = []
    best, trials, start = float("inf"), 0, time.perf_counter()

    @tvm.ir.utils.derived_object
    class Watch(ms.measure_callback.PyMeasureCallback):
        def apply(self, _: Any, task: int, candidates: Any, built: Any, results: Any) -> None:
            nonlocal best, trials
            elapsed, trials = time.perf_counter() - start, trials + len(results)
            for candidate, result in zip(candidates, results, strict=True):
                if result.run_secs and (mean := np.mean([*map(float, result.run_secs)])) < best:
                    best = float(mean)
                    found[:] = [entry for entry in found if entry[0] != elapsed]
                    found.append((elapsed, trials, tvm.ir.save_json(candidate.sch.mod)))
            path.write_text(json.dumps({"trials": trials, "found": found}))
            if elapsed >= seconds:
                raise RuntimeError("out of time")  # the scheduler has no other way to stop

    callbacks = [*ms.measure_callback.MeasureCallback.create("default"), Watch()]
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(RuntimeError):
        ms.relax_integration.tune_relax(
            (OPERATORS | KERNELS)[name].module(),
            {},
            _target(threads),
            folder,
            max_trials_global=1 << 20,
            num_trials_per_iter=32,
            builder=ms.builder.LocalBuilder(max_workers=threads, f_build=_build),
            cost_model=ms.cost_model.XGBModel(num_warmup_samples=32, num_tuning_cores=threads),
            measure_callbacks=callbacks,
            seed=0,
        )
    if time.perf_counter() - start < seconds:
        raise SystemExit(f"MetaSchedule gave up on {name} early")


def run_unscheduled(name: str, inputs: list[np.ndarray]) -> np.ndarray:
    """Returns a kernel's result from its plain loops, as TVM alone builds them."""
    function = KERNELS[name].function()
    result = np.empty([*map(int, function.params[-1].shape)], np.float32)
    tensors = [tvm.runtime.tensor(array) for array in (*inputs, result)]
    tvm.tirx.build(function, target=_target(1))(*tensors)
    return np.asarray(tensors[-1].numpy())


def timer(module_json: str, threads: int) -> Callable[[], float]:
    """Returns a function that measures a saved kernel's seconds per call."""
    module = tvm.ir.load_json(module_json)
    described = ms.arg_info.ArgInfo.from_entry_func(module, remove_preproc=True)
    random = np.random.default_rng(0)
    arrays = [random.standard_normal([*map(int, x.shape)], np.float32) for x in described]
    tensors = [tvm.runtime.tensor(array) for array in arrays]
    evaluate = _build(module, _target(threads)).time_evaluator("main", tvm.cpu(), min_repeat_ms=100)
    return lambda: float(evaluate(*tensors).mean)
