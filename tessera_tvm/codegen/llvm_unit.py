"""Functions that LLVM compiles together."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import tvm
from tvm import tirx

from tessera_tvm.base import config
from tessera_tvm.codegen import object_cache


class Unit:
    """LLVM runs only if the cache lacks the object file, or someone reads the code."""

    def __init__(self, lower: Callable[[], Sequence[Any]], llvm: Any, key: str | None) -> None:
        self._lower, self._llvm, self._module = lower, llvm, None
        self._contents: bytes | None = None
        self._key = None if config.is_set("TESSERA_DISABLE_CACHE") else key

    def module(self) -> Any:
        if self._module is None:
            functions = tvm.IRModule({str(f.attrs["global_symbol"]): f for f in self._lower()})
            build = tvm.get_global_func("target.build.llvm")
            self._module = build(tirx.transform.LowerIntrin()(functions), self._llvm)
        return self._module

    def object_file(self) -> bytes:
        self._contents = (
            self._contents
            or (object_cache.find(self._key) if self._key else None)
            or self._compile()
        )
        return self._contents

    def _compile(self) -> bytes:
        with tempfile.TemporaryDirectory(prefix="tessera-") as folder:
            self.module().write_to_file(str(path := Path(folder, "unit.o")))
            contents = path.read_bytes()
        if self._key:
            object_cache.store(self._key, contents)
        return contents
