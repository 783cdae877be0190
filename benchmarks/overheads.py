"""Measure what symbolic sizes, guards, depth and triage cost.

python -m benchmarks.overheads
"""

from __future__ import annotations

import os
import resource
import statistics
import tempfile
import time
import timeit
from collections.abc import Callable
from functools import partial
from typing import Any

import tessera_tvm
from benchmarks.cases import CASES
from benchmarks.common import in_fresh_process, markdown_table

SIZES = ((1, 16), (1, 128), (8, 256))
DEPTHS = (12, 120)
TURNS = 40
TURN_SECONDS = 0.1


def relative_times(calls: list[Callable[[], Any]]) -> tuple[float, list[float]]:
    """Returns the first call's seconds, and each other call's median time relative to it."""
    count = max(1, round(TURN_SECONDS / min(timeit.repeat(calls[0], number=1, repeat=3))))
    turns = []
    for _ in range(TURNS):
        turns.append([])
        for call in calls:
            time.sleep(0.005)  # lets the previous model's workers stop spinning
            turns[-1].append(statistics.median(timeit.repeat(call, number=1, repeat=count)))
    ratios = [statistics.median(t[n] / t[0] for t in turns) for n in range(1, len(calls))]
    return statistics.median(turn[0] for turn in turns), ratios


def sizes_and_guards() -> str:
    import torch

    def tokens(*shape: int) -> tuple[Any, Any]:
        return torch.randint(1000, 20000, shape), torch.ones(shape, dtype=torch.int64)

    module, _ = CASES["minilm"].load()
    axes = {0: torch.export.Dim("batch", max=64), 1: torch.export.Dim("length", max=512)}
    symbolic = tessera_tvm.compile(module, tokens(2, 32), dynamic_shapes=(axes, axes))
    rows = []
    for size in SIZES:
        inputs = tokens(*size)
        program = tessera_tvm.import_model(module, inputs)
        models = tessera_tvm.compile(program), symbolic, tessera_tvm.compile(program, guards=False)
        seconds, ratios = relative_times([partial(model, *inputs) for model in models])
        rows.append(
            ["x".join(map(str, size)), f"{1e3 * seconds:.2f}", *(f"{r:.3f}" for r in ratios)]
        )
    return markdown_table(["MiniLM", "Static, ms", "Symbolic / static", "No guards / static"], rows)


def warm_up() -> None:
    import torch

    tessera_tvm.compile(torch.exp, (torch.ones(1),))


def seconds_with_empty_caches(call: Callable[[], object]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TESSERA_CACHE_DIR"] = folder
        return timeit.timeit(call, number=1)


def compile_depth(layers: int) -> list[str]:
    import torch
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    config = transformers.BertConfig(**sizes, vocab_size=100, num_hidden_layers=layers)
    module = transformers.BertModel(config).eval()
    warm_up()
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    seconds = seconds_with_empty_caches(
        lambda: tessera_tvm.compile(module, (torch.randint(100, (2, 16)),))
    )
    grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    return [str(layers), f"{seconds:.1f}", str(grown >> 10)]


def triage_cost(case: str) -> list[str]:
    module, inputs = CASES[case].load()

    def triage() -> None:
        if not (report := tessera_tvm.triage(module, inputs)).ok:
            raise SystemExit(repr(report))

    calls = partial(tessera_tvm.compile, module, inputs), triage
    turns = [list(map(seconds_with_empty_caches, calls)) for _ in range(3)]
    compiling, triaging = map(statistics.median, zip(*turns, strict=True))
    return [case, f"{compiling:.1f}", f"{triaging:.1f}", f"{triaging / compiling:.2f}"]


def main() -> None:
    print(in_fresh_process(sizes_and_guards), end="\n\n")
    depths = [in_fresh_process(compile_depth, layers) for layers in DEPTHS]
    print(markdown_table(["BERT layers", "Compile, s", "Peak growth, MB"], depths), end="\n\n")
    costs = [in_fresh_process(triage_cost, case) for case in ("minilm", "resnet50", "vit")]
    print(markdown_table(["Model", "Compile, s", "Triage, s", "Ratio"], costs))


if __name__ == "__main__":
    main()
