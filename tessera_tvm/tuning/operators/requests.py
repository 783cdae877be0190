"""What to tune, and by what measure."""

from __future__ import annotations

import operator
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

from tessera_tvm.base.errors import OptionError
from tessera_tvm.base.flags import check_flag

# Each operator's sizes, and the one that each axis of a mesh divides.
OPERATORS = {
    "matmul": ("M, N, K", {"dp": 0, "tp": 1}),
    "flash_attention": ("B, H, L, D", {"dp": 0, "tp": 1}),
    "conv2d": ("N, C, H, W, filters, window", {"dp": 0, "tp": 4}),
    "softmax": ("rows, length", {"dp": 0}),
    "layernorm": ("rows, length", {"dp": 0}),
}
_MESH_AXES = ("dp", "tp", "pp")  # a pipeline's stages hold whole operators
# No kernel reads fp8, and float16 holds every value of it.
_DTYPES = {"fp8_e4m3": "float16", "fp8_e5m2": "float16", "fp16": "float16", "bf16": "bfloat16"}
_DTYPES |= {"fp32": "float32", "fp64": "float64"}
_DTYPES |= {name: name for name in _DTYPES.values()}
_PRODUCTS = {
    "cuda:sm_75": "T4",
    "cuda:sm_80": "A100 A30",
    "cuda:sm_86": "A10 A40 RTX3090",
    "cuda:sm_89": "L4 L40 L40S RTX4090",
    "cuda:sm_90": "H100 H200 GH200",
    "cuda:sm_100": "B100 B200 GB200",
    "cuda:sm_103": "B300 GB300",
    "cuda:sm_120": "RTX5090",
    "rocm:gfx90a": "MI210 MI250 MI250X",
    "rocm:gfx942": "MI300 MI300A MI300X MI325X",
}
METRICS = ("latency", "bytes_moved", "HBM_util")
COMPARISONS = {"<=": operator.le, ">=": operator.ge, "<": operator.lt, ">": operator.gt}


