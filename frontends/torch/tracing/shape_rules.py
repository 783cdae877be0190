"""Keeps sizes symbolic through the operators whose own shape rules would fix them in tracing.

PyTorch unrolls a recurrent layer to find its result's shape, and a few other operators read sizes
as plain integers. While it traces, they get stand-ins.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch._decomp import decomposition_table
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.nn import functional as F

from tessera_tvm.frontends.torch.internals import is_fake
from tessera_tvm.frontends.torch.table import arguments, aten

_LAYERS = (aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input)
_KEY = torch._C.DispatchKey.CompositeImplicitAutograd
_PATCHING = threading.RLock()


def _recurrent(op: Any, unrolled: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    given = arguments(op, args, kwargs)
    x, axis = given["input"], int(given["batch_first"])
    if not is_fake(x) or get_proxy_mode() is not None:  # the values matter
        return unrolled(*args, **kwargs)
    first, *states = unrolled(*(given | {"input": x.narrow(axis, 0, 1)}).values())
    steps = x.transpose(0, axis).shape[:2]
    return first.new_empty(*steps, first.shape[2]).transpose(0, axis), *states


def _max_pool1d(x: Any, *geometry: Any, **named: Any) -> Any:
    return aten.max_pool1d_with_indices(x, *geometry, **named)[0]


def take_along_dim(x: Any, index: Any, dim: int | None = None) -> Any:
    if dim is None:
        return x.flatten().gather(0, index.flatten())
    if x.ndim == 0:
        return x.gather(dim, index % 1)
    sizes = list(torch.broadcast_shapes(x.sum(dim, True).shape, index.sum(dim, True).shape))
    sizes[dim] = -1
    return x.expand(sizes).gather(dim, index.expand(sizes) % x.shape[dim])


@contextmanager
def any_length() -> Iterator[None]:
    with _PATCHING, ExitStack() as stack:
        kernels: dict[Any, Any] = {
            op: partial(_recurrent, op, op.py_kernels[_KEY]) for op in _LAYERS
        }
        kernels[aten.max_pool1d.default] = _max_pool1d
        kernels[aten.take_along_dim.default] = take_along_dim
        for op, kernel in kernels.items():
            stack.callback(op._dispatch_cache.clear)
            stack.enter_context(_replaced(op.py_kernels, _KEY, kernel))
            stack.enter_context(_replaced(decomposition_table, op, kernel))
            op._dispatch_cache.clear()
        yield


def _decided(value: Any) -> Any:
    return bool(value) if isinstance(value, torch.SymBool) else value


@contextmanager
def deciding_flags() -> Iterator[None]:
    """Let attention take `is_causal=n > 1`, where PyTorch's argument parser wants a real bool."""
    attention = F.scaled_dot_product_attention

    def attend(*args: Any, **named: Any) -> Any:
        return attention(*map(_decided, args), **{k: _decided(x) for k, x in named.items()})

    with patch.object(F, "scaled_dot_product_attention", attend):
        yield


@contextmanager
def _replaced(table: dict[Any, Any], key: Any, value: Any) -> Iterator[None]:
    previous, table[key] = table.get(key), value
    try:
        yield
    finally:
        table[key] = previous
        if previous is None:
            del table[key]
