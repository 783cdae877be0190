"""Keeps the length of a recurrent layer's sequence symbolic while PyTorch traces.

PyTorch works out these layers' result shapes by unrolling them, which fixes the length.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._subclasses.fake_tensor import is_fake
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from tessera_tvm.frontends.torch.table import arguments, aten

_LAYERS = (aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input)
_KEY = torch._C.DispatchKey.CompositeImplicitAutograd
_PATCHING = threading.RLock()


def _results(op: Any, unrolled: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    given = arguments(op, args, kwargs)
    x, axis = given["input"], int(given["batch_first"])
    if not is_fake(x) or get_proxy_mode() is not None:  # the values matter
        return unrolled(*args, **kwargs)
    first, *states = unrolled(*(given | {"input": x.narrow(axis, 0, 1)}).values())
    steps = x.transpose(0, axis).shape[:2]
    return first.new_empty(*steps, first.shape[2]).transpose(0, axis), *states


@contextmanager
def any_length() -> Iterator[None]:
    with _PATCHING:
        unrolled = {op: op.py_kernels[_KEY] for op in _LAYERS}
        try:
            _install({op: partial(_results, op, kernel) for op, kernel in unrolled.items()})
            yield
        finally:
            _install(unrolled)


def _install(kernels: dict[Any, Any]) -> None:
    for op, kernel in kernels.items():
        op.py_kernels[_KEY] = decomposition_table[op] = kernel
        op._dispatch_cache.clear()