@dataclass(frozen=True)
class Signature:
    op: str
    shape: tuple[int, ...]
    dtype: str
    mesh: tuple[tuple[str, int], ...]
    arch: str  # as `compile` takes a target
    policy: str

    @property
    def computed_dtype(self) -> str:
        return _DTYPES[self.dtype]

    @property
    def shard(self) -> tuple[int, ...]:
        """The largest part of the shape that one device has."""
        sizes, axes = list(self.shape), OPERATORS[self.op][1]
        for name, count in self.mesh:
            if name in axes:
                sizes[axes[name]] = -(-sizes[axes[name]] // count)
        return tuple(sizes)


@dataclass(frozen=True)
class Plan:
    signature: Signature
    candidates: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    objectives: tuple[str, ...] = ("latency",)
    limits: tuple[tuple[str, str, float], ...] = ()  # a metric, a comparison and a number
    deterministic: bool = False


def _require(ok: bool, name: str, value: Any, hint: str) -> None:
    if not ok:
        raise OptionError(f"{name} cannot be {value!r}", where=name, hints=hint)


def _are_counts(values: Any) -> bool:
    return all(isinstance(n, Integral) and int(n) > 0 for n in values)


def signature(
    op: str,
    shape: Sequence[int],
    dtype: Any = "fp32",
    mesh: Mapping[str, int] | None = None,
    arch: str = "cpu",
    policy: str = "stable",
) -> Signature:
    """An operator to tune.

    Args:
        op: "matmul", "flash_attention", "conv2d", "softmax" or "layernorm".
        shape: Its sizes over the whole mesh, such as (M, N, K) or (B, H, L, D).
        mesh: The number of devices along each axis. "dp" divides the batch, "tp" heads or columns.
        arch: A target as `compile` takes it, an architecture ("sm_90") or a product ("GB200").
        policy: "stable" keeps the order of reductions, and "fast" need not.
    """
    _require(isinstance(op, str) and op in OPERATORS, "op", op, f"use {', '.join(OPERATORS)}")
    sizes = OPERATORS[op][0]
    fits = isinstance(shape, Sequence) and len(shape) == sizes.count(",") + 1 and _are_counts(shape)
    _require(fits, "shape", shape, f"{op} takes ({sizes})")
    name = str(dtype).removeprefix("torch.")
    _require(name in _DTYPES, "dtype", dtype, f"use {', '.join(_DTYPES)}")
    mesh = {} if mesh is None else mesh
    _require(
        isinstance(mesh, Mapping) and _are_counts(mesh.values()), "mesh", mesh, 'such as {"tp": 8}'
    )
    _require(set(mesh) <= set(_MESH_AXES), "mesh", mesh, f"the axes are {', '.join(_MESH_AXES)}")
    _require(policy in ("stable", "fast"), "policy", policy, 'use "stable" or "fast"')
    product = re.sub(r"[\s_-]", "", str(arch).upper())
    target = next((t for t, names in _PRODUCTS.items() if product in names.split()), str(arch))
    target = re.sub(r"^(?=gfx)", "rocm:", re.sub(r"^(?=sm_)", "cuda:", target))
    known = target.partition(":")[0] in ("cpu", "cuda", "rocm")
    _require(known, "arch", arch, f"use a target, or one of {' '.join(_PRODUCTS.values())}")
    axes = tuple(sorted((str(axis), int(n)) for axis, n in mesh.items() if n > 1))
    return Signature(op, tuple(map(int, shape)), name, axes, target, policy)


def plan(
    candidates: Mapping[str, Sequence[Any]] | None = None,
    objectives: Sequence[str] = ("latency",),
    constraints: Mapping[str, Any] | None = None,
    *,
    signature: Signature,
) -> Plan:
    """A search, for `search` to carry out.

    Args:
        candidates: Values to combine: `tiles` of (rows, columns, depth), `fuse_bias`, or any field
            of the kernel's plan. By default, plans near the default one.
        objectives: What to minimise, in order: "latency", "bytes_moved" or "HBM_util".
        constraints: Bounds on those, such as "<0.85", and "deterministic".
    """
    _require(isinstance(signature, Signature), "signature", signature, "use autotune.signature")
    given = {} if candidates is None else candidates
    are_lists = isinstance(given, Mapping) and all(
        isinstance(x, list | tuple | range) for x in given.values()
    )
    _require(are_lists, "candidates", candidates, "give a list of values for each name")
    for tile in given.get("tiles", ()):
        is_tile = isinstance(tile, list | tuple) and len(tile) == 3 and _are_counts(tile)
        is_count = _are_counts([tile])  # a CPU product's own field of that name
        _require(is_tile or is_count, "a tile", tile, "give (rows, columns, depth)")
    for fused in given.get("fuse_bias", ()):
        check_flag("fuse_bias", fused)
    wanted: tuple[Any, ...] = (
        tuple(objectives) if isinstance(objectives, list | tuple) else (objectives,)
    )
    _require(
        bool(wanted) and all(x in METRICS for x in wanted),
        "objectives",
        objectives,
        f"use {', '.join(METRICS)}",
    )
    _require(isinstance(constraints or {}, Mapping), "constraints", constraints, "give a dict")
    bounds, limits = dict(constraints or {}), []
    deterministic = check_flag("deterministic", bounds.pop("deterministic", False))
    for name, bound in bounds.items():
        found = re.fullmatch(r"\s*(<=|>=|<|>)\s*(\d*\.?\d+(?:e[-+]?\d+)?)\s*", str(bound))
        hint = f'bound one of {", ".join(METRICS)}, as in "<0.85"'
        _require(name in METRICS and found is not None, "a constraint", {name: bound}, hint)
        limits += [(name, found[1], float(found[2]))] if found else []
    values = {name: tuple(options) for name, options in given.items()}
    return Plan(signature, values, wanted, tuple(limits), deterministic)
