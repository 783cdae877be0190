"""Pickles an artifact as the bytes of its file, together with the classes of its results.

Stored pickles name `_restore_artifact` and `_restore_class`, so neither may move.
"""

from __future__ import annotations

import copyreg
import io
import os
import pkgutil
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from tessera_tvm.runtime import container
from tessera_tvm.runtime.artifact import Artifact
from tessera_tvm.runtime.signature import Signature
from tessera_tvm.runtime.structure import ClassName

# A token finds a class again in the process that pickled it, even one defined inside a function.
_tokens: weakref.WeakKeyDictionary[type, str] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class ArtifactHandle:
    """Wraps an immutable artifact, so that a deep copy shares it and a pickle serializes it."""

    artifact: Artifact

    def __deepcopy__(self, memo: dict[int, object]) -> ArtifactHandle:
        return self

    def __reduce__(self) -> tuple[Callable[..., ArtifactHandle], tuple[bytes, Signature]]:
        container.write_contents(self.artifact, file := io.BytesIO())
        return _restore_artifact, (file.getvalue(), self.artifact.signature)


# A model's artifact, its `threads` and `timeout` options, and its current state by input index.
ModelState = tuple[ArtifactHandle, int | None, float | None, dict[int, np.ndarray]]


def _restore_artifact(contents: bytes, signature: Signature) -> ArtifactHandle:
    """Reads a pickled artifact, and chooses its variant for the CPU that unpickles it."""
    artifact = container.read_contents(io.BytesIO(contents), "the pickled model")
    with_classes = replace(signature, outputs=artifact.signature.outputs)
    return ArtifactHandle(replace(artifact, signature=with_classes))


def _reduce_class(name: ClassName) -> tuple[Callable[..., str], tuple[str, str]]:
    return _restore_class, (str(name), _tokens.setdefault(name.cls, os.urandom(16).hex()))


def _restore_class(name: str, token: str) -> str:
    """Finds a result's class. One that cannot be imported stays a name, as it does in a file."""
    if known := [cls for cls, own in list(_tokens.items()) if own == token]:
        return ClassName.of(known[0])
    try:
        return ClassName.of(pkgutil.resolve_name(name))
    except (ImportError, AttributeError, ValueError):
        return name


copyreg.pickle(ClassName, _reduce_class)  # type: ignore[arg-type]
