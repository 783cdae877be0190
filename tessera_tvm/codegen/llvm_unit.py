"""Compiles TIR functions to object files with LLVM, through the cache of object files."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import tvm
import tvm_ffi
from tvm import tirx

from tessera_tvm.base import config
from tessera_tvm.base.cache import cache_key
from tessera_tvm.base.hashing import digest
from tessera_tvm.codegen.divisions import without_nested_lets
from tessera_tvm.codegen.object_cache import cached_object


def serialized(tir: tirx.PrimFunc | Sequence[tirx.PrimFunc]) -> bytes:
    """Returns all that the TIR holds. TVM's structural hash is quicker, but too weak for a key."""
    return str(tvm.ir.save_json(tvm_ffi.convert(tir))).encode()


def object_key(tir: bytes, llvm: tvm.target.Target) -> str:
    """Returns a key of serialized TIR, which reflects any change of model, option or schedule."""
    return cache_key(llvm, config.is_set("TESSERA_KERNEL_ASSERT"), digest(tir))


@dataclass(frozen=True)
class LlvmUnit:
    """The functions that `lower` returns, which LLVM compiles together into one object file.

    LLVM runs only if the cache has no object file under `key`, or if someone reads the code.
    """

    lower: Callable[[], Sequence[tirx.PrimFunc]]
    llvm: tvm.target.Target
    key: str | None = None

    def module(self) -> tvm.runtime.Module:
        build = tvm.get_global_func("target.build.llvm")
        with tvm.transform.PassContext():  # the user's is not in the key, so it must change nothing
            lowered = map(without_nested_lets, self.lower())
            functions = tvm.IRModule({str(f.attrs["global_symbol"]): f for f in lowered})
            return build(tirx.transform.LowerIntrin()(functions), self.llvm)

    def object_file(self) -> bytes:
        return cached_object(self.key, self._compile)

    def _compile(self) -> bytes:
        with tempfile.TemporaryDirectory(prefix="tessera-") as folder:
            self.module().write_to_file(str(path := Path(folder, "unit.o")))
            return path.read_bytes()
