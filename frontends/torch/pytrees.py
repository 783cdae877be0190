"""Describes the nesting of a program's arguments and results with the signature's `Tree`s."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch

from tessera_tvm.base.errors import ModelImportError
from tessera_tvm.frontends.torch import internals
from tessera_tvm.frontends.torch.internals import pytree
from tessera_tvm.runtime.signature import Parameter, Tree
from tessera_tvm.runtime.structure import ClassName

_CACHE = "transformers.cache_utils:DynamicCache"
_ENCODER_DECODER_CACHE = "transformers.cache_utils:EncoderDecoderCache"
_LAYER = "transformers.cache_utils:DynamicLayer"
_WINDOW_LAYER = "transformers.cache_utils:DynamicSlidingWindowLayer"


def _path(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


_REGISTERED: ContextVar[list[type]] = ContextVar("registered")


@contextmanager
def temporary_registrations() -> Iterator[None]:
    """Undoes, on leaving, what `register_classes` added to PyTorch's pytree tables inside."""
    token = _REGISTERED.set(added := [])  # type: ignore[var-annotated]
    try:
        yield
    finally:
        _REGISTERED.reset(token)
        for kind in added:
            internals.unregister_pytree_class(kind)


def register_classes(value: object) -> None:
    """Lets export look inside the dataclasses, `UserDict`s and caches that `value` holds."""
    for leaf in pytree.tree_leaves(value):
        kind = type(leaf)
        if kind in pytree.SUPPORTED_NODES:
            continue
        if dataclasses.is_dataclass(kind):
            torch.export.register_dataclass(kind, serialized_type_name=f"{_path(kind)}@{id(kind)}")
            _REGISTERED.get().append(kind)
            register_classes(leaf)
        elif issubclass(kind, collections.UserDict):  # such as a tokenizer's BatchEncoding
            _register_mapping(kind)
            register_classes(leaf)
        elif _path(kind) == _CACHE:
            from transformers.integrations import executorch

            executorch.register_dynamic_cache_export_support()
            _REGISTERED.get().append(kind)


def _register_mapping(kind: type) -> None:
    pytree.register_pytree_node(
        kind,
        lambda x: (list(x.values()), list(x)),
        lambda values, keys: kind(dict(zip(keys, values, strict=True))),
        serialized_type_name=f"{_path(kind)}@{id(kind)}",
        flatten_with_keys_fn=lambda x: ([(pytree.MappingKey(k), x[k]) for k in x], list(x)),
    )
    _REGISTERED.get().append(kind)


def _are_plain(layers: Sequence[object]) -> bool:
    return all(_path(type(layer)) == _LAYER for layer in layers)


def is_cache(value: object) -> bool:
    return _path(type(value)) in (_CACHE, _ENCODER_DECODER_CACHE)


def _as_tuples(cache: Any) -> object:
    """Converts a cache that no constructor can rebuild to a tuple of tensors for each layer."""
    if _path(type(cache)) == _ENCODER_DECODER_CACHE:
        halves = [cache.self_attention_cache, cache.cross_attention_cache]
    elif is_cache(cache) and not _are_plain(cache.layers):
        halves = [cache]
    else:
        return cache
    layers = list(zip(*(half.layers for half in halves), strict=False))
    if any(_path(type(x)) not in (_LAYER, _WINDOW_LAYER) for layer in layers for x in layer):
        return cache
    return tuple(tuple(t for x in layer for t in (x.keys, x.values)) for layer in layers)


def exportable(result: object) -> object:
    """Converts a model's result to a form that export can look inside."""
    if any(map(is_cache, pytree.tree_leaves(result, is_cache))):
        result = pytree.tree_map(_as_tuples, result, is_leaf=is_cache)
    return result


def _refusal(kind: type, role: str) -> ModelImportError:
    return ModelImportError(
        f"a {kind.__qualname__} cannot be {role} of a compiled model",
        code="E_UNSUPPORTED_OP",
        hints=[
            "wrap the model to take and return tensors in tuples, lists, dicts or dataclasses",
            "for a Hugging Face model that needs no cache, pass use_cache=False",
        ],
    )


def _cache(spec: pytree.TreeSpec, children: tuple[Tree, ...], role: str) -> Tree:
    """Describes a key-value cache: it is read by attribute, and rebuilt by its constructor."""
    if not _are_plain(spec.unflatten([torch.empty(1, 1, 1, 1)] * spec.num_leaves).layers):
        raise _refusal(spec.type, role)
    pairs = list(zip(*(child.children for child in children), strict=True))
    if role == "a result":
        key, layers = "ddp_cache_data", [Tree("tuple", children=pair) for pair in pairs]
    else:
        key, layers = "layers", [Tree("object", _LAYER, pair, ("keys", "values")) for pair in pairs]
    return Tree("object", ClassName.of(spec.type), (Tree("list", children=tuple(layers)),), (key,))


def tree(spec: pytree.TreeSpec, leaves: Iterator[Tree], role: str) -> Tree:
    """Converts a pytree spec to a `Tree` of `leaves`. `role` is "an argument" or "a result"."""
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
    if not issubclass(kind, Mapping) and hasattr(kind, "__dataclass_fields__"):
        present, absent = context
        nones = (Tree("constant"),) * len(absent)
        return Tree("object", ClassName.of(kind), children + nones, (*present, *absent))
    if issubclass(kind, Mapping) and all(isinstance(key, str | int) for key in context):
        if kind is dict or kind.__module__.startswith("torch.fx"):
            return Tree("dict", None, children, tuple(context))
        return Tree("object", ClassName.of(kind), children, tuple(context))
    raise _refusal(kind, role)


def is_builtin(spec: pytree.TreeSpec) -> bool:
    """Whether a spec has only tuples, lists and dicts, and so needs no registered class."""
    return spec.is_leaf() or (
        spec.type in (tuple, list, dict) and all(map(is_builtin, spec.children()))
    )


def numbered(spec: pytree.TreeSpec, role: str) -> Tree:
    """Converts a pytree spec to a `Tree` whose leaves hold their own positions."""
    return tree(spec, (Tree("tensor", n) for n in itertools.count()), role)


def parameters(spec: pytree.TreeSpec, positional: Sequence[str]) -> tuple[Parameter, ...]:
    """Describes the parameters of a call, given the spec of a dict of its arguments."""
    whole = numbered(spec, "an argument")
    named = zip(map(str, whole.keys), whole.children, strict=True)
    return tuple(Parameter(name, part, name in positional) for name, part in named)


def with_leaves(whole: Tree, leaf: Callable[[int], Tree]) -> Tree:
    """Replaces each leaf of a `numbered` tree with `leaf(position)`."""
    if whole.kind == "tensor":
        return leaf(whole.value)
    return dataclasses.replace(whole, children=tuple(with_leaves(x, leaf) for x in whole.children))
