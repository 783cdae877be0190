"""Compares decoding speed with eager PyTorch's, and with the limit set by memory bandwidth."""

from __future__ import annotations

import argparse
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
import transformers

import tessera_tvm as tessera
from benchmarks.common import markdown_table
from tessera_tvm.base.config import usable_cores
from tessera_tvm.runtime.artifact import allocate_weights

PROMPT = "Explain, step by step, how a compiler turns source code into a running program."


def bandwidth(memory: np.ndarray) -> float:
    """Measures the bytes per second that all cores read: the better of NumPy's max and a GEMV."""
    values, threads = memory.view(np.float32), usable_cores()
    matrix, parts = (
        torch.from_numpy(values).view(-1, 1024),
        np.array_split(memory.view(np.int32), threads),
    )
    with ThreadPoolExecutor(threads) as pool:
        times = []
        for read in (lambda: list(pool.map(np.max, parts)), lambda: matrix @ matrix[0]):
            for _ in range(3):
                start = time.perf_counter()
                read()
                times.append(time.perf_counter() - start)
    return memory.nbytes / min(times)


def eager_tokens(model: Any, prompt: list[int], count: int) -> list[int]:
    ids = torch.tensor([prompt])
    options = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None}
    return model.generate(ids, attention_mask=ids >= 0, **options)[0, len(prompt) :].tolist()


def seconds(call: Callable[[], Any]) -> float:
    time.sleep(0.3)  # for the last runner's threads to stop spinning
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def agreement(generator: Any, prompt: list[int], tokens: list[int]) -> Iterator[bool]:
    """Yields whether the generator predicts each of eager's tokens from the preceding ones."""
    generator.rewind()
    for fed, expected in zip(itertools.chain([prompt], tokens), tokens, strict=False):
        yield int(generator.feed(fed).argmax()) == expected


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=96)
    parser.add_argument("--turns", type=int, default=3)
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        args.model, dtype=torch.float32
    ).eval()
    chat = tokenizer.apply_chat_template(
        [{"role": "user", "content": PROMPT}], add_generation_prompt=True, tokenize=False
    )
    prompt, count = tokenizer.encode(chat), args.tokens
    ours = {
        precision or "float32": tessera.compile_generator(model, precision=precision)
        for precision in (None, "bf16", "int8-weights", "int4-weights")
    }
    runners: dict[str, Any] = {"eager": lambda n: eager_tokens(model, prompt, n)}
    runners |= {name: lambda n, g=g: list(g.generate(prompt, n)) for name, g in ours.items()}
    expected = runners["eager"](count)
    assert runners["float32"](count) == expected, "the greedy tokens differ from eager's"

    weight_bytes = 4 * sum(x.numel() for x in model.parameters())
    memory = allocate_weights(weight_bytes // 4096 * 4096)
    memory.view(np.float32)[:] = 1
    limits, times = [], {name: [] for name in runners}
    for _ in range(args.turns):
        limits.append(bandwidth(memory))
        for name, run in runners.items():
            times[name].append([seconds(lambda n=n, run=run: run(n)) for n in (1, count)])
    limit, rows = statistics.median(limits), []
    rates = {
        name: statistics.median((count - 1) / (b - a) for a, b in x) for name, x in times.items()
    }
    for name, rate in rates.items():
        first = 1e3 * statistics.median(a for a, _ in times[name])
        same = sum(agreement(ours[name], prompt, expected)) if name in ours else count
        share = f"{rate * weight_bytes / limit:.0%}" if name in ("eager", "float32") else ""
        rows.append(
            [
                name,
                f"{rate:.1f}",
                f"{rate / rates['eager']:.2f}x",
                share,
                f"{first:.0f}",
                f"{same} of {count}",
            ]
        )
    print(f"The prompt has {len(prompt)} tokens, and memory is read at {limit / 1e9:.1f} GB/s.\n")
    print(
        markdown_table(
            [
                "Decoder",
                "Tokens/s",
                "Times eager",
                "Of the memory's limit",
                "First token, ms",
                "Eager's choices",
            ],
            rows,
        )
    )


if __name__ == "__main__":
    main()
