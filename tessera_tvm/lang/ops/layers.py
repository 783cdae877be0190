"""Layers: operators that hold parameters."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import numpy as np
import torch

from tessera_tvm.compiler.program import import_model
from tessera_tvm.frontends.ops import sorting
from tessera_tvm.lang import dims, dtypes, evaluation
from tessera_tvm.lang.axis_rules import divided
from tessera_tvm.lang.axis_rules import rows as by_rows
from tessera_tvm.lang.modules import Module, owned
from tessera_tvm.lang.operands import as_tensor, axis_of, dtype_of, floats, operator, widened
from tessera_tvm.lang.operators import Spec, defined, primitive
from tessera_tvm.lang.ops import elementwise
from tessera_tvm.lang.ops.creation import from_numpy, full, tensor
from tessera_tvm.lang.ops.nn import softmax
from tessera_tvm.lang.ops.shapes import gather
from tessera_tvm.lang.reachability import parameters_in
from tessera_tvm.lang.scope import choice, inside, mistake, scoped, wrong_option
from tessera_tvm.lang.tensors import Tensor, apply, cast
from tessera_tvm.runtime.listing import Listing

_ACTIVATIONS = ("gelu", "relu", "silu", "tanh", "sigmoid", "sin")
_ROUTERS = {"top2": 2, "topk": 2, "switch": 1}

_serials = itertools.count()


class Layer:
    def __init__(self, seed: int | None) -> None:
        """Without a seed, the nth layer that a process makes always has the same weights."""
        self._random = np.random.default_rng([1, next(_serials)] if seed is None else [0, seed])

    def _new(self, shape: tuple[int, ...], deviation: float, dtype: Any) -> Tensor:
        made = from_numpy(self._random.standard_normal(shape, np.float32) * deviation, dtype)
        made._is_parameter = True
        return made

    def parameters(self) -> list[Tensor]:
        return parameters_in(self)

    def to(self, device: str, emulate: bool = False) -> Self:
        """Move the parameters."""
        for parameter in self.parameters():
            if (moved := parameter.to(device, emulate)) is not parameter:
                parameter._take(moved)
        return self


class Mlp(Layer):
    """`weights[n]` has the shape (inputs, outputs), and `biases[n]` follows it."""

    def __init__(
        self, sizes: tuple[int, ...], activation: Any, dtype: str, seed: int | None
    ) -> None:
        super().__init__(seed)
        self.weights = [
            self._new(shape, shape[0] ** -0.5, dtype) for shape in itertools.pairwise(sizes)
        ]
        self.biases = [self._new((size,), 0, dtype) for size in sizes[1:]]
        self._activation = activation

    def __call__(self, x: Any) -> Tensor:
        with inside("mlp"):
            for depth, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
                x = (self._activation(x) if depth else x) @ weight + bias
        evaluation.settle([x._node])
        return x

    def inspect(self, level: str = "graph") -> Listing:
        """The IR at one level, for a batch of any size."""
        return import_model(self).lower(level)

    def _import_into_tessera(self, example_inputs: Any) -> Any:
        first = self.weights[0]
        batch = tensor(("batch", len(first)), first.dtype)
        given = batch if example_inputs is None else example_inputs
        return Module(lambda x: self(x), "mlp")._import_into_tessera(given)

    def __repr__(self) -> str:
        return f"<mlp {[len(self.weights[0]), *map(len, self.biases)]}>"


@operator
def mlp(
    in_dim: int,
    hidden: Any,
    out_dim: int,
    activation: Any = "gelu",
    *,
    dtype: Any = "fp32",
    seed: int | None = None,
) -> Mlp:
    """A layer to call: linear maps through the `hidden` sizes, with activations between."""
    sizes, name = dims.as_shape((in_dim, *dims.as_shape(hidden), out_dim)), dtypes.named(dtype)
    if not all(type(size) is int and size > 0 for size in sizes):
        raise mistake(f"an mlp cannot have the sizes {sizes}", "use positive whole numbers")
    if not callable(activation):
        activation = getattr(elementwise, choice("activation", activation, _ACTIVATIONS))
    layer = owned((sizes, name, seed), lambda: Mlp(sizes, activation, name, seed))  # type: ignore[arg-type]
    layer._activation = activation  # which may differ between a module's calls
    return layer


class Router(Layer):
    """`weights`, of shape (features, experts), are made at first use unless they were given."""

    def __init__(self, kind: str, k: int, weights: Tensor | None, seed: int | None) -> None:
        super().__init__(seed)
        self.kind, self.k, self.weights = kind, k, weights

    def gates(self, tokens: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """For each token and expert: whether it goes there, and with what weight."""
        features = tokens.shape[-1]
        if self.weights is None:
            self.weights = self._new((features, count), features**-0.5, tokens.dtype)
            self.to(tokens.device)
        if self.weights.shape != (features, count) or self.k > count:
            message = (
                f"a router of {self.weights._node.spec} cannot pick {self.k} of {count} experts"
            )
            message += f" for {features} features"
            raise mistake(message, "give each mixture a router of its own, and k experts or more")
        logits = widened(tokens) @ widened(self.weights)
        chosen = apply(_is_among_largest, logits, k=self.k)
        return chosen, softmax(
            logits if self.kind == "switch" else elementwise.where(chosen, logits, -math.inf)
        )

    def __repr__(self) -> str:
        return f"<router {self.kind}, k={self.k}>"


@operator
def router(
    kind: str = "top2", k: int | None = None, *, weights: Any = None, seed: int | None = None
) -> Router:
    """Sends each token to the `k` experts with the largest `token @ weights`.

    "top2" and "topk" weigh them by a softmax among the chosen. "switch" picks one, and weighs it
    by a softmax among all.
    """
    usual = _ROUTERS[choice("router", kind, _ROUTERS)]
    if k not in (None, usual) and not (kind == "topk" and type(k) is int and k > 0):
        raise wrong_option(
            f"a {kind} router cannot have k={k!r}", 'use "topk", with k of 1 or more'
        )
    if weights is not None:
        if seed is not None:
            raise wrong_option("a router with weights draws none", "give weights or a seed")
        return Router(kind, k or usual, as_tensor(weights), 0)
    return owned((kind, k, seed), lambda: Router(kind, k or usual, None, seed))


@divided(by_rows)
@defined
def _is_among_largest(logits: Any, k: int) -> Any:
    return (logits.topk(k).indices[..., None] == torch.arange(logits.shape[-1])).any(-2)


def _some_tokens(chosen: Spec) -> Spec:
    return Spec("int64", (dims.dim("_".join(["routed", *dims.names_in(chosen)])),))


@primitive(_some_tokens)
def _route(chosen: Any) -> Any:
    return sorting.true_positions(chosen)


@defined
def _combine(total: Any, rows: Any, results: Any) -> Any:
    return total.index_put((rows,), results, accumulate=True)


def mixture_of_experts(x: Any, experts: Sequence[Callable[..., Any]], router: Router) -> Tensor:
    """The weighted sum of what each token's experts make of it. Features lie along the last axis.

    An expert is called with its own tokens alone, as a matrix whose height the data decides.
    """
    (x,), experts = (
        floats("mixture_of_experts", x),
        list(experts) if isinstance(experts, Iterable) else [],
    )
    if not isinstance(router, Router) or not experts or not all(map(callable, experts)):
        hint = "give a list of layers or functions, and what op.router returned"
        raise wrong_option("a mixture needs experts and a router", hint)
    with scoped(is_nested=True):
        tokens, total = x.reshape(math.prod(x.shape[:-1]), x.shape[axis_of(x, -1)]), None
        chosen, gates = router.gates(tokens, len(experts))
        for number, expert in enumerate(experts):
            with inside(f"experts.{number}"):
                rows = apply(_route, chosen[:, number])
                result = as_tensor(expert(gather(tokens, rows)))
                is_like_others = total is None or result.shape[1:] == total.shape[1:]
                if result.shape[:-1] != rows.shape or not is_like_others:
                    message = f"expert {number} gives {result._node.spec}"
                    raise mistake(message, "return a row for each token, as wide as the others'")
                weighted = widened(result) * gather(gates[:, number : number + 1], rows)
                if total is None:
                    total = full((tokens.shape[0], result.shape[-1]), 0, weighted.dtype)
                total = apply(_combine, total, rows, cast(weighted, dtype_of(total)))
        assert total is not None
        mixed = cast(total, dtype_of(result)).reshape(*x.shape[:-1], total.shape[-1])
    evaluation.settle([mixed._node])
    return mixed
