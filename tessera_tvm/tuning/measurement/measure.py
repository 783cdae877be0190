"""Checks a candidate against a baseline, then times the two in turns.

A job is plain data, so that it can go to a worker, over RPC or into a kit:

| Key | Holds |
|---|---|
| `models` | The artifacts' file names: the baseline, then any candidate |
| `calls` | For each call, its inputs |
| `seconds` | How long to time for |
| `tolerance` | Relative to an output's largest value; 0 asks for the same bits |

An input has a `shape` and a `dtype`, and is read from `file` or else made at random, with integers
below `limit`. It may be packed to `widths`, one for each model. Calls take turns between `copies`
of it, so that a weight comes from as far away as it does in its model.
"""

from __future__ import annotations

import json
import statistics
import time
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from tessera_tvm.base.errors import AutotuneError
from tessera_tvm.base.tensors import numpy_dtype
from tessera_tvm.runtime.artifact import allocate_weights
from tessera_tvm.runtime.model import CompiledModel, load
from tessera_tvm.runtime.structure import leaves
from tessera_tvm.runtime.weight_ops import pack

Job = dict[str, Any]

LEAST_GAIN = 0.02  # that a candidate must show when it is timed again
_FEWEST_TURNS, _HOPELESS = 5, 1.5
_BURST_SECONDS = 0.004


def _noise(spec: dict[str, Any], seed: int | None) -> np.ndarray:
    random, shape, dtype = np.random.default_rng(seed), spec["shape"], numpy_dtype(spec["dtype"])
    if "float" in spec["dtype"]:
        return np.asarray(random.standard_normal(shape, np.float32)).astype(dtype, copy=False)
    return np.asarray(random.integers(2 if dtype.kind == "b" else spec["limit"], size=shape), dtype)


@lru_cache(24)
def _copies(described: str, position: int, width: int) -> list[np.ndarray]:
    spec = json.loads(described)
    array = pack(width, _noise(spec, position)) if width else _noise(spec, position)
    size = -(-array.nbytes // 64) * 64
    memory = allocate_weights(size * spec["copies"])
    starts = (n * size for n in range(spec["copies"]))
    copies = [np.ndarray(array.shape, array.dtype, memory, start) for start in starts]
    for copy in copies:
        copy[...] = array
    return copies


class _Subject:
    """One of a job's models, with its inputs."""

    def __init__(self, job: Job, folder: Path, side: int, fresh: list[Any]) -> None:
        self.model: CompiledModel = load(folder / job["models"][side], job["threads"])
        self.calls = [
            [self._operand(spec, n, folder, side) for n, spec in enumerate(specs)]
            for specs in job["calls"]
        ]
        for operands, first in zip(self.calls, fresh, strict=True):
            operands[:1] = operands[:1] if first is None else [[first]]
        self._turn = 0

    def _operand(self, spec: dict[str, Any], n: int, folder: Path, side: int) -> list[np.ndarray]:
        if "file" in spec:
            data = np.fromfile(folder / spec["file"], np.uint8)
            return [data.view(numpy_dtype(spec["dtype"])).reshape(spec["shape"])]
        plain = {"copies": 1} | {key: value for key, value in spec.items() if key != "widths"}
        return _copies(json.dumps(plain), n, spec.get("widths", (0, 0))[side])

    def _run(self, operands: list[list[np.ndarray]]) -> Any:
        given, state = (x[self._turn % len(x)] for x in operands), self.model._state
        count = len(self.model.signature.inputs)
        return self.model._run([state[n] if n in state else next(given) for n in range(count)])

    def results(self) -> list[np.ndarray]:
        found: list[np.ndarray] = []
        self.model._rebuild = lambda flat, _: found.extend(
            np.array(flat[leaf.value]) for leaf in leaves(self.model.signature.result)
        )
        for operands in self.calls:
            self._run(operands)
        self.model._rebuild = lambda flat, _: None
        return found

    def seconds(self, repeats: int) -> np.ndarray:
        """At each site, for one of each call."""
        with self.model._frame().profiling() as (nanoseconds, _):
            for _ in range(repeats):
                self._turn += 1
                for operands in self.calls:
                    self._run(operands)
        return nanoseconds / repeats / 1e9


def _agree(actual: np.ndarray, expected: np.ndarray, tolerance: float) -> bool:
    if actual.shape != expected.shape or "float" not in expected.dtype.name:
        return np.array_equal(actual, expected)
    actual, expected = actual.astype("f8"), expected.astype("f8")
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    if not np.allclose(actual, expected, 0, tolerance * largest, equal_nan=True):
        return False
    return bool(tolerance) or np.array_equal(*(np.signbit(x[x == 0]) for x in (actual, expected)))


def run_job(job: Job, folder: Path) -> dict[str, Any]:
    """`sites`: each model's median seconds at each site. `ratios`: those of each turn's times."""
    # New values, which the candidate sees first: no memory can hold the right answer already.
    firsts = [specs[0] if specs else {"file": ""} for specs in job["calls"]]
    fresh = [None if "file" in spec or "widths" in spec else _noise(spec, None) for spec in firsts]
    subjects = [_Subject(job, folder, side, fresh) for side in range(len(job["models"]))]
    *candidate, expected = [subject.results() for subject in reversed(subjects)]
    for n, actual in enumerate(candidate[0] if candidate else ()):
        if not _agree(actual, expected[n], job["tolerance"]):
            message = f"output {n} differs from the baseline's"
            raise AutotuneError(message, code="E_VERIFY_MISMATCH")

    stop = time.perf_counter() + job["seconds"]
    repeats = min(int(_BURST_SECONDS / max(subjects[0].seconds(1).sum(), 1e-7)), 100) + 1
    times: list[list[np.ndarray]] = [[] for _ in subjects]
    ratios: list[float] = []
    while len(ratios) < _FEWEST_TURNS or time.perf_counter() < stop:
        for side in range(len(subjects))[:: 1 if len(ratios) % 2 else -1]:
            times[side].append(subjects[side].seconds(repeats))
        ratios.append(float(times[-1][-1].sum() / max(times[0][-1].sum(), 1e-12)))
        if len(ratios) > 1 and min(ratios) > _HOPELESS:
            break
    return {"sites": [np.median(x, axis=0).tolist() for x in times], "ratios": ratios}


def is_gain(ratios: list[float], least: float) -> bool:
    """Whether the candidate is faster by `least`, and won more turns than chance explains."""
    wins, count = sum(ratio < 1 for ratio in ratios), len(ratios)
    return statistics.median(ratios) <= 1 - least and wins >= count / 2 + 0.8 * count**0.5
