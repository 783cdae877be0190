"""Compares a compiled model with eager PyTorch."""

import copy

import torch

import tessera_tvm as tessera


def check(model, *calls, dynamic_shapes=None, **tolerance):
    """Compile for the first call's inputs, then make every call on both. Returns the model."""
    eager = copy.deepcopy(model)
    compiled = tessera.compile(model, calls[0], dynamic_shapes=dynamic_shapes)
    for inputs in calls:
        with torch.no_grad():
            expected = eager(*copy.deepcopy(inputs))
        torch.testing.assert_close(compiled(*inputs), expected, equal_nan=True, **tolerance)
    return compiled


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))
