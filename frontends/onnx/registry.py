"""The table of converters, and the decorator that fills it."""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeVar

import onnx

from tessera_tvm.base.errors import ModelImportError
from tessera_tvm.frontends.ops import narrow
from tessera_tvm.frontends.table import Unsupported

Function = TypeVar("Function", bound=Callable[..., Any])
NarrowTypes = Literal["refused", "moved", "handled"]


@dataclass(frozen=True)
class Node:
    """What a converter with a keyword parameter named `node` is told about its use."""

    operator: str
    opset: int
    outputs: Sequence[str]  # an empty name is an output that is not wanted
    run: Callable[[onnx.GraphProto, Sequence[Any]], list[Any]]  # converts a subgraph in place

    def wants(self, output: int) -> bool:
        return output < len(self.outputs) and bool(self.outputs[output])

    def standing_for(self, operator: str) -> Node:
        """This use, for the converter of another operator that does part of the work."""
        return replace(self, operator=operator)


@dataclass(frozen=True)
class Converter:
    function: Callable[..., Any]
    signature: inspect.Signature
    since: int
    narrow_types: NarrowTypes

    def __call__(self, node: Node, inputs: list[Any], attributes: Mapping[str, Any]) -> list[Any]:
        parameters = self.signature.parameters
        accepted = {name for name, p in parameters.items() if p.kind is p.KEYWORD_ONLY} - {"node"}
        if unhandled := [name for name in attributes if name not in accepted]:
            raise Unsupported(f"with the attribute {', '.join(unhandled)}")
        narrow_type = next((x.dtype for x in inputs if isinstance(x, narrow.Narrow)), None)
        if narrow_type and self.narrow_types == "refused":
            raise Unsupported(f"with {narrow_type} tensors")
        if self.narrow_types == "moved":
            inputs = [narrow.stored(x) for x in inputs]
        keywords = {**attributes, "node": node} if "node" in parameters else attributes
        self._check_arguments(node, inputs, keywords)
        result = self.function(*inputs, **keywords)
        results = list(result) if isinstance(result, tuple) else [result]
        if narrow_type and self.narrow_types == "moved":
            return [narrow.tagged(x, narrow_type) for x in results]
        return results

    def _check_arguments(self, node: Node, inputs: list[Any], keywords: Mapping[str, Any]) -> None:
        try:
            self.signature.bind_partial(*inputs)
        except TypeError:
            raise Unsupported(f"with {len(inputs)} inputs") from None
        try:
            self.signature.bind(*inputs, **keywords)
        except TypeError as error:
            message = f"{node.operator} is {error}"
            raise ModelImportError(message, hints="check the model with onnx.checker") from None


_CONVERTERS: dict[tuple[str, str], list[Converter]] = defaultdict(list)


def converts(
    *operators: str, since: int = 1, narrow_types: NarrowTypes = "refused"
) -> Callable[[Function], Function]:
    """Register a converter for operators such as "Relu" or "com.microsoft::FastGelu".

    The node's inputs are its positional arguments, None where one is left out. Its attributes are
    keyword-only arguments, and any that the function does not name is refused. It returns a
    value, or a tuple for several outputs; a list is one sequence. It serves the opsets from
    `since` on, in place of any that was registered before it.
    `narrow_types` says what happens to `Narrow` inputs: "moved" passes their bits alone.
    Returning `NotImplemented` leaves the node to the operator's function body in ONNX.
    """

    def register(function: Function) -> Function:
        converter = Converter(function, inspect.signature(function), since, narrow_types)
        for operator in operators:
            domain, _, name = operator.rpartition("::")
            _CONVERTERS[domain, name].insert(0, converter)
        return function

    return register


def find(domain: str, name: str, opset: int) -> Converter | None:
    return next((c for c in _CONVERTERS.get((domain, name), ()) if c.since <= opset), None)


def registered() -> list[str]:
    """The names of the operators that have a converter."""
    return sorted(f"{domain}::{name}" if domain else name for domain, name in _CONVERTERS)


def choice(name: str, value: Any, *allowed: Any) -> Any:
    """An attribute's value, which is refused unless it is one of `allowed`."""
    if value not in allowed:
        raise Unsupported(f"with {name}={value!r}")
    return value
