"""The public functions that describe and run the search for one operator."""

import re
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral

from tessera_tvm.base.options import check_flag, require
from tessera_tvm.tuning.operators.specs import DTYPES, METRICS, OPERATORS, Plan, Result, Signature

_MODES = ("cost_model", "measured", "hybrid")
_MESH_AXES = ("dp", "tp", "pp")  # a pipeline's stages hold whole operators
_GPU_MODELS = {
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


def _are_counts(values: Iterable[object]) -> bool:
    return all(isinstance(n, Integral) and int(n) > 0 for n in values)


def signature(
    op: str,
    shape: Sequence[int],
    dtype: object = "fp32",
    mesh: Mapping[str, int] | None = None,
    arch: str = "cpu",
    policy: str = "stable",
) -> Signature:
    """Describes an operator to tune.

    Args:
        op: "matmul", "flash_attention", "conv2d", "softmax" or "layernorm".
        shape: Its sizes over the whole mesh, such as (M, N, K) or (B, H, L, D).
        mesh: The number of devices along each axis. "dp" divides the batch, "tp" heads or columns.
        arch: A target of `compile`, an architecture ("sm_90") or a GPU model ("GB200").
        policy: "stable" keeps the order of reductions, and "fast" need not.
    """
    require(isinstance(op, str) and op in OPERATORS, "op", op, f"use {', '.join(OPERATORS)}")
    sizes = OPERATORS[op][0]
    fits = isinstance(shape, Sequence) and len(shape) == sizes.count(",") + 1 and _are_counts(shape)
    require(fits, "shape", shape, f"{op} takes ({sizes})")
    name = str(dtype).removeprefix("torch.")
    require(name in DTYPES, "dtype", dtype, f"use {', '.join(DTYPES)}")
    mesh = {} if mesh is None else mesh
    is_mesh = isinstance(mesh, Mapping) and _are_counts(mesh.values())
    require(is_mesh, "mesh", mesh, 'give a number of devices for each axis, as in {"tp": 8}')
    require(set(mesh) <= set(_MESH_AXES), "mesh", mesh, f"the axes are {', '.join(_MESH_AXES)}")
    require(policy in ("stable", "fast"), "policy", policy, 'use "stable" or "fast"')
    model = re.sub(r"[\s_-]", "", str(arch).upper())
    target = next((t for t, names in _GPU_MODELS.items() if model in names.split()), str(arch))
    target = re.sub(r"^(?=gfx)", "rocm:", re.sub(r"^(?=sm_)", "cuda:", target))
    known = target.partition(":")[0] in ("cpu", "cuda", "rocm")
    require(known, "arch", arch, f"use a target, or one of {' '.join(_GPU_MODELS.values())}")
    axes = tuple(sorted((str(axis), int(n)) for axis, n in mesh.items() if n > 1))
    return Signature(op, tuple(map(int, shape)), name, axes, target, policy)


def plan(
    candidates: Mapping[str, Sequence[object]] | None = None,
    objectives: Sequence[str] = ("latency",),
    constraints: Mapping[str, object] | None = None,
    *,
    signature: Signature,
) -> Plan:
    """Describes a search, which `search` then runs.

    Args:
        candidates: Values to combine: `tiles` of (M, N, K), `fuse_bias`, or any field of the
            kernel's plan. By default, plans near the default one.
        objectives: What to minimise, in order: "latency", "bytes_moved" or "HBM_util".
        constraints: Bounds on those, such as "<0.85", and "deterministic".
    """
    require(isinstance(signature, Signature), "signature", signature, "use autotune.signature")
    given = {} if candidates is None else candidates
    are_lists = isinstance(given, Mapping) and all(
        isinstance(x, list | tuple | range) for x in given.values()
    )
    require(are_lists, "candidates", candidates, "give a list of values for each name")
    for tile in given.get("tiles", ()):
        is_tile = isinstance(tile, list | tuple) and len(tile) == 3 and _are_counts(tile)
        is_count = _are_counts([tile])  # a CPU GEMM's plan has a field that is called `tiles`
        require(is_tile or is_count, "a tile", tile, "give (M, N, K)")
    for fused in given.get("fuse_bias", ()):
        check_flag("fuse_bias", fused)
    wanted = tuple(objectives) if isinstance(objectives, list | tuple) else (str(objectives),)
    are_metrics = bool(wanted) and all(x in METRICS for x in wanted)
    require(are_metrics, "objectives", objectives, f"use {', '.join(METRICS)}")
    require(isinstance(constraints or {}, Mapping), "constraints", constraints, "give a dict")
    bounds, limits = dict(constraints or {}), []
    deterministic = check_flag("deterministic", bounds.pop("deterministic", False))
    for name, bound in bounds.items():
        found = re.fullmatch(r"\s*(<=|>=|<|>)\s*(\d*\.?\d+(?:e[-+]?\d+)?)\s*", str(bound))
        hint = f'bound one of {", ".join(METRICS)}, as in "<0.85"'
        require(name in METRICS and found is not None, "a constraint", {name: bound}, hint)
        limits += [(name, found[1], float(found[2]))] if found else []
    values = {name: tuple(options) for name, options in given.items()}
    return Plan(signature, values, wanted, tuple(limits), deterministic)


def search(plan: Plan, mode: str = "hybrid") -> Result:
    """Finds the best candidate, and stores it if it is measured to be faster than the default.

    Args:
        mode: "cost_model" only estimates. "measured" checks and times every candidate, and needs
            the device. "hybrid" times the best few by the cost model, if the device is here.

    Raises:
        AutotuneError: E_TUNE_SPACE_EMPTY, E_TUNE_MEASURE_FAIL or E_CACHE_IO.
    """
    from tessera_tvm.tuning.operators.tuner import OperatorTuner  # which loads the compiler

    chosen = str(mode).replace(" ", "_").replace("-", "_")
    require(chosen in _MODES, "mode", mode, f"use {', '.join(_MODES)}")
    require(isinstance(plan, Plan), "plan", plan, "use autotune.plan")
    ranking = OperatorTuner(plan).rank(chosen)
    return Result(**vars(ranking[0]), ranking=tuple(ranking))
