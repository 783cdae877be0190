"""Keeps sizes symbolic through the operators whose own shape rules would fix them in tracing.

PyTorch unrolls a recurrent layer to find its result's shape, and a few other operators read sizes
as plain integers. During a trace, the kernels here replace theirs.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial, reduce
from typing import Any
from unittest.mock import patch

import torch
from torch.nn import functional as F

from tessera_tvm.frontends.torch import internals
from tessera_tvm.frontends.torch.internals import OpOverload, is_fake
from tessera_tvm.frontends.torch.operators import arguments, aten
from tessera_tvm.frontends.torch.tracing.lock import TRACING_LOCK

_LAYERS = (aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input)


def _recurrent(
    op: OpOverload, unrolled: Callable[..., Any], *args: object, **kwargs: object
) -> object:
    """Finds the shapes of a recurrent layer's results by running a single step."""
    given = arguments(op, args, kwargs)
    x, axis = given["input"], int(given["batch_first"])
    if not is_fake(x) or internals.is_recording():  # then values matter, and not only shapes
        return unrolled(*args, **kwargs)
    first, *states = unrolled(*(given | {"input": x.narrow(axis, 0, 1)}).values())
    steps = x.transpose(0, axis).shape[:2]
    return first.new_empty(*steps, first.shape[2]).transpose(0, axis), *states


def _max_pool1d(x: torch.Tensor, *geometry: object, **named: object) -> torch.Tensor:
    return aten.max_pool1d_with_indices(x, *geometry, **named)[0]


def take_along_dim(x: torch.Tensor, index: torch.Tensor, dim: int | None = None) -> torch.Tensor:
    """Computes `torch.take_along_dim` without reading a size as an int."""
    if dim is None:
        return x.flatten().gather(0, index.flatten())
    if x.ndim == 0:
        return x.gather(dim, index % 1)
    sizes = list(torch.broadcast_shapes(x.sum(dim, True).shape, index.sum(dim, True).shape))
    sizes[dim] = -1
    return x.expand(sizes).gather(dim, index.expand(sizes) % x.shape[dim])


def pad_sequence(
    sequences: list[torch.Tensor], batch_first: bool = False, fill: float = 0, side: str = "right"
) -> torch.Tensor:
    """Computes `pad_sequence` without asking which sequence is the longest."""
    longest, rows = reduce(torch.sym_max, (x.shape[0] for x in sequences)), []
    for x in sequences:
        parts = [x, x.new_full((longest - x.shape[0], *x.shape[1:]), fill)]
        rows.append(torch.cat(parts if side == "right" else parts[::-1]).to(sequences[0].dtype))
    return torch.stack(rows, 0 if batch_first else 1)


@contextmanager
def symbolic_kernels() -> Iterator[None]:
    """Installs the kernels above in place of PyTorch's."""
    with TRACING_LOCK, ExitStack() as stack:
        kernels: tuple[tuple[OpOverload, Callable[..., object]], ...] = (
            *((op, partial(_recurrent, op, internals.python_kernel(op))) for op in _LAYERS),
            (aten.max_pool1d.default, _max_pool1d),
            (aten.take_along_dim.default, take_along_dim),
            (aten.pad_sequence.default, pad_sequence),
        )
        for op, kernel in kernels:
            stack.enter_context(internals.override_python_kernel(op, kernel))
        yield


def _as_bool(value: object) -> object:
    return bool(value) if isinstance(value, torch.SymBool) else value


def allow_symbolic_flags() -> AbstractContextManager[object]:
    """Lets attention take `is_causal=n > 1`, where PyTorch's argument parser wants a real bool."""
    attention: Callable[..., torch.Tensor] = F.scaled_dot_product_attention

    def attend(*args: object, **kwargs: object) -> torch.Tensor:
        return attention(*map(_as_bool, args), **{k: _as_bool(x) for k, x in kwargs.items()})

    return patch.object(F, "scaled_dot_product_attention", attend)
