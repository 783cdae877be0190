"""The converters, one operator family a file. Importing them fills the table."""

from tessera_tvm.frontends.onnx.converters import (  # noqa: F401
    activation,
    creation,
    elementwise,
    gathers,
    norms,
    products,
    reductions,
    slicing,
    views,
    windows,
)
