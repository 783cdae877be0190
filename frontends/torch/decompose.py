"""Expands one call that has no converter into simpler operators."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch._decomp import decomposition_table
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx

from tessera_tvm.frontends.torch.fx.functionalize import is_pure
from tessera_tvm.frontends.torch.internals import OpOverload
from tessera_tvm.frontends.torch.table import aten, overloads
from tessera_tvm.frontends.torch.tracing import size_conditions

Function = TypeVar("Function", bound=Callable[..., Any])

_LOG = logging.getLogger(__name__)

DECOMPOSITIONS: dict[OpOverload, Callable[..., Any]] = {}


def decomposes(*operators: Any) -> Callable[[Function], Function]:
    """Register PyTorch code that computes operators, where PyTorch has none that suits us."""

    def register(function: Function) -> Function:
        for operator in operators:
            DECOMPOSITIONS.update(dict.fromkeys(overloads(operator), function))
        return function

    return register


def definitions(op: OpOverload) -> Iterator[Callable[..., Any]]:
    if op in DECOMPOSITIONS:
        yield DECOMPOSITIONS[op]
    if op._can_decompose():  # what eager PyTorch itself runs
        yield op.decompose
    if op in decomposition_table:
        yield decomposition_table[op]


def pure_graph(run: Callable[..., Any], examples: Sequence[Any]) -> GraphModule:
    """The graph of a function, without writes to tensors."""
    with torch.no_grad(), size_conditions.watching():
        module = make_fx(run, tracing_mode="fake")(*examples)
        if not is_pure(module):
            pure = dispatch_functionalize(module, FunctionalTensorMode())
            module = make_fx(lambda *values: pure(*values), tracing_mode="fake")(*examples)
    module.graph.eliminate_dead_code(
        lambda node: node.is_impure() or node.target is aten._linalg_check_errors.default
    )
    return module


def traced(run: Callable[..., Any], examples: Sequence[Any]) -> GraphModule | None:
    """As `pure_graph`, or None if PyTorch cannot trace one."""
    try:
        module = pure_graph(run, examples)
    except Exception:  # a definition may not handle these arguments, or symbolic sizes
        _LOG.debug("a decomposition could not be traced", exc_info=True)
        return None
    return module if is_pure(module) else None


def _apply(definition: Callable[..., Any], node: Node) -> Callable[..., Any]:
    def run(*values: Any) -> Any:
        given = dict(zip(node.all_input_nodes, values, strict=True))
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), given.__getitem__)
        result = definition(*args, **kwargs)
        if result is NotImplemented:
            raise NotImplementedError
        return tuple(result) if isinstance(result, tuple) else result  # not a named tuple

    return run


def expansion(op: OpOverload, node: Node) -> GraphModule | None:
    """A graph that computes `node` from `node.all_input_nodes` without `op`, if there is one."""
    for definition in definitions(op):
        module = traced(_apply(definition, node), [x.meta["val"] for x in node.all_input_nodes])
        if module is not None and all(inner.target is not op for inner in module.graph.nodes):
            return module
    return None
