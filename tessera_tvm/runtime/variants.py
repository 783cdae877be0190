"""One model as code for several CPUs, and the choice among them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tessera_tvm.runtime import host
from tessera_tvm.runtime.artifact import Artifact

_CHUNK = 1 << 20


def choose(variants: Sequence[Artifact]) -> Artifact:
    """The best that runs here, or else the one that asks least. It carries the others."""
    if len(variants) == 1:
        return variants[0]
    ranked = sorted(variants, key=_rank)
    native = [x for x in ranked if host.is_native(x.machine.triple)] or ranked
    best = next((x for x in native if not host.obstacle(x.machine)), native[-1])
    return replace(best, others=tuple(x for x in ranked if x is not best))


def best_first(artifact: Artifact) -> list[Artifact]:
    """Every variant, in an order that does not depend on which was chosen."""
    return sorted((artifact, *artifact.others), key=_rank)


def _rank(artifact: Artifact) -> tuple[Any, ...]:
    """Wider vectors come first, and then more instruction sets."""
    machine = artifact.machine
    narrower = [name not in machine.features for name in ("avx512f", "avx2", "avx")]
    return machine.triple, narrower, -len(machine.features), machine.name, machine.features


def same_bytes(first: Any, second: Any) -> bool:
    """Compare two flat buffers of bytes, without a copy of either."""
    parts = (slice(start, start + _CHUNK) for start in range(0, len(first), _CHUNK))
    return len(first) == len(second) and all(bytes(first[x]) == bytes(second[x]) for x in parts)
