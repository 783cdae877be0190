"""An ONNX model that is parsed only if the cache cannot answer a question about it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from tessera_tvm.base import progress
from tessera_tvm.base.errors import ExportError
from tessera_tvm.caching.files import contents_digest, file_digest
from tessera_tvm.caching.keys import Parts, Uncached
from tessera_tvm.caching.lookup import remembered
from tessera_tvm.caching.store import Json
from tessera_tvm.frontends import extend
from tessera_tvm.frontends.onnx import external_data
from tessera_tvm.frontends.onnx.external_data import DataFolder
from tessera_tvm.runtime import snapshots

if TYPE_CHECKING:
    import onnx

    from tessera_tvm.frontends.onnx.forms import Form
    from tessera_tvm.ir.imported import ImportedModel

_PROTOBUF_LIMIT = 2**31


class OnnxSource:
    """A model as a copy of its file's bytes, or as a `ModelProto`, which has no key of its own.

    What is hashed is what is parsed, so nothing that later happens to the file can matter.
    `folder` locates the external data, if that is not beside `path`.
    """

    def __init__(
        self,
        model: bytes | memoryview | onnx.ModelProto,
        path: Path | None = None,
        folder: DataFolder | None = None,
    ) -> None:
        self.path, self._folder = path, folder or DataFolder.of(path)
        self._contents = memoryview(model) if isinstance(model, bytes | memoryview) else None
        self._parsed = None if isinstance(model, bytes | memoryview) else model

    @staticmethod
    def read(path: Path, folder: DataFolder | None = None) -> OnnxSource:
        with contextlib.suppress(OSError, ValueError):
            if path.is_file() and (size := path.stat().st_size) < _PROTOBUF_LIMIT:
                with open(path, "rb") as file:
                    return OnnxSource(snapshots.in_memory(file, size), path.absolute(), folder)
        from tessera_tvm.frontends.onnx import loading

        contents = loading.read_file(path)  # this says what is wrong
        return OnnxSource(contents, path.absolute(), folder)

    def __reduce__(self) -> tuple[type[OnnxSource], tuple[object, ...]]:
        model = self._parsed if self._contents is None else bytes(self._contents)
        return OnnxSource, (model, self.path, self._folder)

    @property
    def subject(self) -> str:
        return str(self.path or "the ONNX model")

    @property
    def name(self) -> str:
        return self.path.name if self.path else "model"

    def model(self) -> onnx.ModelProto:
        """Parses and validates the model. The result is shared, so it must not be edited."""
        from tessera_tvm.frontends.onnx import loading

        if (parsed := self._parsed) is not None:
            return parsed
        progress.report("export", "read the model")
        with progress.timed("export"):
            contents = self._contents or memoryview(b"")
            given = self.path or loading.parse(bytes(contents))
            self._parsed = parsed = loading.load(given, contents if self.path else None)
        return parsed

    def convert(
        self, model: onnx.ModelProto, examples: object, forms: Mapping[str, Form] | None = None
    ) -> ImportedModel:
        """Imports `model()`, or an edited copy of it. `forms` are as for `import_onnx`."""
        from tessera_tvm.frontends.onnx.importer import import_onnx

        return import_onnx(
            model,
            examples,
            path=self.path,
            contents=self._contents,
            folder=self._folder,
            forms=forms,
        )

    def drop_model(self) -> None:
        """Frees the parsed model, if it can be parsed again."""
        if self._contents is not None:
            self._parsed = None

    def fact(self, question: str, answer: Callable[[], Json]) -> Json:
        """Returns `answer()`, or its cached value. The model and the `question` must decide it."""
        return remembered({question: self._digest}, answer) if self._digest else answer()

    def stamps(self) -> dict[Path, external_data.Stamp | None]:
        """Records the state of the files of external data, so that a later change is noticed."""
        names = (x.replace("\0", "") for x in self._external_locations)
        return external_data.stamps(self._folder.folder / x for x in names) if self._folder else {}

    @cached_property
    def _external_locations(self) -> list[str]:
        def find() -> list[str]:
            from tessera_tvm.frontends.onnx import loading

            return loading.external_locations(self.model())

        return list(self.fact("external data", find))

    def key_parts(self, examples: object) -> Parts:
        """Returns what decides the imported model, given the `example_inputs` of `compile`."""
        if not self._digest:
            raise Uncached("it is not a file")
        if extend.is_extended("onnx"):
            raise Uncached("a converter of your own may take part")
        try:
            folder, names = self._folder, self._external_locations
            external = [file_digest(folder.locate(x)) for x in names] if folder else []
        except ExportError as error:  # the import reports this, if it needs that file
            raise Uncached(error.message) from None
        return {
            "the file's contents": (self._digest, self.path is None),
            "the external data": external,
            "the example inputs": _types_of(examples),
        }

    @cached_property
    def _digest(self) -> str:
        return "" if self._contents is None else contents_digest(self._contents)


def _types_of(examples: object) -> object:
    """Returns the shapes and dtypes of example inputs, which is all that the import reads."""

    def describe(value: object) -> tuple[tuple[int, ...], str]:
        if not (hasattr(value, "shape") and hasattr(value, "dtype")):
            raise Uncached("an example input is not an array")
        return tuple(np.shape(value)), str(value.dtype)  # type: ignore[call-overload]

    if examples is None or isinstance(examples, Mapping):
        return sorted((repr(name), describe(value)) for name, value in (examples or {}).items())
    return tuple(map(describe, examples if isinstance(examples, tuple | list) else (examples,)))
