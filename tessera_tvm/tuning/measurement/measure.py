"""Checks a candidate against a baseline, and then times the two in alternating rounds."""

import json
import time
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import NotRequired, TypedDict

import numpy as np

from tessera_tvm.base.errors import AutotuneError
from tessera_tvm.base.tensors import numpy_dtype
from tessera_tvm.runtime.artifact import allocate_weights
from tessera_tvm.runtime.model import CompiledModel, load
from tessera_tvm.runtime.structure import leaves
from tessera_tvm.runtime.weight_ops import Pack
from tessera_tvm.tuning.measurement.results import Measurement
from tessera_tvm.verify.compare import agrees
from tessera_tvm.verify.values import random_array

_MIN_ROUNDS = 5
_HOPELESS_RATIO = 1.5  # timing stops early if a candidate is this much slower in every round
_ROUND_SECONDS = 0.004
_SLOW_RATIO = 4  # a candidate that is this much slower at first gets short rounds, or one


class InputSpec(TypedDict):
    shape: Sequence[int]
    dtype: str
    file: NotRequired[str]  # holds the values; without a file they are random
    low: NotRequired[int]  # random integers are at least this, and by default 0
    limit: NotRequired[int]  # random integers are below this
    widths: NotRequired[Sequence[int]]  # for each model, the panel width to pack the input to
    # Calls rotate through this many copies, so that a weight is as cold as it is in its model.
    copies: NotRequired[int]


Calls = list[list[InputSpec]]


class Job(TypedDict):
    """A measurement as JSON, which can go to a worker, over RPC or into a kit."""

    models: list[str]  # the file names of the baseline's artifact and of any candidate's
    calls: Calls  # the inputs of each call; the calls' times are summed
    threads: int
    seconds: float  # how long to time for
    tolerance: float  # relative to an output's largest value; 0 requires the same bits
    timeout: float  # in seconds


def _random(spec: InputSpec, seed: int | None) -> np.ndarray:
    if "low" in spec and "int" in spec["dtype"]:
        held = np.iinfo(dtype := numpy_dtype(spec["dtype"]))
        low, limit = max(spec["low"], held.min), min(spec["limit"], held.max + 1)
        return np.asarray(np.random.default_rng(seed).integers(low, limit, spec["shape"]), dtype)
    return np.asarray(random_array(spec["shape"], spec["dtype"], seed, limit=spec.get("limit")))


@lru_cache(24)
def _copies(spec_json: str, position: int, width: int) -> list[np.ndarray]:
    """Returns the copies of a random input, packed to `width` unless that is 0."""
    spec = json.loads(spec_json)
    array = Pack(width)(_random(spec, position)) if width else _random(spec, position)
    size = -(-array.nbytes // 64) * 64
    memory = allocate_weights(size * spec["copies"])
    starts = (n * size for n in range(spec["copies"]))
    copies = [np.ndarray(array.shape, array.dtype, memory, start) for start in starts]
    for copy in copies:
        copy[...] = array
    return copies


class _LoadedModel:
    """A job's baseline (`side` 0) or candidate (1), with the copies of each call's inputs."""

    def __init__(self, job: Job, folder: Path, side: int, fresh: list[np.ndarray | None]) -> None:
        self.model: CompiledModel = load(folder / job["models"][side], job["threads"])
        self.calls = [
            [self._operand(spec, n, folder, side) for n, spec in enumerate(specs)]
            for specs in job["calls"]
        ]
        for operands, first in zip(self.calls, fresh, strict=True):
            if first is not None:
                operands[0] = [first]
        self._copy = 0

    def _operand(self, spec: InputSpec, n: int, folder: Path, side: int) -> list[np.ndarray]:
        if "file" in spec:
            data = np.fromfile(folder / spec["file"], np.uint8)
            return [data.view(numpy_dtype(spec["dtype"])).reshape(spec["shape"])]
        plain = {"copies": 1} | {key: value for key, value in spec.items() if key != "widths"}
        return _copies(json.dumps(plain), n, spec.get("widths", (0, 0))[side])

    def _run(self, operands: list[list[np.ndarray]]) -> None:
        given, state = (x[self._copy % len(x)] for x in operands), self.model._state
        count = len(self.model.signature.inputs)
        self.model._run([state[n] if n in state else next(given) for n in range(count)])

    def results(self) -> list[np.ndarray]:
        """Returns every call's flat outputs. Later calls skip building their results."""
        found: list[np.ndarray] = []
        self.model._rebuild = lambda flat, _: found.extend(
            np.array(flat[leaf.value]) for leaf in leaves(self.model.signature.result)
        )
        for operands in self.calls:
            self._run(operands)
        self.model._rebuild = lambda flat, _: None
        return found

    def seconds(self, repeats: int) -> np.ndarray:
        """Returns the mean seconds at each call site, summed over the job's calls."""
        with self.model._frame().profiling() as (nanoseconds, _):
            for _ in range(repeats):
                self._copy += 1
                for operands in self.calls:
                    self._run(operands)
        return nanoseconds / repeats / 1e9


def _check(actual: list[np.ndarray], expected: list[np.ndarray], tolerance: float) -> None:
    for n, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        # An output of zeros has no scale for an error to be relative to, so it must be exact.
        has_scale = bool(tolerance) and (np.isfinite(wanted) & (wanted != 0)).any()
        if not agrees(got, wanted, tolerance if has_scale else 0):
            message = f"output {n} differs from the baseline's"
            raise AutotuneError(message, code="E_VERIFY_MISMATCH")


def run_job(job: Job, folder: Path) -> Measurement:
    # Each call's first input gets new values, and the candidate runs before the baseline, so that
    # a kernel that writes nothing cannot find the right answer left in memory.
    fresh = [
        _random(specs[0], None) if specs and not {"file", "widths"} & set(specs[0]) else None
        for specs in job["calls"]
    ]
    models = [_LoadedModel(job, folder, side, fresh) for side in range(len(job["models"]))]
    *candidates, expected = [model.results() for model in reversed(models)]
    for actual in candidates:
        _check(actual, expected, job["tolerance"])

    stop = time.perf_counter() + job["seconds"]
    first = [model.seconds(1).sum() for model in models]
    pace = first[-1] if first[-1] > _SLOW_RATIO * first[0] else first[0]
    repeats = min(int(_ROUND_SECONDS / max(pace, 1e-7)), 100) + 1
    times: list[list[np.ndarray]] = [[] for _ in models]
    ratios: list[float] = []
    while len(ratios) < _MIN_ROUNDS or time.perf_counter() < stop:
        for side in range(len(models))[:: 1 if len(ratios) % 2 else -1]:
            times[side].append(models[side].seconds(repeats))
        ratios.append(float(times[-1][-1].sum() / max(times[0][-1].sum(), 1e-12)))
        is_slow = min(ratios[0], first[-1] / max(first[0], 1e-12)) > _SLOW_RATIO
        if (is_slow or len(ratios) > 1) and min(ratios) > _HOPELESS_RATIO:
            break
    return Measurement([np.median(x, axis=0).tolist() for x in times], ratios)
