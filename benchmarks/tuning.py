"""Measures tuning's gains on pretrained models, from bad plans, and against stock MetaSchedule."""

from __future__ import annotations

import argparse
import dataclasses
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from functools import cache, partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import tvm
from tvm.relax import const
from tvm.relax import op as R

import tessera_tvm as tessera
from benchmarks import stock_tuning
from benchmarks.cases import CASES
from benchmarks.common import fresh_process, markdown_table, progress
from tessera_tvm import autotune
from tessera_tvm.base import config
from tessera_tvm.compiler.assemble import assemble
from tessera_tvm.compiler.lowering import Lowering
from tessera_tvm.schedules.families import FAMILIES
from tessera_tvm.tuning.api import make_tuner
from tests.relax_kit import module_of, noise

_OURS = {
    "matmul": R.matmul,
    "convolution": partial(R.nn.conv2d, padding=1, data_layout="NHWC", kernel_layout="HWIO"),
    "softmax": R.nn.softmax,
}
_OUR_MARKS, _STOCK_MARKS = (0, 10, 30, 60), (60, 120, 300, 600)


def _timer(model: Any, inputs: Any, seconds: float = 0.1) -> Callable[[], float]:
    def once() -> float:
        model(*inputs)
        count, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < seconds:
            model(*inputs)
            count += 1
        return elapsed / count

    return once


def _in_turns(timers: Mapping[Any, Callable[[], float]], turns: int = 21) -> dict[Any, float]:
    """Runs the timers in alternation, and returns the median milliseconds of each."""
    times: dict[Any, list[float]] = {name: [] for name in timers}
    for turn in range(turns):
        for name in list(timers)[:: 1 if turn % 2 else -1]:
            times[name].append(timers[name]())
    return {name: 1e3 * statistics.median(values) for name, values in times.items()}


def _start_plainly() -> Any:
    """Makes the default GEMM plan a bad one: one row of accumulators, one thread, no prefetch."""
    families = {}
    for name in ("matmul", "convolution"):
        cpu = FAMILIES[name].cpu
        assert cpu is not None
        choose = partial(lambda f, call, target: f(call, target).plain(), cpu.choose)
        families[name] = dataclasses.replace(
            FAMILIES[name], cpu=dataclasses.replace(cpu, choose=choose)
        )
    return mock.patch.dict(FAMILIES, families)


def models(args: argparse.Namespace) -> str:
    rows = []
    for name in args.only or CASES:
        autotune.clear()
        module, inputs = CASES[name].load()
        program = tessera.import_model(module, inputs)
        built = {"default": tessera.compile(program)}
        with _start_plainly() if args.bad else mock.patch.dict(FAMILIES):
            built |= {"start": tessera.compile(program)} if args.bad else {}
            built["tuned"] = tessera.tune(program, inputs, budget=args.budget or 120)
        assert np.array_equal(built["tuned"](*inputs), built["default"](*inputs))
        ms = _in_turns({key: _timer(model, inputs) for key, model in built.items()})
        records = autotune.records()
        counts = sum(len(x["trials"]) for x in records), sum(bool(x["kept"]) for x in records)
        ratio = f"{ms['default'] / ms['tuned']:.3f}"
        rows.append([name, *(f"{x:.2f}" for x in ms.values()), ratio, *map(str, counts)])
        progress(*rows[-1], *(f"\n  {x['key']['shape']} {x['kept']}" for x in records if x["kept"]))
    times = [f"{key.capitalize()} ms" for key in built]
    return markdown_table(["Case", *times, "Default / tuned", "Candidates", "Plans kept"], rows)


@cache
def _stock_timer(module_json: str, threads: int) -> Callable[[], float]:
    return stock_tuning.timer(module_json, threads)


def _time_stock(module_json: str, threads: int) -> float:
    seconds = _stock_timer(module_json, threads)()
    time.sleep(0.05)  # for its threads to stop spinning
    return seconds


def _our_curve(name: str) -> dict[int, Callable[[], float]]:
    """Returns a timer for the best plan at each elapsed time. The last times the tuned model."""
    x, *weights = (noise(*shape) for shape in stock_tuning.OPERATORS[name].shapes)
    start, found = time.perf_counter(), []
    tuner = make_tuner(
        module_of(lambda x: _OURS[name](x, *map(const, weights)), x), (x,), None, None, False
    )
    tuner.tune(
        _OUR_MARKS[-1] - 8, notify=lambda *pair: found.append((time.perf_counter() - start, *pair))
    )
    progress(f"{name}: {len(found)} candidates in {time.perf_counter() - start:.0f} s")
    artifacts = {}
    for mark in _OUR_MARKS[:-1]:
        early = [(task.key, x) for at, task, x in found if at <= mark and (x.ratio or 1) < 1]
        best = {key: (x, "stable") for key, x in sorted(early, key=lambda pair: -pair[1].ratio)}
        artifacts[mark] = assemble(
            Lowering(tuner.imported, dataclasses.replace(tuner.options, tuned=best.get))
        )
    artifacts[_OUR_MARKS[-1]] = tuner.artifact
    return {mark: _timer(tessera.CompiledModel(built), (x,)) for mark, built in artifacts.items()}


