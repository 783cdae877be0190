"""Runs each GPU kernel family on a small input of awkward size, against PyTorch on the CPU."""

import re
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from tessera_tvm.base.errors import TesseraError
from tessera_tvm.driver.api import compile

# The largest error that passes, as a share of the largest expected value.
_TOLERANCES = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


class Trial(NamedTuple):
    families: str  # those that it must use
    function: Callable[..., tuple[Tensor, ...]]
    shapes: tuple[tuple[int, ...], ...]
    dtype: torch.dtype = torch.float32


def _gemms(a: Tensor, b: Tensor, image: Tensor, filters: Tensor) -> tuple[Tensor, ...]:
    return (
        a @ b,
        a[:, :72] @ a[:, :72].t(),
        F.linear(b[:, 0], a),
        F.conv2d(image, filters, padding=1),
    )


def _attention(q: Tensor, kv: Tensor) -> tuple[Tensor, ...]:
    attend = F.scaled_dot_product_attention
    return attend(q, q, q, is_causal=True), attend(q[:, :, :1], kv, kv)


def _rows(x: Tensor) -> tuple[Tensor, ...]:
    pooled = F.max_pool2d(x[None, None], 3, 2)
    return x.softmax(1), F.layer_norm(x, x.shape[1:]), x.sum(0), x.amax(1), pooled, x.cumsum(1)


def _indexing(x: Tensor) -> tuple[Tensor, ...]:
    values, order = x.sort(dim=1, stable=True)
    moved = x.gather(1, order), x.scatter_add(1, order // 2, x), (x > 1).nonzero()
    parts = torch.cat([x[:, n : 2 * n + 1].erf() for n in range(11)], 1)
    return values, order, torch.searchsorted(values, x), *moved, parts


def _sequential(x: Tensor, weights: Tensor) -> tuple[Tensor, ...]:
    state, layer = x.new_zeros(1, 3, 6), [weights[0] / 4, weights[1] / 4]
    outputs = torch.gru(x, state, layer, False, 1, 0.0, False, False, False)[0]
    return outputs, torch.linalg.cholesky(x[0] @ x[0].t() + torch.eye(3))


_GEMMS = "matmul convolution", _gemms, ((70, 2048), (2048, 88), (1, 16, 9, 11), (24, 16, 3, 3))
_ATTENTION = "attention", _attention, ((1, 2, 70, 32), (1, 2, 1100, 32))
TRIALS = {
    "float32 GEMM": Trial("gemv " + _GEMMS[0], *_GEMMS[1:]),
    "float16 GEMM": Trial(*_GEMMS, torch.float16),
    "bfloat16 GEMM": Trial(*_GEMMS, torch.bfloat16),
    "float32 attention": Trial(*_ATTENTION),
    "float16 attention": Trial(*_ATTENTION, torch.float16),
    "reductions": Trial("rows reduction window scan", _rows, ((7, 1301),)),
    "indexing": Trial("sort search scatter nonzero concat pointwise check", _indexing, ((3, 301),)),
    "recurrent": Trial("recurrent fallback", _sequential, ((4, 3, 6), (2, 18, 6))),
}


def run(trial: Trial, target: str, emulate: bool = False) -> str:
    """Returns a description of the result, or raises if it is wrong. The third call is a replay."""
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(shape, generator=generator).to(trial.dtype) for shape in trial.shapes]
    model = compile(trial.function, tuple(inputs), target=target, emulate=emulate)
    used = set(re.findall(r"# plan: (\w+)", str(model.inspect("schedule"))))
    if missing := set(trial.families.split()) - used:
        raise RuntimeError(f"no kernel of the family {min(missing)} was tried")
    expected, worst = trial.function(*(x.float() for x in inputs)), 0.0
    for call in range(3):
        for n, (ours, theirs) in enumerate(zip(model(*inputs), expected, strict=True)):
            error = _error(ours, theirs)
            if not error <= _TOLERANCES[trial.dtype] * theirs.is_floating_point():
                raise RuntimeError(f"output {n} of call {call} is wrong by {error:.1e} of its peak")
            worst = max(worst, error)
    return f"the largest error is {worst:.1e}"


def run_all(target: str, emulate: bool = False) -> tuple[bool, str]:
    """Returns whether every trial passed, and a line for each."""
    passed, lines = True, []
    for name, trial in TRIALS.items():
        try:
            lines.append(f"{name}: {run(trial, target, emulate)}")
        except (TesseraError, RuntimeError) as error:
            passed = False
            lines.append(f"{name}: FAILED: {getattr(error, 'message', error)}")
    return passed, "\n".join(lines)


def _error(ours: Tensor, theirs: Tensor) -> float:
    if ours.shape != theirs.shape:
        return float("inf")
    return float((ours.double() - theirs).abs().max() / theirs.abs().max())
