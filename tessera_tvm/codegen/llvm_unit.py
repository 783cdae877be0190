"""Compiles TIR functions to object files with LLVM, through the cache of object files."""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import tvm
import tvm_ffi
from tvm import tirx

from tessera_tvm.base import config
from tessera_tvm.base.cache import cache_key
from tessera_tvm.codegen.object_cache import cached_object


def object_key(tir: tirx.PrimFunc | Sequence[tirx.PrimFunc], llvm: tvm.target.Target) -> str:
    """Returns a key of the TIR itself, which reflects any change of model, option or schedule."""
    checks_bounds = config.is_set("TESSERA_KERNEL_ASSERT")
    return cache_key(llvm, checks_bounds, tvm.ir.save_json(tvm_ffi.convert(tir)))


class LlvmUnit:
    """The functions that `lower` returns, which LLVM compiles together into one object file.

    LLVM runs only if the cache has no object file under `key`, or if someone reads the code.
    """

    def __init__(
        self,
        lower: Callable[[], Sequence[tirx.PrimFunc]],
        llvm: tvm.target.Target,
        key: str | None = None,
    ) -> None:
        self._lower, self._llvm, self._module = lower, llvm, None
        self._contents: bytes | None = None
        self._key = key

    def module(self) -> tvm.runtime.Module:
        if self._module is None:
            functions = tvm.IRModule({str(f.attrs["global_symbol"]): f for f in self._lower()})
            build = tvm.get_global_func("target.build.llvm")
            self._module = build(tirx.transform.LowerIntrin()(functions), self._llvm)
        return self._module

    def object_file(self) -> bytes:
        if self._contents is None:
            self._contents = cached_object(self._key, self._compile)
        return self._contents

    def _compile(self) -> bytes:
        with tempfile.TemporaryDirectory(prefix="tessera-") as folder:
            self.module().write_to_file(str(path := Path(folder, "unit.o")))
            return path.read_bytes()
