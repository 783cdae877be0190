"""Copies and lists the tensors in a PyTorch model's arguments, in whatever containers."""

import copy
import dataclasses
from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np
import torch

from tessera_tvm.frontends.torch.internals import pytree
from tessera_tvm.frontends.torch.tensors import as_example, as_tensor
from tessera_tvm.runtime import layouts
from tessera_tvm.runtime.signature import Layout

T = TypeVar("T")


def _attributes(value: object) -> dict[str, object] | None:
    """Returns the fields of a dataclass or a Hugging Face cache, which pytrees treat as leaves."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {x.name: getattr(value, x.name, None) for x in dataclasses.fields(value)}
    return dict(vars(value)) if type(value).__module__ == "transformers.cache_utils" else None


def copy_tensors(value: T, copier: Callable[[object], object] = as_example) -> T:
    """Copies the containers, and applies `copier` to each leaf. By default it copies tensors."""

    def copied(leaf: object) -> object:
        if (attributes := _attributes(leaf)) is None:
            return copier(leaf)
        holder = copy.copy(leaf)
        for name, item in attributes.items():
            object.__setattr__(holder, name, copy_tensors(item, copier))
        return holder

    return pytree.tree_map(copied, value)


def contents(value: object, path: str) -> Iterator[tuple[str, object]]:
    """Yields each tensor, array and number in a container, with its path."""
    for keys, leaf in pytree.tree_leaves_with_path(value):
        place = path + pytree.keystr(keys)
        if isinstance(leaf, torch.Tensor | np.ndarray | int | float):
            yield place, leaf
        for name, item in (_attributes(leaf) or {}).items():
            yield from contents(item, f"{place}.{name}")


def with_same_strides(value: object) -> object:
    """Copies a tensor with its exact strides, including gaps and broadcast axes."""
    x = as_tensor(value)
    if not isinstance(x, torch.Tensor):
        return x
    return x.new_empty(0).set_(x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride())


def with_layout(x: torch.Tensor, layout: Layout) -> torch.Tensor:
    """Copies `x` into that layout. A broadcast axis repeats the first of `x`'s slices."""
    shape = x.shape
    strides = layouts.strides(layout.order, layout.steps, shape)
    x = x[tuple(slice(None if stride else 1) for stride in strides)]
    return x.new_empty_strided(x.shape, strides).copy_(x).expand(shape)
