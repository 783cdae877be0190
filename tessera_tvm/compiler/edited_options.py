"""Ties the edits of Schedule IR and Tile IR to the options that the edited IR was made with."""

from collections.abc import Iterable
from dataclasses import replace

from tvm.ir.transform import Pass, Sequential

from tessera_tvm.base.errors import OptionError
from tessera_tvm.base.target import CpuTarget, GpuTarget
from tessera_tvm.ir.edits import Edits
from tessera_tvm.passes.context import Options
from tessera_tvm.passes.schedule import tuned


def deciding_options(options: Options) -> dict[str, object]:
    """Returns the options that decide which kernels there are. Each may alter those after it."""
    target = options.target
    return {
        "numerics": options.numerics,
        "precision": options.precision,
        "keep_float32": sorted(options.keep_float32),
        "target": (
            replace(target, emulated=False, host=replace(target.host, cores=1))
            if isinstance(target, GpuTarget)
            else replace(target, cores=1)
        ),
        "threads": 1 if isinstance(target, GpuTarget) else target.cores,
        "opt_level": options.opt_level,
        "guards": options.guards,
        "disabled_passes": sorted(options.disabled - {tuned.CHOICE}),
        "extra_passes": _flattened(options.extra_passes),
    }


def _flattened(passes: Iterable[Pass]) -> list[Pass]:
    """Opens each `Sequential`, which is built anew for each compile that skips a part of it."""
    parts = (_flattened(x.passes) if isinstance(x, Sequential) else [x] for x in passes)
    return [x for part in parts for x in part]


def check_edited_options(edits: Edits, options: Options) -> None:
    """Refuses options under which the kernels would not be the ones that were edited."""
    given = deciding_options(options)
    for name, value in edits.options.items():
        if given[name] != value:
            before, now = _text(name, value), _text(name, given[name])
            now = "other settings of that name" if now == before else now
            raise OptionError(
                f"this program's kernels were edited for {before}, and not for {now}",
                where=name,
                hints=[f"use {before} here too", "or lower with these options, and edit that"],
            )


def _text(name: str, value: object) -> str:
    if isinstance(value, CpuTarget):
        value = f"cpu:{value.cpu}"
    elif isinstance(value, GpuTarget):
        value = f"{value.vendor}:{value.arch}"
    elif name == "extra_passes" and isinstance(value, list):
        return f"{name}=[{', '.join(str(x.info.name) for x in value)}]"
    return f"the {value} numerics profile" if name == "numerics" else f"{name}={value!r}"
