"""The import phase: converts a model's traced graphs to one Relax function with a signature."""

from tessera_tvm.frontends.torch import converters as _converters  # noqa: F401 (fills the table)
