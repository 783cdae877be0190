"""Layers: operators that hold parameters."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Self

import numpy as np
import torch

from tessera_tvm.compiler.program import import_model
from tessera_tvm.frontends.ops import sorting
from tessera_tvm.ir.imported import ImportedModel
from tessera_tvm.ir.types import Value
from tessera_tvm.lang import dims, dtypes, evaluation
from tessera_tvm.lang.axis_rules import rowwise
from tessera_tvm.lang.calls import make_once
from tessera_tvm.lang.errors import one_of, option_error, shape_error
from tessera_tvm.lang.modules import Module
from tessera_tvm.lang.operands import as_floats, as_tensor, axis_of, dtype_of, operator, widen
from tessera_tvm.lang.operators import Spec, define
from tessera_tvm.lang.ops import elementwise
from tessera_tvm.lang.ops.creation import from_numpy, full, tensor
from tessera_tvm.lang.ops.linalg import matmul
from tessera_tvm.lang.ops.nn import softmax
from tessera_tvm.lang.ops.shapes import gather
from tessera_tvm.lang.reachability import parameters_in
from tessera_tvm.lang.scope import deferred, named_scope
from tessera_tvm.lang.tensors import Tensor, TensorLike, apply, cast
from tessera_tvm.runtime.listing import Listing

Function = Callable[[Tensor], Tensor]

_ACTIVATIONS = ("gelu", "relu", "silu", "tanh", "sigmoid", "sin")
_ROUTERS = {"top2": 2, "topk": 2, "switch": 1}  # the default k of each kind

_serials = itertools.count()


class Layer:
    def __init__(self, seed: int | None) -> None:
        """Without a seed, the nth layer that a process makes always has the same weights."""
        self._random = np.random.default_rng([1, next(_serials)] if seed is None else [0, seed])

    def _new_parameter(self, shape: tuple[int, ...], deviation: float, dtype: str) -> Tensor:
        made = from_numpy(self._random.standard_normal(shape, np.float32) * deviation, dtype)
        made._is_parameter = True
        return made

    def parameters(self) -> list[Tensor]:
        return parameters_in(self)

    def to(self, device: str, emulate: bool = False) -> Self:
        """Moves the parameters to a device, in place."""
        for parameter in self.parameters():
            if (moved := parameter.to(device, emulate)) is not parameter:
                parameter._take_value_of(moved)
        return self


class Mlp(Layer):
    """A multilayer perceptron. Layer n computes `x @ weights[n] + biases[n]`."""

    def __init__(
        self, sizes: dims.Shape, activation: Function, dtype: str, seed: int | None
    ) -> None:
        super().__init__(seed)
        shapes = itertools.pairwise(sizes)
        self.weights = [self._new_parameter(x, x[0] ** -0.5, dtype) for x in shapes]
        self.biases = [self._new_parameter((size,), 0, dtype) for size in sizes[1:]]
        self._activation = activation

    def __call__(self, x: TensorLike) -> Tensor:
        with named_scope("mlp"):
            x = matmul(x, self.weights[0]) + self.biases[0]
            for weight, bias in zip(self.weights[1:], self.biases[1:], strict=True):
                x = self._activation(x) @ weight + bias
        evaluation.flush([x._node])
        return x

    def inspect(self, level: str = "graph") -> Listing:
        """Returns the IR at one level, for a batch of any size."""
        return import_model(self).lower(level)

    def _import_into_tessera(self, example_inputs: object) -> Callable[[], ImportedModel]:
        first = self.weights[0]
        batch = tensor(("batch", len(first)), first.dtype)
        given = batch if example_inputs is None else example_inputs
        return Module(lambda x: self(x), "mlp")._import_into_tessera(given)

    def __repr__(self) -> str:
        return f"<mlp {[len(self.weights[0]), *map(len, self.biases)]}>"


@operator
def mlp(
    in_dim: int,
    hidden: int | Sequence[int],
    out_dim: int,
    activation: str | Function = "gelu",
    *,
    dtype: dtypes.DTypeLike = "fp32",
    seed: int | None = None,
) -> Mlp:
    """Returns a layer of linear maps through the `hidden` sizes, with activations in between."""
    sizes, name = dims.as_shape((in_dim, *dims.as_shape(hidden), out_dim)), dtypes.canonical(dtype)
    if not all(type(size) is int and size > 0 for size in sizes):
        raise shape_error(f"an mlp cannot have the sizes {sizes}", "use positive whole numbers")
    if callable(activation):
        function = activation
    else:
        function = getattr(elementwise, one_of("activation", activation, _ACTIVATIONS))
    layer = make_once((sizes, name, seed), lambda: Mlp(sizes, function, name, seed))
    layer._activation = function  # a module reuses the layer, but may change the activation
    return layer


class Router(Layer):
    """Assigns tokens to experts. Its (features, experts) `weights` are made on first use."""

    def __init__(self, kind: str, k: int, weights: Tensor | None, seed: int | None) -> None:
        super().__init__(seed)
        self.kind, self.k, self.weights = kind, k, weights

    def gates(self, tokens: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Returns, for each token and expert, whether the token goes there and with what weight."""
        features = tokens.shape[-1]
        if self.weights is None:
            self.weights = self._new_parameter((features, count), features**-0.5, tokens.dtype)
            self.to(tokens.device)
        if self.weights.shape != (features, count) or self.k > count:
            what = f"{self.k} of {count} experts for {features} features"
            message = f"a router of {self.weights._node.spec} cannot pick {what}"
            raise shape_error(message, "give each mixture its own router, and at least k experts")
        logits = widen(tokens) @ widen(self.weights)
        chosen = apply(_is_among_largest, logits, k=self.k)
        eligible = logits if self.kind == "switch" else elementwise.where(chosen, logits, -math.inf)
        return chosen, softmax(eligible)

    def __repr__(self) -> str:
        return f"<router {self.kind}, k={self.k}>"


