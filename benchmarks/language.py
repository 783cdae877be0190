"""Compares the tensor language with eager PyTorch on a training step, FFTs and attention."""

from __future__ import annotations

import importlib
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

import tessera_tvm as tessera
from benchmarks import memory
from benchmarks.common import in_fresh_process, markdown_table
from tessera_tvm import graph, op, tensor


def in_turns(*calls: Callable[[], Any], repeats: int) -> list[float]:
    """Times the calls in alternation, and returns the median milliseconds of each."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(7):
        for call, own in zip(calls, times, strict=True):
            time.sleep(0.3)  # lets the previous call's threads stop spinning
            call()
            for _ in range(repeats):
                start = time.perf_counter()
                call()
                own.append(1e3 * (time.perf_counter() - start))
    return list(map(statistics.median, times))


def training_steps() -> tuple[Callable[[], float], ...]:
    """Returns the example's training step in three forms: plain, compiled, and in PyTorch."""
    sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
    example = importlib.import_module("train_transformer")
    model, batch, half = example.Transformer(), example.sequences(0), example.LENGTH // 2
    twins = {id(p): torch.from_numpy(p.numpy()).requires_grad_() for p in model.loss.parameters()}
    optimizer, ids = torch.optim.Adam(twins.values(), lr=2e-3), torch.from_numpy(batch)

    def norm(x: torch.Tensor) -> torch.Tensor:
        return F.layer_norm(x, x.shape[-1:])

    def eager() -> float:
        x = F.embedding(ids[:, :-1], twins[id(model.tokens)]) + twins[id(model.positions)]
        for attention, mlp in zip(model.attentions, model.mlps, strict=True):
            *inner, out, up, down, up_bias, down_bias = (
                twins[id(p)] for p in (*attention, *mlp.weights, *mlp.biases)
            )
            normal = norm(x)
            heads = [(normal @ w).unflatten(-1, (example.HEADS, -1)).transpose(1, 2) for w in inner]
            x = (
                x
                + F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2)
                @ out
            )
            x = x + F.linear(F.gelu(F.linear(norm(x), up.T, up_bias)), down.T, down_bias)
        logits = norm(x[:, half:]) @ twins[id(model.output)]
        loss = F.cross_entropy(logits.flatten(0, 1), ids[:, half + 1 :].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    step = example.training_step(model)
    whole = tessera.compile(step, (batch,))
    for _ in range(3):
        np.testing.assert_allclose([float(step(batch)), whole(batch)], eager(), rtol=1e-3)
    return lambda: float(step(batch)), lambda: float(whole(batch)), eager


def transforms(length: int) -> tuple[Callable[[], Any], Callable[[], Any]]:
    theirs = torch.randn(length, dtype=torch.complex64)
    ours = tensor.from_numpy(theirs.numpy())
    np.testing.assert_allclose(op.fft(ours).numpy(), torch.fft.fft(theirs), atol=1e-5 * length**0.5)
    return lambda: op.fft(ours).numpy(), lambda: torch.fft.fft(theirs)


def attention_megabytes(length: int, with_gradients: bool) -> float:
    """Returns the peak memory that a first call adds, for four heads of 64 features."""
    q, k, v = (tensor.from_numpy(torch.randn(1, 4, length, 64)) for _ in "qkv")

    @graph.module
    def attend(q: Any, k: Any, v: Any) -> Any:
        result = op.flash_attention(q, k, v)
        return graph.backward((result * result).sum(), [q, k, v]) if with_gradients else result

    model = tessera.compile(attend, (q, k, v))
    arrays = [x.numpy() for x in (q, k, v)]
    before = memory.reset_peak()
    model(*arrays)
    return (memory.status("VmHWM") - before) / 1e6


def main() -> None:
    called, compiled, eager = in_turns(*training_steps(), repeats=10)
    timed = {"A training step": [called, eager], "The same, through `compile`": [compiled, eager]}
    for length in (1 << 16, 65537):
        timed[f"An FFT of {length:,} points"] = in_turns(*transforms(length), repeats=30)
    rows = [[name, f"{a:.2f}", f"{b:.2f}", f"{a / b:.2f}"] for name, (a, b) in timed.items()]
    print(markdown_table(["Work", "Tessera, ms", "PyTorch, ms", "Ratio"], rows), end="\n\n")
    rows = []
    for length in (2048, 4096, 8192):
        rows.append([str(length)])
        for with_gradients in (False, True):
            rows[-1].append(f"{in_fresh_process(attention_megabytes, length, with_gradients):.0f}")
    print(markdown_table(["Tokens", "Attention, MB", "With its gradients, MB"], rows))


if __name__ == "__main__":
    main()
