"""The PyTorch front end: `torch.export`, then our own converter for each ATen operator."""

from __future__ import annotations

from typing import Any

from tessera_tvm.frontends.torch import converters as _converters  # noqa: F401 (fills the table)
from tessera_tvm.frontends.torch.export import export
from tessera_tvm.frontends.torch.program import import_program
from tessera_tvm.frontends.torch.table import Call, converts
from tessera_tvm.ir.imported import Imported

__all__ = ["Call", "converts", "import_torch"]


def import_torch(source: Any, example_inputs: Any = None, dynamic_shapes: Any = None) -> Imported:
    """Import a module, a function, an `ExportedProgram` or the path of a `.pt2` file.

    `example_inputs` is a tuple, a dict of keyword arguments or a lone tensor.
    """
    return import_program(export(source, example_inputs, dynamic_shapes))
