"""Writes a compilation's IR and object files to a folder, when the environment asks for them."""

import itertools
from functools import cached_property
from pathlib import Path

from tvm import ir

from tessera_tvm.base import config
from tessera_tvm.base.dumps import debug_folder
from tessera_tvm.base.files import atomic_write
from tessera_tvm.base.logging import LOG
from tessera_tvm.codegen.generate import GeneratedCode
from tessera_tvm.codegen.listing import target_text
from tessera_tvm.ir import printer


class IRDumper:
    """Dumps the IR after each pass under TESSERA_DEBUG_IR, and binaries under TESSERA_KEEP_PTX."""

    def __init__(self, name: str) -> None:
        self._name, self._numbers = name, itertools.count()

    @cached_property
    def _folder(self) -> Path:
        folder = debug_folder(self._name)
        LOG.warning("keeping the files of %s in %s", self._name, folder)
        return folder

    def dump_module(self, pass_name: str, module: ir.IRModule) -> None:
        if config.is_set("TESSERA_DEBUG_IR"):
            text = "".join(f"{line}\n" for line, _ in printer.any_module_lines(module))
            self._write_listing(Path(pass_name).name, text)

    def dump_code(self, code: GeneratedCode) -> None:
        if config.is_set("TESSERA_DEBUG_IR"):
            self._write_listing("target", target_text(code.units, code.device))
        if config.is_set("TESSERA_KEEP_PTX") and code.device:
            for name, contents in code.device.files():
                self._write(name, contents)

    def dump_objects(self, paths: list[Path]) -> None:
        for path in paths if config.is_set("TESSERA_KEEP_PTX") else ():
            self._write(path.name, path.read_bytes())

    def _write_listing(self, name: str, text: str) -> None:
        self._write(f"{next(self._numbers):02}-{name}.txt", text.encode())

    def _write(self, name: str, contents: bytes) -> None:
        try:
            with atomic_write(self._folder / name, durable=False, private=True) as file:
                file.write(contents)
        except OSError as error:
            LOG.warning("cannot keep %s: %s", name, error)
