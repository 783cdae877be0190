"""Reads inputs that `torch.save` wrote, without running any code that the file holds."""

from __future__ import annotations

import pickle
from collections.abc import Iterator, Mapping

import numpy as np

from tessera_tvm.base.tensors import is_torch, to_numpy


def read(path: str, name: str | None) -> list[tuple[str | None, np.ndarray]]:
    """Returns the file's tensors in order, each with any name. A bad file raises ValueError."""
    try:
        import torch
    except ImportError:
        raise ValueError("torch.save wrote it, and PyTorch is not installed") from None
    try:
        with open(path, "rb") as file:
            value = torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        problem = "it holds more than tensors in dicts, tuples and lists, so loading could run code"
        raise ValueError(problem) from error
    except Exception as error:  # unpickling damaged data may raise anything
        raise ValueError("it is damaged, or torch.save did not write it") from error
    return list(_leaves(value, name))


def _leaves(value: object, name: str | None) -> Iterator[tuple[str | None, np.ndarray]]:
    """Nested tensors are named as torch.export names them: `batch_ids`, or `images_0`."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _leaves(item, f"{name}_{key}".lower() if name else str(key))
    elif isinstance(value, tuple | list):
        for index, item in enumerate(value):
            yield from _leaves(item, name and f"{name}_{index}".lower())
    elif is_torch(value) or isinstance(value, int | float):
        try:
            yield name, to_numpy(value)
        except (TypeError, AttributeError, RuntimeError) as error:
            problem = "it holds a tensor that is sparse, quantized or without data"
            raise ValueError(problem) from error
    else:
        raise ValueError(f"{name or 'an item'} is a {type(value).__name__}, not a tensor")
