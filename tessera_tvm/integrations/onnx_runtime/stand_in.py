"""Builds the package `onnxruntime` from Tessera's classes, for where it is not installed."""

from __future__ import annotations

import importlib
import os
from collections.abc import Iterator, Mapping
from importlib import metadata
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from tessera_tvm.base.options import require
from tessera_tvm.base.tensors import numpy_dtype
from tessera_tvm.integrations.onnx_runtime import exceptions
from tessera_tvm.integrations.onnx_runtime.environment import VERSION
from tessera_tvm.integrations.onnx_runtime.values import ELEMENT_TYPES

if TYPE_CHECKING:
    import torch

_DTYPES = {f"tensor({onnx_name})": name for onnx_name, name in ELEMENT_TYPES.values()}


def modules(names: Mapping[str, object]) -> dict[str, ModuleType]:
    """Returns the package, which exports `names`, and the submodules that libraries import."""
    native = {**names, **exceptions.CLASSES}
    contents: dict[str, Mapping[str, object]] = {
        "onnxruntime": {**names, "__version__": VERSION, "__path__": []},
        "onnxruntime.capi": {"__path__": []},
        "onnxruntime.capi._pybind_state": native,
        exceptions.NATIVE_MODULE: native,
        "onnxruntime.capi.onnxruntime_inference_collection": names,
        "onnxruntime.transformers": {"__path__": []},
        "onnxruntime.transformers.io_binding_helper": {"TypeHelper": TypeHelper},
    }
    made: dict[str, ModuleType] = {}
    for name, members in contents.items():
        spec = ModuleSpec(name, None, origin=__file__, is_package="__path__" in members)
        made[name] = module = ModuleType(name, "Tessera's stand-in for ONNX Runtime.")
        vars(module).update(members, __spec__=spec, __package__=spec.parent, __file__=__file__)
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(made[parent], child, module)
    return made


class TypeHelper:
    """Translates a type such as "tensor(float)", as Optimum asks of ONNX Runtime's helper."""

    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> type:
        return numpy_dtype(_dtype_name(ort_type)).type

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> torch.dtype:
        return getattr(importlib.import_module("torch"), _dtype_name(ort_type))


def _dtype_name(ort_type: str) -> str:
    require(ort_type in _DTYPES, "ort_type", ort_type, f"give one of: {', '.join(_DTYPES)}")
    return _DTYPES[ort_type]


class _Distribution(metadata.Distribution):
    def read_text(self, filename: str) -> str | None:
        description = f"Metadata-Version: 2.1\nName: onnxruntime\nVersion: {VERSION}\n"
        return {"METADATA": description, "top_level.txt": "onnxruntime\n"}.get(filename)

    def locate_file(self, path: str | os.PathLike[str]) -> Path:  # type: ignore[override]
        return Path(__file__).parent / path


class MetadataFinder(metadata.DistributionFinder):
    """On `sys.meta_path`, this makes `importlib.metadata` report that onnxruntime is installed."""

    def find_spec(self, *args: object, **kwargs: object) -> None:
        return None

    def find_distributions(
        self, context: metadata.DistributionFinder.Context | None = None
    ) -> Iterator[metadata.Distribution]:
        if context is None or (context.name or "onnxruntime").lower() == "onnxruntime":
            yield _Distribution()
