"""Describes a command's result as plain data for --json, and renders that data as text."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from tessera_tvm.debug.report import list_samples

Result = dict[str, Any]  # docs/cli.md lists the keys; "status" becomes the exit status


def describe_array(name: str, array: np.ndarray) -> Result:
    result: Result = {"name": name, "dtype": array.dtype.name, "shape": list(array.shape)}
    finite = array[np.isfinite(array)]
    if finite.size:
        result |= {"min": float(finite.min()), "max": float(finite.max())}
    return result | {"not_finite": array.size - finite.size}


def render(result: Result) -> str:
    """Returns the result's own "text", or else labelled lines for each of its keys."""
    if "text" in result:
        return result["text"].rstrip("\n")
    lines = []
    for key, value in result.items():
        label, describe = _SECTIONS[key]
        for index, line in enumerate(describe(value)):
            lines.append(f"{'' if index else label:<9} {line}")
    return "\n".join(lines)


def _arrays(arrays: list[Result]) -> Iterable[str]:
    for array in arrays:
        span = f"  from {array['min']:.4g} to {array['max']:.4g}" if "min" in array else ""
        odd = f"  ({array['not_finite']} NaN or infinite)" if array["not_finite"] else ""
        origin = "  (made up)" if array.get("made_up") else ""
        yield f"{array['name']}: {array['dtype']}{array['shape']}{span}{odd}{origin}"


def _verified(result: Result) -> Iterable[str]:
    yield "against {reference}: error {error:.1e}".format(**result)
    if result["loss"] is not None:
        yield "and against a simulation of its precision, which costs {loss:.1e}".format(**result)
    yield "on inputs: " + list_samples(result["samples"])
    if result["refused"]:
        yield "the model refuses inputs: " + "; ".join(result["refused"])


_LATENCY = (
    "{median_ms:.3f} ms median (fastest {min_ms:.3f}, 90th percentile {p90_ms:.3f}; "
    "{calls} calls, threads={threads})"
)
_PROFILE_ROW = "{ms:8.3f} ms {share:4.0%}  {kernel}  {where}"
# The label of each key, and a function from its value to lines of text.
_SECTIONS: dict[str, tuple[str, Callable[[Any], Iterable[str]]]] = {
    "model": ("model", lambda name: [name]),
    "compile_seconds": ("compiled", lambda seconds: [f"in {seconds:.1f} s"]),
    "load_seconds": ("loaded", lambda seconds: [f"in {seconds:.2f} s"]),
    "targets": ("targets", lambda names: [", ".join(names)]),
    "inputs": ("inputs", _arrays),
    "outputs": ("outputs", _arrays),
    "verified": ("verified", _verified),
    "latency": ("latency", lambda latency: [_LATENCY.format_map(latency)]),
    "profile": ("slowest", lambda rows: map(_PROFILE_ROW.format_map, rows)),
    "saved": ("saved", lambda v: [f"{v['path']} ({v['bytes']:,} bytes)"]),
}
