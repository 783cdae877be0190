"""Stores an artifact as blobs of code, IR and weights, and puts it together again.

Each large weight is a blob of its own. So a fine-tuned checkpoint adds only the weights that
changed, and another shape of a model only its code and the weights that it packs differently.
"""

from __future__ import annotations

import io
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np

from tessera_tvm.base.parallel import parallel_map
from tessera_tvm.base.tvm_import import import_tvm
from tessera_tvm.caching.store import Json, Store
from tessera_tvm.runtime import container
from tessera_tvm.runtime.artifact import Artifact, allocate_weights

if TYPE_CHECKING:
    from tessera_tvm.compiler.pass_trace import PassTrace

Span = tuple[int, int]  # an offset and a size, in bytes
FindText = Callable[[str, Callable[[], str]], str]  # takes a level, and a way to print it

_SMALL = 64 << 10  # weights under this size share one blob
_MAX_BLOB = 4 << 20  # larger weights are cut up, so that several threads can read them


class StoredTrace:
    """The IR of a model that is in the cache. Only a text that was never printed needs TVM."""

    def __init__(self, trace: PassTrace | bytearray, find_text: FindText) -> None:
        self._trace, self._find_text = trace, find_text
        self._texts: dict[str, str] = {}

    @cached_property
    def trace(self) -> PassTrace:
        if not isinstance(self._trace, bytearray):
            return self._trace
        import_tvm()
        from tessera_tvm.compiler.pass_trace import PassTrace

        return PassTrace.deserialize(self._trace)

    def __call__(self, level: str) -> str:
        if level not in self._texts:
            self._texts[level] = self._find_text(level, lambda: self.trace(level))
        return self._texts[level]


def _blob_spans(weights: Iterable[Span]) -> list[list[Span]]:
    """Divides the weights between blobs. The padding between them is zeros, and is not stored."""
    small: list[Span] = []
    blobs = [small]
    for offset, size in sorted(weights):
        if size < _SMALL:
            small.append((offset, size))
        else:
            starts = range(0, size, _MAX_BLOB)
            blobs += [[(offset + start, min(_MAX_BLOB, size - start))] for start in starts]
    return blobs


def _pieces(weights: np.ndarray, spans: Iterable[Span]) -> list[memoryview]:
    return [weights.data[offset : offset + size] for offset, size in spans]


def write(store: Store, artifact: Artifact, trace: PassTrace) -> Json:
    """Stores an artifact's blobs, and returns the note from which `read` finds them."""

    def add(data: bytes) -> tuple[str, int]:
        return store.add_blob([memoryview(data)]), len(data)

    groups = _blob_spans(trace.weight_spans)
    jobs: list[Callable[[], Json]] = [lambda: add(trace.serialize())]
    jobs += [partial(store.add_blob, _pieces(artifact.weights, spans)) for spans in groups]
    ir, *blobs = parallel_map(lambda job: job(), jobs)
    # The name is left out, so that a checkpoint under another name can share the code.
    code = replace(artifact, name="", weights=artifact.weights[:0], ir=lambda level: "")
    container.write_contents(code, file := io.BytesIO())
    return {
        "name": artifact.name,
        "code": add(file.getvalue()),
        "ir": ir,
        "weight_bytes": artifact.weights.nbytes,
        "weights": list(zip(blobs, groups, strict=True)),
    }


def read(store: Store, note: Json, find_text: FindText) -> Artifact:
    """Returns the artifact that `write` stored. Raises OSError if a blob is gone or damaged."""
    code, ir = (bytearray(note[part][1]) for part in ("code", "ir"))
    weights = allocate_weights(note["weight_bytes"])
    blobs = [(note["code"][0], [memoryview(code)]), (note["ir"][0], [memoryview(ir)])]
    blobs += [(name, _pieces(weights, spans)) for name, spans in note["weights"]]
    errors = parallel_map(lambda blob: _try_read(store, *blob), blobs)
    for error in filter(None, errors):
        raise error
    artifact = container.read_contents(io.BytesIO(code), "the cached model")
    return replace(artifact, name=note["name"], weights=weights, ir=StoredTrace(ir, find_text))


def _try_read(store: Store, name: str, into: list[memoryview]) -> OSError | None:
    """Returns a failure rather than raising it, so that every damaged blob is found and removed."""
    try:
        store.read_blob(name, into)
    except OSError as error:
        return error
    return None
