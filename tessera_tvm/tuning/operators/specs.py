"""The data that describes an operator's search, and its results."""

import operator
from collections.abc import Mapping
from dataclasses import dataclass, field

from tessera_tvm.base.tuning_records import Fields

# For each operator, the names of its sizes, and the index of the size that each mesh axis divides.
OPERATORS = {
    "matmul": ("M, N, K", {"dp": 0, "tp": 1}),
    "flash_attention": ("B, H, L, D", {"dp": 0, "tp": 1}),
    "conv2d": ("N, C, H, W, filters, window", {"dp": 0, "tp": 4}),
    "softmax": ("rows, length", {"dp": 0}),
    "layernorm": ("rows, length", {"dp": 0}),
}
# No kernel reads fp8, and float16 holds every value of it.
DTYPES = {"fp8_e4m3": "float16", "fp8_e5m2": "float16", "fp16": "float16", "bf16": "bfloat16"}
DTYPES |= {"fp32": "float32", "fp64": "float64"}
DTYPES |= {name: name for name in DTYPES.values()}
METRICS = ("latency", "bytes_moved", "HBM_util")
COMPARISONS = {"<=": operator.le, ">=": operator.ge, "<": operator.lt, ">": operator.gt}


@dataclass(frozen=True)
class Signature:
    """An operator with its shape, dtype, mesh and target."""

    op: str
    shape: tuple[int, ...]
    dtype: str
    mesh: tuple[tuple[str, int], ...]
    arch: str  # a `target` of `compile`
    policy: str

    @property
    def computed_dtype(self) -> str:
        return DTYPES[self.dtype]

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
    """The candidates, objectives and constraints of a search."""

    signature: Signature
    candidates: Mapping[str, tuple[object, ...]] = field(default_factory=dict)
    objectives: tuple[str, ...] = ("latency",)
    limits: tuple[tuple[str, str, float], ...] = ()  # a metric, a comparison and a number
    deterministic: bool = False


@dataclass(frozen=True)
class Candidate:
    """One combination of a search's candidate values, and how it did."""

    config: Mapping[str, object]  # one value for each name in the search's `candidates`
    plan: Fields  # the kernel's plan, as Schedule IR prints it
    metrics: Mapping[str, float]  # latency in seconds, bytes_moved and HBM_util
    measured: bool  # if false, the latency is an estimate


@dataclass(frozen=True)
class Result(Candidate):
    """The best candidate."""

    ranking: tuple[Candidate, ...]  # all candidates that meet the constraints, best first
