"""Maps ONNX's element type codes to and from the dtype names of NumPy and ml_dtypes."""

import re
from functools import cache

import onnx

from tessera_tvm.base.tensors import numpy_dtype
from tessera_tvm.frontends.ops.narrow import is_narrow
from tessera_tvm.frontends.table import Unsupported


@cache
def dtype_name(code: int) -> str:
    try:
        name = onnx.helper.tensor_dtype_to_np_dtype(code).name
    except KeyError:
        raise Unsupported(f"with the unknown element type {code}") from None
    if name == "object" or name.startswith("complex"):
        raise Unsupported(f"with {'string' if name == 'object' else name} tensors")
    return name


def dtype_code(name: str) -> int:
    return onnx.helper.np_dtype_to_tensor_dtype(numpy_dtype(name))


def storage_dtype(name: str) -> str:
    return "uint8" if is_narrow(name) else name


def bit_width(name: str) -> int:
    digits = re.search(r"\d+", name)
    return int(digits.group()) if digits else 8
