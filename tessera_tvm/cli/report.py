"""What a command found, as plain data for --json, and as text."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

Facts = dict[str, Any]


def describe_arrays(arrays: Mapping[str, np.ndarray]) -> list[Facts]:
    return [_describe_array(name, array) for name, array in arrays.items()]


def _describe_array(name: str, array: np.ndarray) -> Facts:
    facts: Facts = {"name": name, "dtype": array.dtype.name, "shape": list(array.shape)}
    finite = array[np.isfinite(array)]
    if finite.size:
        facts |= {"min": float(finite.min()), "max": float(finite.max())}
    return facts | {"not_finite": array.size - finite.size}


def render(facts: Facts) -> str:
    """Labelled lines, in the order of the facts."""
    if "text" in facts:
        return facts["text"].rstrip("\n")
    lines = []
    for key, value in facts.items():
        label, describe = _SECTIONS[key]
        for index, line in enumerate(describe(value)):
            lines.append(f"{'' if index else label:<9} {line}")
    return "\n".join(lines)


def _arrays(arrays: list[Facts]) -> Iterable[str]:
    for array in arrays:
        span = f"  from {array['min']:.4g} to {array['max']:.4g}" if "min" in array else ""
        odd = f"  ({array['not_finite']} NaN or infinite)" if array["not_finite"] else ""
        origin = "  (made up)" if array.get("made_up") else ""
        yield f"{array['name']}: {array['dtype']}{array['shape']}{span}{odd}{origin}"


def _verified(facts: Facts) -> Iterable[str]:
    from tessera_tvm.debug.report import list_samples

    yield "against {reference}: error {error:.1e}".format(**facts)
    if facts["loss"] is not None:
        yield "and against a simulation of its precision, which costs {loss:.1e}".format(**facts)
    yield "on inputs: " + list_samples(facts["samples"])
    if facts["refused"]:
        yield "it refuses inputs: " + "; ".join(facts["refused"])


def _latency(facts: Facts) -> Iterable[str]:
    yield (
        "{median_ms:.3f} ms median (fastest {min_ms:.3f}, 90th percentile {p90_ms:.3f}; "
        "{calls} calls, threads={threads})"
    ).format(**facts)


def _profile(rows: list[Facts]) -> Iterable[str]:
    return ("{ms:8.3f} ms {share:4.0%}  {kernel}  {where}".format(**row) for row in rows)


_SECTIONS: dict[str, tuple[str, Callable[[Any], Iterable[str]]]] = {
    "model": ("model", lambda name: [name]),
    "compile_seconds": ("compiled", lambda seconds: [f"in {seconds:.1f} s"]),
    "load_seconds": ("loaded", lambda seconds: [f"in {seconds:.2f} s"]),
    "targets": ("targets", lambda names: [", ".join(names)]),
    "inputs": ("inputs", _arrays),
    "outputs": ("outputs", _arrays),
    "verified": ("verified", _verified),
    "latency": ("latency", _latency),
    "profile": ("slowest", _profile),
    "saved": ("saved", lambda v: [f"{v['path']} ({v['bytes']:,} bytes)"]),
}
