"""The data of a profile: a `Run` for each model and set of sizes, with a `Row` for each call site.

The names of their fields are the keys of a saved profile.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from tessera_tvm.base import formulas
from tessera_tvm.base.errors import Location
from tessera_tvm.runtime.recording import CallStats


@dataclass(frozen=True)
class Row:
    """The costs of one call site, or the sum of several, in one call of the model."""

    kernel: str
    where: str
    module: str
    visits: float  # the number of launches
    seconds: float
    flops: float | None
    bytes: float | None
    arithmetic_seconds: float | None  # how long the FLOPs would take at the machine's peak rate
    memory_seconds: float | None  # how long the bytes would take at its peak bandwidth
    occupancy: float | None


@dataclass(frozen=True)
class Run:
    """The mean of a model's calls at one set of symbolic sizes."""

    model: str
    target: str
    threads: int
    sizes: dict[str, int]
    calls: int
    seconds: float  # the duration of a whole call
    peak_flops: dict[str, float]  # per second, for each dtype
    peak_bytes: float | None  # per second
    rows: tuple[Row, ...]

    @property
    def label(self) -> str:
        return self.model + "".join(f", {name}={size}" for name, size in self.sizes.items())

    def by_kernel(self) -> dict[str, Row]:
        return self._grouped(lambda row: [row.kernel])

    def by_kind(self) -> dict[str, Row]:
        return self._grouped(lambda row: [kernel_kind(row.kernel)])

    def by_module(self) -> dict[str, Row]:
        """Sums each module with its submodules. In a parent's name, `*` stands for any number."""
        return self._grouped(lambda row: _enclosing(row.module))

    def _grouped(self, keys: Callable[[Row], Iterable[str]]) -> dict[str, Row]:
        groups: dict[str, list[Row]] = defaultdict(list)
        for row in (row for row in self.rows if row.visits):
            for key in keys(row):
                groups[key].append(row)
        sums = {key: _summed(rows) for key, rows in groups.items()}
        return dict(sorted(sums.items(), key=lambda pair: -pair[1].seconds))


def kernel_kind(name: str) -> str:
    """Returns a kernel's name without its number, which differs between builds."""
    return re.sub(r"_\d+$", "", name)


def _enclosing(module: str) -> list[str]:
    names = module.split(".")
    paths = ([*(re.sub(r"^\d+$", "*", x) for x in names[:n]), last] for n, last in enumerate(names))
    return [".".join(path) or "(top level)" for path in paths]


def _summed(rows: list[Row]) -> Row:
    """Adds rows up. The sum has the first row's names, and an occupancy only for one kernel."""
    totals: dict[str, Any] = {}
    for name in ("visits", "seconds", "flops", "bytes", "arithmetic_seconds", "memory_seconds"):
        known = [x for row in rows if (x := getattr(row, name)) is not None]
        totals[name] = sum(known) if known else None
    occupancy = rows[0].occupancy if len({row.kernel for row in rows}) == 1 else None
    return replace(rows[0], occupancy=occupancy, **totals)


def _peaks(calls: CallStats) -> tuple[dict[str, float], float | None]:
    from tessera_tvm.profiling import peaks  # which loads the compiler

    device = calls.artifact.device
    if device and device.emulated:
        return {}, None
    machine = device.vendor if device else "cpu", calls.threads
    dtypes = {"float32", *(x.dtype for x in calls.artifact.kernels)}
    dtypes &= {"float32", "float64", *peaks.PRECISIONS} - {"int8" if device else ""}
    rates = {dtype: peaks.flop_rate(*machine, dtype) for dtype in sorted(dtypes)}
    return {dtype: rate for dtype, rate in rates.items() if rate}, peaks.bandwidth(*machine)


def run_of(calls: CallStats) -> Run:
    artifact, (rates, bandwidth) = calls.artifact, _peaks(calls)
    sizes = {x.name: n for x, n in zip(artifact.signature.symbols, calls.sizes, strict=True)}
    kernels, rows = {x.name: x for x in artifact.kernels}, []
    by_site = zip(artifact.sites, calls.nanoseconds, calls.visits, strict=True)
    for site, nanoseconds, count in by_site:
        facts, place = kernels.get(site.kernel), next(iter(site.locations), Location())
        visits = int(count) / calls.count or float(nanoseconds > 0)
        costs = (formulas.value_of(getattr(facts, x, ""), sizes) for x in ("flops", "bytes"))
        flops, moved = (x and x * visits for x in costs)
        rate = rates.get(facts.dtype if facts else "", rates.get("float32"))
        rows.append(
            Row(
                site.kernel,
                str(place),
                place.module,
                visits,
                int(nanoseconds) / calls.count / 1e9,
                flops,
                moved,
                flops and rate and flops / rate,
                moved and bandwidth and moved / bandwidth,
                facts.occupancy if facts else None,
            )
        )
    target, seconds = (artifact.device or artifact.machine).name, calls.duration / calls.count / 1e9
    head = artifact.name, target, calls.threads, sizes, calls.count, seconds
    return Run(*head, rates, bandwidth, tuple(rows))
