"""Compare Tessera's latency with that of other CPU runtimes.

    python -m benchmarks.compare [CASE ...]

Every runner has a process of its own, and they are timed in turns, so that drift in the machine's
speed affects all equally. A runner whose output differs from eager PyTorch's is not timed. A
published ONNX file has no module, so ONNX Runtime is its reference.
"""

from __future__ import annotations

import argparse
import functools
import os
import shutil
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from benchmarks.cases import FILES, MODULES
from benchmarks.common import (
    cpu_name,
    fresh_process,
    in_fresh_process,
    markdown_table,
    median_seconds,
    progress,
)
from benchmarks.runners import AVX2_VARIABLES, FROM_ONNX, FROM_TORCH, OURS, PEERS, Call
from tessera_tvm.base.config import usable_cores

TOLERANCE = 1e-4  # the error's norm divided by the output's norm
NAMES = (*MODULES, *FILES)
# PyTorch cannot export the first of these to ONNX, and Tessera refuses the second one's file.
KNOWN_FAILURES = {("mixtral", "tessera-onnx"), ("recommender", "tessera-onnx")}
TURN_SECONDS = 0.5
PAUSE_SECONDS = 0.3  # between turns: OpenMP's idle threads spin for 0.2 s

_call: Call  # the function that a runner's process times


@dataclass
class Result:
    turns: list[float] = field(default_factory=list)  # the median seconds of each turn

    @property
    def seconds(self) -> float:
        return statistics.median(self.turns)


Results = dict[str, dict[str, Result]]  # by case, then by runner


def prepare(case: str, folder: Path, with_onnx: bool) -> None:
    """Saves the inputs, eager's output and the ONNX file, outside of any runner's time."""
    if file := FILES.get(case):
        arrays, path = file.inputs(np.random.default_rng(0)), file.download()
        np.savez(folder / "inputs.npz", *arrays)
        np.save(folder / "expected.npy", FROM_ONNX["onnxruntime"](path, arrays, 1)())
        shutil.copy(path, folder / "model.onnx")
        return
    import torch

    module, inputs = MODULES[case].load()
    np.savez(folder / "inputs.npz", *inputs)
    with torch.no_grad():
        np.save(folder / "expected.npy", module(*inputs))
        if with_onnx:
            try:
                torch.onnx.export(module, inputs, folder / "model.onnx", verbose=False)
            except torch.onnx.OnnxExporterError as error:  # the file's runners then fail
                progress(f"{case}: the export to ONNX failed: {str(error).splitlines()[0]}")


def start(case: str, runner: str, folder: Path, threads: int) -> None:
    """Builds a runner with empty caches, and checks its result."""
    global _call
    for variable in ("TORCHINDUCTOR_CACHE_DIR", "TESSERA_CACHE_DIR"):
        os.environ[variable] = str(folder / f"{runner}-cache")
    if runner in FROM_TORCH:
        import torch

        torch.set_num_threads(threads)
        torch.set_grad_enabled(False)
        build = functools.partial(FROM_TORCH[runner], *MODULES[case].load())
    else:
        inputs = list(np.load(folder / "inputs.npz").values())
        build = functools.partial(FROM_ONNX[runner], str(folder / "model.onnx"), inputs)
    _call = build(threads)
    actual = np.asarray(_call())

    expected = np.load(folder / "expected.npy")
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        raise ValueError(f"its output is {actual.dtype}{list(actual.shape)}")
    error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    if not error < (FILES[case].tolerance if case in FILES else TOLERANCE):
        raise ValueError(f"its output is off by {error:.1e}")


def take_turn() -> float:
    return median_seconds(_call, TURN_SECONDS)


def measure(case: str, runners: list[str], threads: int, turns: int) -> dict[str, Result]:
    """Times the runners on one case, and leaves out any that fail."""
    results, runners = {}, [r for r in runners if case in MODULES or r in FROM_ONNX]
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        in_fresh_process(prepare, case, folder, any(r in FROM_ONNX for r in runners))
        processes = {runner: stack.enter_context(fresh_process()) for runner in runners}
        for runner, process in processes.items():
            started = process.submit(start, case, runner, folder, threads)
            if error := started.exception():
                progress(f"{case}: {runner} failed: {error}")
            else:
                results[runner] = Result()
        for _ in range(turns):
            for runner, result in results.items():
                time.sleep(PAUSE_SECONDS)
                result.turns.append(processes[runner].submit(take_turn).result())
    figures = ", ".join(f"{runner} {1e3 * r.seconds:.2f} ms" for runner, r in results.items())
    progress(f"{case}: {figures}")
    return results


def speedup(row: dict[str, Result], runner: str) -> float | None:
    """Returns how many times faster a runner is than the fastest other runtime."""
    peers = [row[peer].seconds for peer in PEERS if peer in row]
    return min(peers) / row[runner].seconds if peers and runner in row else None


def _absent(case: str, runner: str) -> str:
    return "-" if case in FILES and runner in FROM_TORCH else "failed"


def latency_table(results: Results, runners: list[str]) -> str:
    def times(ratio: float | None) -> str:
        return "-" if ratio is None else f"{ratio:.2f}x"

    def ratio(case: str, runner: str) -> float | None:
        return speedup(results[case], "tessera-onnx" if case in FILES else runner)

    ours = [runner for runner in runners if runner in OURS]
    rows = []
    for case, row in results.items():
        cells = {runner: f"{1e3 * result.seconds:.2f}" for runner, result in row.items()}
        if row:
            best = min(row, key=lambda runner: row[runner].seconds)
            cells[best] = f"**{cells[best]}**"
        texts = (cells.get(runner, _absent(case, runner)) for runner in runners)
        rows.append([case, *texts, *(times(ratio(case, runner)) for runner in ours)])
    columns = (
        [ratio(case, runner) for case in results if (case, runner) not in KNOWN_FAILURES]
        for runner in ours
    )
    means = (statistics.geometric_mean(x) if x and None not in x else None for x in columns)
    rows.append(["geometric mean", *[""] * len(runners), *map(times, means)])
    return markdown_table(["Latency, ms", *runners, *(f"{r} / best peer" for r in ours)], rows)


def main() -> int:
    everyone = [*OURS, *PEERS]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"default: {' '.join(NAMES)}")
    parser.add_argument("--runners", nargs="+", choices=everyone, default=everyone)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--turns", type=int, default=7)
    parser.add_argument("--avx2", action="store_true", help="hold every runner to AVX2")
    args = parser.parse_args()
    if args.avx2:
        os.environ.update(AVX2_VARIABLES)
        if "avx512" in cpu_name():  # ONNX Runtime has no such switch
            args.runners = [runner for runner in args.runners if runner != "onnxruntime"]
    if unknown := set(args.cases) - set(NAMES):
        parser.error(f"no case named {', '.join(unknown)}; there are {', '.join(NAMES)}")
    if min(args.threads, args.turns) < 1:
        parser.error("--threads and --turns must be at least 1")

    results = {c: measure(c, args.runners, args.threads, args.turns) for c in args.cases or NAMES}
    print(latency_table(results, args.runners))
    missing = {(case, r) for case, row in results.items() for r in OURS if r not in row}
    missing -= KNOWN_FAILURES
    return int(any(r in args.runners and _absent(case, r) == "failed" for case, r in missing))


if __name__ == "__main__":
    sys.exit(main())
