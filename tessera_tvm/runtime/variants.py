"""Chooses among the variants of a model that was compiled for several CPUs."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tessera_tvm.runtime import host
from tessera_tvm.runtime.artifact import Artifact

_Bytes = bytes | memoryview | np.ndarray
_CHUNK = 1 << 20


def choose(variants: Sequence[Artifact]) -> Artifact:
    """Returns the best variant that runs here, or else the least demanding, with `others` set."""
    if len(variants) == 1:
        return variants[0]
    ranked = sorted(variants, key=_rank)
    native = [x for x in ranked if host.is_native(x.machine.triple)] or ranked
    best = next((x for x in native if not host.incompatibility(x.machine)), native[-1])
    return replace(best, others=tuple(x for x in ranked if x is not best))


def best_first(artifact: Artifact) -> list[Artifact]:
    """Returns every variant, in an order that does not depend on which was chosen."""
    return sorted((artifact, *artifact.others), key=_rank)


def _rank(artifact: Artifact) -> tuple[str, list[bool], int, str, tuple[str, ...]]:
    """Sorts an architecture's variants by vector width, then by their count of features."""
    machine = artifact.machine
    narrower = [name not in machine.features for name in ("avx512f", "avx2", "avx")]
    return machine.triple, narrower, -len(machine.features), machine.name, machine.features


def same_bytes(first: _Bytes, second: _Bytes) -> bool:
    """Compares two flat buffers of bytes in chunks, so that neither is copied whole."""
    parts = (slice(start, start + _CHUNK) for start in range(0, len(first), _CHUNK))
    return len(first) == len(second) and all(bytes(first[x]) == bytes(second[x]) for x in parts)
