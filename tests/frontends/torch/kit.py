"""Compares a compiled model with eager PyTorch."""

import collections
import copy
import types

import numpy as np
import torch

import tessera_tvm as tessera


def check(model, *calls, dynamic_shapes=None, **tolerance):
    """Compiles for the first call, compares every call with eager, and returns the model."""
    eager = copy.deepcopy(model)
    compiled = tessera.compile(model, calls[0], dynamic_shapes=dynamic_shapes)
    for inputs in calls:
        with torch.no_grad():
            expected = eager(*copy.deepcopy(inputs))
        torch.testing.assert_close(compiled(*inputs), expected, equal_nan=True, **tolerance)
    return compiled


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def contents(value):
    """Snapshots a module as data, which stays equal only if nothing is changed or replaced."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return id(value), type(value), value.shape, repr(value.tolist())
    if isinstance(value, dict):
        return id(value), {key: contents(item) for key, item in value.items()}
    if isinstance(value, list | tuple | collections.deque):
        return id(value), [contents(item) for item in value]
    if hasattr(value, "__dict__") and not isinstance(value, types.FunctionType | type):
        return contents(vars(value))
    return repr(value)
