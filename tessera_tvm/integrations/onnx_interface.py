"""An ONNX model's inputs, outputs and metadata, which come from the cache when it has them."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass

from tessera_tvm.caching.onnx_source import OnnxSource
from tessera_tvm.caching.store import Json


@dataclass(frozen=True)
class NodeArg:
    """An input or output. Each size is a number, a name or None; an unknown rank gives `[]`."""

    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


@dataclass(frozen=True)
class Input:
    name: str
    type: str
    shape: list[int | str | None]  # for a sequence, these three describe its elements
    dtype: str | None  # None unless it holds numbers
    is_unranked: bool
    is_sequence: bool
    is_optional: bool
    is_read: bool  # by a node, or as an output
    role: str  # "required", "overridable" if it has an initializer, or "constant"

    def node_arg(self) -> NodeArg:
        return NodeArg(self.name, self.type, [] if self.is_sequence else list(self.shape))


class Interface:
    """Describes the model as it is once the symbolic dimensions named in `sizes` are fixed."""

    def __init__(self, source: OnnxSource, sizes: Mapping[str, int]) -> None:
        self.source, self.sizes = source, dict(sorted(sizes.items()))
        declared = self._fact("declared")
        names = {dim for x in declared["inputs"] for dim in x["shape"]}
        for name in (name for name in sizes if name not in names):
            # This is not an error, since one SessionOptions may serve several models.
            warnings.warn(f"no input has a dimension named {name!r} to override", stacklevel=3)
        self.inputs = [
            Input(**x | {"shape": [sizes.get(dim, dim) for dim in x["shape"]]})
            for x in declared["inputs"]
        ]
        self.output_names: list[str] = declared["outputs"]
        self.returns_only_tensors: bool = declared["returns_only_tensors"]

    def outputs(self) -> list[NodeArg]:
        return [NodeArg(*x) for x in self._fact("inferred_outputs", self.sizes)]

    def metadata(self) -> ModelMetadata:
        return ModelMetadata(*self._fact("metadata"))

    def _fact(self, function: str, *arguments: object) -> Json:
        """Returns what a function of `onnx_descriptions` says about the model."""

        def answer() -> Json:
            from tessera_tvm.integrations import onnx_descriptions

            return getattr(onnx_descriptions, function)(self.source.model(), *arguments)

        return self.source.fact(f"{function}{arguments}", answer)