@operator
def router(
    kind: str = "top2",
    k: int | None = None,
    *,
    weights: TensorLike | None = None,
    seed: int | None = None,
) -> Router:
    """Returns a router that sends each token to the `k` experts with the largest `token @ weights`.

    "top2" and "topk" weigh them by a softmax among the chosen. "switch" picks one, and weighs it
    by a softmax among all.
    """
    usual = _ROUTERS[one_of("router", kind, _ROUTERS)]
    if k not in (None, usual) and not (kind == "topk" and type(k) is int and k > 0):
        raise option_error(f"a {kind} router cannot have k={k!r}", 'use "topk", with k above 0')
    if weights is not None:
        if seed is not None:
            raise option_error("a router with weights needs no seed", "give one or the other")
        return Router(kind, k or usual, as_tensor(weights), 0)
    return make_once((kind, k, seed), lambda: Router(kind, k or usual, None, seed))


@define(axes=rowwise)
def _is_among_largest(logits: torch.Tensor, k: int) -> torch.Tensor:
    return (logits.topk(k).indices[..., None] == torch.arange(logits.shape[-1])).any(-2)


def _routed_spec(chosen: Spec) -> Spec:
    """The data decides how many tokens an expert gets, so that is a new symbolic size."""
    return Spec("int64", (dims.dim("_".join(["routed", *dims.names_in(chosen)])),))


@define(infer=_routed_spec)
def _route(chosen: Value) -> Value:
    return sorting.true_positions(chosen)


@define()
def _combine(total: torch.Tensor, rows: torch.Tensor, results: torch.Tensor) -> torch.Tensor:
    return total.index_put((rows,), results, accumulate=True)


def mixture_of_experts(x: TensorLike, experts: Sequence[Function], router: Router) -> Tensor:
    """Sums the weighted outputs of each token's experts. Features lie along the last axis.

    An expert is called with its own tokens alone, as a matrix whose height depends on the data.
    """
    (x,) = as_floats("mixture_of_experts", x)
    experts = list(experts) if isinstance(experts, Iterable) else []
    if not isinstance(router, Router) or not experts or not all(map(callable, experts)):
        hint = "give a list of layers or functions, and what op.router returned"
        raise option_error("a mixture needs experts and a router", hint)
    with deferred():
        tokens, total = x.reshape(math.prod(x.shape[:-1]), x.shape[axis_of(x, -1)]), None
        chosen, gates = router.gates(tokens, len(experts))
        for number, expert in enumerate(experts):
            with named_scope(f"experts.{number}"):
                rows = apply(_route, chosen[:, number])
                result = as_tensor(expert(gather(tokens, rows)))
                is_like_others = total is None or result.shape[1:] == total.shape[1:]
                if result.shape[:-1] != rows.shape or not is_like_others:
                    hint = "return a row for each token, as wide as the other experts' rows"
                    raise shape_error(f"expert {number} gives {result._node.spec}", hint)
                weighted = widen(result) * gather(gates[:, number : number + 1], rows)
                if total is None:
                    total = full((tokens.shape[0], result.shape[-1]), 0, weighted.dtype)
                total = apply(_combine, total, rows, cast(weighted, dtype_of(total)))
        assert total is not None
        mixed = cast(total, dtype_of(result)).reshape(*x.shape[:-1], total.shape[-1])
    evaluation.flush([mixed._node])
    return mixed
