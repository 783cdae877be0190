"""The table of ONNX converters, and the decorator that registers one."""

from __future__ import annotations

import inspect
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, TypeVar

import onnx

from tessera_tvm.frontends.onnx.loading import invalid_model
from tessera_tvm.frontends.onnx.values import OnnxValue
from tessera_tvm.frontends.ops import narrow
from tessera_tvm.frontends.table import Unsupported

Function = TypeVar("Function", bound=Callable[..., object])
Option = TypeVar("Option")
NarrowTypes = Literal["refused", "moved", "handled"]


@dataclass(frozen=True)
class Node:
    """The node that is being converted. A converter asks for it with a keyword parameter `node`."""

    operator: str
    opset: int
    outputs: Sequence[str]  # an empty name is an output that is not wanted
    # Inlines a subgraph: takes its inputs, and returns its outputs.
    run: Callable[[onnx.GraphProto, Sequence[OnnxValue]], list[OnnxValue]]

    def wants(self, output: int) -> bool:
        return output < len(self.outputs) and bool(self.outputs[output])

    def as_operator(self, operator: str) -> Node:
        """Returns this node under another operator's name, to delegate to that one's converter."""
        return replace(self, operator=operator)


@dataclass(frozen=True)
class Converter:
    """A registered function, which converts an operator from the opset `since` on."""

    function: Callable[..., OnnxValue | tuple[OnnxValue, ...]]
    signature: inspect.Signature
    since: int
    narrow_types: NarrowTypes
    module: str  # the one that registered it, which need not have defined it
    # The numbers of inputs, each with the names of attributes, that are known to fit the signature.
    _bound: set[tuple[int, tuple[str, ...]]] = field(default_factory=set, compare=False)

    @property
    def is_built_in(self) -> bool:
        return self.module.startswith(f"{__package__}.converters.")

    def __call__(
        self, node: Node, inputs: list[OnnxValue], attributes: Mapping[str, object]
    ) -> list[OnnxValue]:
        keywords = (
            {**attributes, "node": node} if "node" in self.signature.parameters else attributes
        )
        if (use := (len(inputs), tuple(attributes))) not in self._bound:
            self._check_arguments(node, inputs, attributes, keywords)
            self._bound.add(use)
        narrow_type = next((x.dtype for x in inputs if isinstance(x, narrow.Narrow)), None)
        if narrow_type and self.narrow_types == "refused":
            raise Unsupported(f"with {narrow_type} tensors")
        if narrow_type and self.narrow_types == "moved":
            inputs = [narrow.stored(x) for x in inputs]
        result = self.function(*inputs, **keywords)
        results = list(result) if isinstance(result, tuple) else [result]
        if narrow_type and self.narrow_types == "moved":
            return [narrow.tagged(x, narrow_type) for x in results]
        return results

    def _check_arguments(
        self,
        node: Node,
        inputs: list[OnnxValue],
        attributes: Iterable[str],
        keywords: Mapping[str, object],
    ) -> None:
        parameters = self.signature.parameters
        accepted = {name for name, p in parameters.items() if p.kind is p.KEYWORD_ONLY} - {"node"}
        if unhandled := [name for name in attributes if name not in accepted]:
            raise Unsupported(f"with the attribute {', '.join(unhandled)}")
        try:
            self.signature.bind_partial(*inputs)
        except TypeError:
            raise Unsupported(f"with {len(inputs)} inputs") from None
        try:
            self.signature.bind(*inputs, **keywords)
        except TypeError as error:  # a required input or attribute is missing
            raise invalid_model(f"{node.operator} is {error}") from None


# By domain and name, the latest first. A user's converters win over any built-in one.
_CONVERTERS: dict[tuple[str, str], list[Converter]] = defaultdict(list)
_BUILT_IN: dict[tuple[str, str], list[Converter]] = defaultdict(list)


def converts(
    *operators: str,
    since: int = 1,
    narrow_types: NarrowTypes = "refused",
    attributes_of: Callable[..., object] | None = None,
) -> Callable[[Function], Function]:
    """Registers a converter for operators such as "Relu" or "com.microsoft::FastGelu".

    The node's inputs are the function's positional arguments, with None for one that is left out.
    Its attributes are keyword-only arguments, and any that the function does not name is refused.
    The function returns a value, or a tuple for several outputs; a list is one sequence. It may
    return `NotImplemented`, to have the operator expanded from its ONNX function body instead.

    Args:
        since: The first opset that the converter serves, in place of any registered before it.
        narrow_types: Whether `Narrow` inputs are "refused", "handled" by the function, or only
            "moved": the function then sees their stored bits, and its results get their dtype.
        attributes_of: Another converter, whose attributes this one takes as `**attributes`.
    """
    module = sys._getframe(1).f_globals.get("__name__", "")

    def register(function: Function) -> Function:
        if attributes_of is not None:
            own = inspect.signature(function).parameters.values()
            others = inspect.signature(attributes_of).parameters.values()
            merged = [p for p in own if p.kind is not p.VAR_KEYWORD]
            merged += [p for p in others if p.kind is p.KEYWORD_ONLY]
            vars(function)["__signature__"] = inspect.Signature(merged)  # others may inherit these
        converter = Converter(function, inspect.signature(function), since, narrow_types, module)
        for operator in operators:
            domain, _, name = operator.rpartition("::")
            (_BUILT_IN if converter.is_built_in else _CONVERTERS)[domain, name].insert(0, converter)
        return function

    return register


def find(domain: str, name: str, opset: int) -> Converter | None:
    """Looks among the converters that are registered so far. `converters.find` imports the rest."""
    candidates = (*_CONVERTERS.get((domain, name), ()), *_BUILT_IN.get((domain, name), ()))
    return next((c for c in candidates if c.since <= opset), None)


def registered() -> list[str]:
    """Returns the names of the operators whose converters are registered so far."""
    operators = {*_BUILT_IN, *_CONVERTERS}
    return sorted(f"{domain}::{name}" if domain else name for domain, name in operators)


def choice(name: str, value: object, *allowed: Option) -> Option:
    """Returns the value of the attribute `name`, and refuses the node unless it is `allowed`."""
    for option in allowed:
        if option == value:
            return option
    raise Unsupported(f"with {name}={value!r}")
