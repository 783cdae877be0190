"""Keeps the IR and the objects of a compilation, when the environment asks for them."""

from __future__ import annotations

import itertools
from functools import cached_property
from pathlib import Path
from typing import Any

from tessera_tvm.base import config
from tessera_tvm.base.dumps import debug_folder
from tessera_tvm.base.files import atomic_write
from tessera_tvm.base.logging import LOG
from tessera_tvm.codegen.generate import Code
from tessera_tvm.codegen.listing import target_text
from tessera_tvm.ir import printer


class IRDumper:
    def __init__(self, name: str) -> None:
        self._name, self._numbers = name, itertools.count()

    @cached_property
    def _folder(self) -> Path:
        folder = debug_folder(self._name)
        LOG.warning("keeping the files of %s in %s", self._name, folder)
        return folder

    def module(self, after: str, module: Any) -> None:
        if not config.is_set("TESSERA_DEBUG_IR"):
            return
        listing = printer.any_module_text(module)
        self._write(f"{next(self._numbers):02}-{Path(after).name}.txt", listing.encode())

    def code(self, code: Code) -> None:
        if config.is_set("TESSERA_DEBUG_IR"):
            listing = target_text(code.units, code.device)
            self._write(f"{next(self._numbers):02}-target.txt", listing.encode())
        if config.is_set("TESSERA_KEEP_PTX") and code.device:
            for name, contents in code.device.files():
                self._write(name, contents)

    def objects(self, paths: list[Path]) -> None:
        for path in paths if config.is_set("TESSERA_KEEP_PTX") else ():
            self._write(path.name, path.read_bytes())

    def _write(self, name: str, contents: bytes) -> None:
        try:
            with atomic_write(self._folder / name, durable=False, private=True) as file:
                file.write(contents)
        except OSError as error:
            LOG.warning("cannot keep %s: %s", name, error)
