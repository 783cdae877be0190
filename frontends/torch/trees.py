"""The nesting of a program's arguments and results, as the signature's plain data."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils import _pytree as pytree

from tessera_tvm.errors import ModelImportError
from tessera_tvm.runtime.signature import Tree
from tessera_tvm.runtime.structure import ClassName

_CACHE = "transformers.cache_utils:DynamicCache"


def _path(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def register_classes(value: Any) -> None:
    """Let export look inside the dataclasses and Hugging Face caches that `value` holds."""
    for leaf in pytree.tree_leaves(value):
        kind = type(leaf)
        if kind in pytree.SUPPORTED_NODES:
            continue
        if dataclasses.is_dataclass(kind):
            torch.export.register_dataclass(kind, serialized_type_name=f"{_path(kind)}@{id(kind)}")
            register_classes(leaf)
        elif _path(kind) == _CACHE:
            from transformers.integrations import executorch

            executorch.register_dynamic_cache_export_support()


def _refusal(kind: type, role: str) -> ModelImportError:
    return ModelImportError(
        f"a {kind.__qualname__} cannot be {role} of a compiled model",
        code="E_UNSUPPORTED_OP",
        hints=[
            "wrap the model to take and return tensors in tuples, lists, dicts or dataclasses",
            "for a Hugging Face model that needs no cache, pass use_cache=False",
        ],
    )


def _cache(spec: Any, children: tuple[Tree, ...], role: str) -> Tree:
    """A key-value cache, as the argument from which its constructor rebuilds it."""
    cache = spec.unflatten([torch.empty(1, 1, 1, 1)] * spec.num_leaves)
    if role != "a result" or any(layer.is_sliding for layer in cache.layers):
        raise _refusal(spec.type, role)
    pairs = zip(*(child.children for child in children), strict=True)
    layers = Tree("list", children=tuple(Tree("tuple", children=pair) for pair in pairs))
    return Tree("object", ClassName.of(spec.type), (layers,), ("ddp_cache_data",))


def tree(spec: Any, leaves: Iterator[Tree], role: str) -> Tree:
    """A pytree spec with `leaves` in its places. `role` is "an argument" or "a result"."""
    if spec.is_leaf():
        return next(leaves)
    kind, context = spec.type, spec.context
    children = tuple(tree(child, leaves, role) for child in spec.children())
    if kind is collections.namedtuple:
        return Tree("object", ClassName.of(context), children, tuple(context._fields))
    if pytree.is_structseq_class(kind):
        return Tree("object", ClassName.of(kind), children, kind.__match_args__)
    if issubclass(kind, tuple | list):
        return Tree("tuple" if issubclass(kind, tuple) else "list", children=children)
    if _path(kind) == _CACHE:
        return _cache(spec, children, role)
    if dataclasses.is_dataclass(kind) and not issubclass(kind, Mapping):
        present, absent = context
        nones = (Tree("constant"),) * len(absent)
        return Tree("object", ClassName.of(kind), children + nones, (*present, *absent))
    if issubclass(kind, Mapping) and all(isinstance(key, str | int) for key in context):
        if kind is dict or kind.__module__.startswith("torch.fx"):
            return Tree("dict", None, children, tuple(context))
        return Tree("object", ClassName.of(kind), children, tuple(context))
    raise _refusal(kind, role)
