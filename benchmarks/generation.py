"""Times text generation and speech recognition against CTranslate2, llama.cpp and eager PyTorch."""

from __future__ import annotations

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path

import transformers

from benchmarks import generation_peers as peers
from benchmarks.common import markdown_table, progress
from benchmarks.generation_peers import Turn, Workload

_SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_T5, _WHISPER = "google/flan-t5-small", "openai/whisper-base"
WORKLOADS = {
    "decode-float32": Workload(_SMOL, "float32", 16, 64),
    "decode-int8": Workload(_SMOL, "int8", 16, 128),
    "decode-int4": Workload(_SMOL, "int4", 16, 128),
    **{f"prompt-{x}": Workload(_SMOL, x, 1024, 1) for x in ("float32", "int8", "int4")},
    "long-int8": Workload(_SMOL, "int8", 2048, 128),
    "batch-int8": Workload(_SMOL, "int8", 32, 64, sequences=8),
    "t5-float32": Workload(_T5, "float32", 128, 32, sequences=2, beams=4),
    "whisper-float32": Workload(_WHISPER, "float32", 0, 64),
    "whisper-int8": Workload(_WHISPER, "int8", 0, 64, beams=5),
}
_RUNNERS = "Tessera", "CTranslate2", "llama.cpp", "Eager"


def _medians(runners: list[Turn | None], turns: int) -> list[float | None]:
    """Times the runners in turns, after a turn that warms them up."""

    def after_pause(runner: Turn) -> float:
        time.sleep(0.3)  # for the last runner's threads to stop spinning
        return runner()

    rounds = [[x and after_pause(x) for x in runners] for _ in range(turns + 1)]
    return [times[0] and statistics.median(times) for times in zip(*rounds[1:], strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help=" ".join(WORKLOADS))
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument(
        "--llama-cpp",
        type=Path,
        default=os.environ.get("LLAMA_BIN"),
        help="the folder of llama-batched-bench and llama-quantize; by default $LLAMA_BIN",
    )
    args = parser.parse_args()
    if unknown := set(args.names) - set(WORKLOADS):
        parser.error(f"there is no workload {min(unknown)}")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    rows, ratios = [], []
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.names or WORKLOADS:
            work = WORKLOADS[name]
            runners = [
                peers.with_tessera(work),
                peers.with_ctranslate2(work, Path(scratch)),
                peers.with_llama_cpp(work, Path(scratch), args.llama_cpp),
                peers.with_eager(work),
            ]
            ours, *others = times = _medians(runners, args.turns)
            ratio = min(filter(None, others), default=0) / ours
            ratios += [ratio] if ratio else []
            sizes = f"{work.prompt_tokens or 'audio'} + {work.new_tokens}"
            cells = [f"{1e3 * x:,.0f}" if x else "" for x in times]
            rows.append([name, sizes, *cells, f"{ratio:.2f}x" if ratio else ""])
            progress(*rows[-1])
    header = ["Workload", "Tokens", *(f"{x}, ms" for x in _RUNNERS), "Against the fastest"]
    print(markdown_table(header, rows))
    if ratios:
        mean, worst = statistics.geometric_mean(ratios), min(ratios)
        print(f"\nThe geometric mean is {mean:.2f}x, and the worst {worst:.2f}x.")


if __name__ == "__main__":
    main()
