"""Describes each kernel for the explorer's page: its call sites, its costs and its launches."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from tessera_tvm.base import formulas
from tessera_tvm.base.display import format_si
from tessera_tvm.base.errors import Location
from tessera_tvm.explorer.builds import Build
from tessera_tvm.explorer.sections import called_name
from tessera_tvm.ir.location import LAYOUT_CHANGE
from tessera_tvm.ir.printer import Line
from tessera_tvm.profiling.profiles import METRICS
from tessera_tvm.profiling.runs import Row, Run
from tessera_tvm.runtime.artifact import DeviceCode, KernelFacts

Json = dict[str, object]
Numbering = Callable[[Iterable[Location]], list[int]]


def _call_sites(build: Build, schedule: Sequence[Line]) -> dict[str, list[Sequence[Location]]]:
    sites: dict[str, list[Sequence[Location]]] = defaultdict(list)
    if build.artifact:
        for site in build.artifact.sites:
            sites[site.kernel].append(site.locations)
    else:
        for line, locations in schedule:
            sites[called_name(line)].append(locations)
    return sites


def _total(formula: str, launches: int) -> str:
    """Formats a cost over all launches. One that depends on a symbolic size stays a formula."""
    if (value := formulas.value_of(formula, {})) is not None:
        return format_si(value * launches)
    return f"{launches} * ({formula})" if formula and launches > 1 else formula


def _metrics(kernel: KernelFacts, launches: int, row: Row | None) -> dict[str, str]:
    """Returns the cells of a kernel's row in a profile, with whatever is known without a run."""
    cells = {
        title: cell(row) if row else "-" for x in METRICS.values() for title, cell in x.items()
    }
    for title, formula in (("FLOPs", kernel.flops), ("bytes", kernel.bytes)):
        if cells[title] == "-":
            cells[title] = _total(formula, launches)
    cells["occupancy"] = "" if kernel.occupancy is None else f"{kernel.occupancy:.0%}"
    return {title: cell for title, cell in cells.items() if cell not in ("", "-")}


def _gpu_launches(kernel: KernelFacts, device: DeviceCode | None) -> list[Json]:
    return [
        {"threads": x.threads, "shared": f"{x.shared_bytes:,} B"}
        for x in (device.kernels if device else ())
        if x.name in kernel.symbols
    ]


def kernel_details(
    build: Build, schedule: Sequence[Line], run: Run | str, numbers: Numbering
) -> list[Json]:
    """Lists the kernels from the slowest down, or by their arithmetic if they were not timed."""
    sites, rows = _call_sites(build, schedule), run.by_kernel() if isinstance(run, Run) else {}
    whole = sum(row.seconds for row in rows.values())

    def weight(kernel: KernelFacts) -> tuple[float, int]:
        flops = (formulas.value_of(kernel.flops, defaultdict(lambda: 1))) or 0
        seconds = rows[kernel.name].seconds if kernel.name in rows else 0.0
        return seconds, flops * len(sites[kernel.name])

    def describe(kernel: KernelFacts) -> Json:
        calls, row = sites[kernel.name], rows.get(kernel.name)
        return {
            "name": kernel.name,
            "symbol": next(iter(kernel.symbols), ""),
            "operators": kernel.operators,
            "plan": kernel.plan,
            "reason": kernel.reason,
            "sites": list(map(numbers, calls)),  # the anchor's location comes first in each
            "inserted": sum(LAYOUT_CHANGE in locations for locations in calls),
            "ms": 1e3 * row.seconds if row else None,
            "share": row.seconds / whole if row and whole else None,
            "metrics": _metrics(kernel, len(calls), row),
            "gpu": _gpu_launches(kernel, build.artifact.device if build.artifact else None),
        }

    return list(map(describe, sorted(build.kernels(), key=weight, reverse=True)))
