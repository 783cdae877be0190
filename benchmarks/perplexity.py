"""Measures what quantizing costs a language model, as perplexity on a text and divergence.

The text is cut into windows, which are scored separately by compiled generators. Every token but
the first of each window counts.
"""

from __future__ import annotations

import argparse
import math
import pydoc_data.topics
import time
from pathlib import Path

import numpy as np
import torch
import transformers

import tessera_tvm as tessera
from benchmarks.common import markdown_table
from tessera_tvm.generation.decoder import Decoder, Feed

VARIANTS: dict[str, dict[str, str]] = {
    "float32": {},
    "int8-weights": {"precision": "int8-weights"},
    "int4-weights": {"precision": "int4-weights"},
    "int4-weights, calibrated": {"precision": "int4-weights", "calibration": "sample"},
}


def log_probabilities(decoder: Decoder, window: np.ndarray) -> torch.Tensor:
    """Returns the prediction that follows each token of the window but the last."""
    sequence, count = decoder.cache.add(), len(window) - 1
    logits = decoder.feed([Feed(sequence, window[:-1], np.arange(count), count)])
    decoder.cache.free(sequence)
    return torch.from_numpy(logits).log_softmax(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="by default, Python's own reference")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=6144, help="the most that are read")
    parser.add_argument("--window", type=int, default=512)
    parser.add_argument("--only", nargs="+", choices=list(VARIANTS)[1:], help="besides float32")
    args = parser.parse_args()

    text = args.text.read_text() if args.text else "\n".join(pydoc_data.topics.topics.values())
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    tokens = np.array(tokenizer(text, truncation=True, max_length=args.tokens).input_ids)
    windows = [tokens[n : n + args.window] for n in range(0, len(tokens) - 1, args.window)]
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)

    decoders, seconds = {}, {}
    for name in "float32", *(args.only or list(VARIANTS)[1:]):
        start = time.perf_counter()
        generator = tessera.compile_generator(model.eval(), args.window, **VARIANTS[name])
        decoders[name], seconds[name] = Decoder(generator.model), time.perf_counter() - start
    losses, divergences = dict.fromkeys(decoders, 0.0), dict.fromkeys(decoders, 0.0)
    for window in windows:
        for name, decoder in decoders.items():
            ours = log_probabilities(decoder, window)
            if name == "float32":
                exact, probabilities = ours, ours.exp()
            losses[name] -= float(ours[np.arange(len(ours)), window[1:]].sum())
            divergences[name] += float((probabilities * (exact - ours)).sum())

    count = sum(len(window) - 1 for window in windows)
    header = ["Weights", "MB", "Perplexity", "Increase", "KL divergence", "Compiling, s"]
    rows = [
        [
            name,
            f"{decoder.model._artifact.weights.nbytes / 1e6:.0f}",
            f"{math.exp(losses[name] / count):.2f}",
            f"{math.expm1((losses[name] - losses['float32']) / count):.1%}",
            f"{divergences[name] / count:.4f}",
            f"{seconds[name]:.0f}",
        ]
        for name, decoder in decoders.items()
    ]
    print(f"{count} tokens, in windows of {args.window}.\n\n{markdown_table(header, rows)}")


if __name__ == "__main__":
    main()