def _stock_timers(
    name: str, marks: Sequence[int], folder: Path, pool: Executor
) -> dict[Any, Callable[[], float]]:
    """Returns timers for stock MetaSchedule's best kernel at each elapsed time.

    Its search runs only if the folder does not hold the result yet.
    """
    threads, path = config.usable_cores(), folder / f"{name}.json"
    os.environ["TVM_NUM_THREADS"] = str(threads)  # TVM's default is half of the cores
    folder.mkdir(exist_ok=True)
    if not path.exists():
        pool.submit(stock_tuning.search, name, marks[-1], threads, path).result()
    found, timers = json.loads(path.read_text())["found"], {}
    for mark in marks:
        # The batch of trials that was running at this time counts too.
        best = [entry for entry in found if entry[0] <= mark + 30] or found[:1]
        timers["stock", mark] = partial(
            lambda text: pool.submit(_time_stock, text, threads).result(), best[-1][2]
        )
    return timers


def operators(args: argparse.Namespace) -> str:
    rows = []
    for name in args.only or _OURS:
        with fresh_process() as stock:  # TVM's pool pins the thread that uses it
            timers = _stock_timers(name, _STOCK_MARKS, args.stock, stock)
            timers |= {("ours", mark): timer for mark, timer in _our_curve(name).items()}
            ms = _in_turns(timers, 15)
        ratio = ms["stock", _STOCK_MARKS[-1]] / ms["ours", _OUR_MARKS[-1]]
        rows.append([name, *(f"{x:.3f}" for x in ms.values()), f"{ratio:.2f}"])
        progress(*rows[-1])
    return markdown_table(["ms", *(f"{who} {mark} s" for who, mark in ms), "Stock / ours"], rows)


def kernels(args: argparse.Namespace) -> str:
    """Compares `tessera.tune` with stock MetaSchedule on TE kernels that have no family."""
    rows, budget = [], args.budget or _OUR_MARKS[-1]
    for name in args.only or stock_tuning.KERNELS:
        kernel = stock_tuning.KERNELS[name]
        random = np.random.default_rng(0)
        # Stock's inputs are aligned to a cache line too, which NumPy's own arrays are not.
        arrays = (random.standard_normal(shape, np.float32) for shape in kernel.shapes)
        inputs = [np.from_dlpack(tvm.runtime.tensor(array)) for array in arrays]
        with fresh_process() as stock:
            timers = _stock_timers(name, _STOCK_MARKS[::3], args.stock, stock)
            autotune.clear()
            untuned, start = tessera.compile(kernel.module()), time.perf_counter()
            tuned = tessera.tune(kernel.module(), inputs, budget=budget)
            count = sum(len(record["trials"]) for record in autotune.records())
            progress(f"{name}: {count} candidates in {time.perf_counter() - start:.0f} s")
            np.testing.assert_array_equal(tuned(*inputs), untuned(*inputs))
            expected = stock.submit(stock_tuning.run_unscheduled, name, inputs).result()
            np.testing.assert_allclose(tuned(*inputs), expected, rtol=1e-5, atol=1e-4)
            timers["ours", 0] = _timer(untuned, inputs)
            timers["ours", budget] = _timer(tuned, inputs)
            ms = _in_turns(timers, 15)
        ratio = ms["stock", _STOCK_MARKS[-1]] / ms["ours", budget]
        rows.append([name, *(f"{x:.3f}" for x in ms.values()), f"{ratio:.2f}"])
        progress(*rows[-1])
    return markdown_table(["ms", *(f"{who} {mark:g} s" for who, mark in ms), "Stock / ours"], rows)


def main() -> None:
    commands = {"models": models, "operators": operators, "kernels": kernels}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=commands)
    parser.add_argument("--only", nargs="*", metavar="NAME")
    parser.add_argument("--budget", type=float, help="seconds for a model (120) or a kernel (60)")
    parser.add_argument("--bad", action="store_true", help="start from the plainest plans")
    parser.add_argument(
        "--stock",
        type=Path,
        default=Path("stock-tuning"),
        help="a folder that keeps MetaSchedule's kernels",
    )
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TESSERA_CACHE_DIR"] = folder
        print(commands[args.what](args))


if __name__ == "__main__":
    main()
