"""The ONNX converters, one operator family a file. Importing a file registers its converters.

Most models need only the common families, so the others are imported when an operator is not
among those. All the converters of one operator must be in one file.
"""

import importlib
import pkgutil
from functools import cache

from tessera_tvm.frontends.onnx import registry

_COMMON = """activation convolution creation elementwise indexing matmul normalization quantization
    quantized_gemm random reduction slicing views"""


@cache
def _import_common() -> set[str]:
    return {importlib.import_module(f"{__name__}.{name}").__name__ for name in _COMMON.split()}


@cache
def import_all() -> None:
    for family in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{family.name}")


def find(domain: str, name: str, opset: int) -> registry.Converter | None:
    """Returns an operator's converter, once the file that may hold it is wholly imported."""
    common, found = _import_common(), registry.find(domain, name, opset)
    if found is not None and found.module in common:
        return found
    import_all()
    return registry.find(domain, name, opset)
