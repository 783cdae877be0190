"""The options of a compilation, checked before any work starts."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import tvm

from tessera_tvm.base import config
from tessera_tvm.base.errors import OptionError
from tessera_tvm.base.flags import check_flag
from tessera_tvm.base.modes import NUMERICS
from tessera_tvm.base.target import CpuTarget, GpuTarget, Target, described_cores, resolve
from tessera_tvm.base.tuning_records import Lookup, kept_plan
from tessera_tvm.codegen.cpu.machine import machine_of
from tessera_tvm.compiler import pass_context
from tessera_tvm.passes.context import BisectionHooks, Context
from tessera_tvm.passes.pipeline import disabled_names
from tessera_tvm.passes.quantization.precision import PRECISIONS, QUANTIZED
from tessera_tvm.passes.schedule import decompose
from tessera_tvm.runtime.host import architecture
from tessera_tvm.runtime.model import resolve_threads

_NOMINAL_CORES = 8
# Each sums in an order that the target decides.
_BY_TARGET = (*decompose.CHOICES, "winograd", "pack_convolution", "tile_convolution")


@dataclass(frozen=True)
class Options:
    target: Target
    opt_level: int
    disabled: frozenset[str]
    extra_passes: tuple[Any, ...]
    guards: bool
    precision: str | None = None
    bisection: BisectionHooks = field(default_factory=BisectionHooks)
    tuned: Lookup = kept_plan
    keep_float32: tuple[str, ...] = ()
    gates: dict[str, Any] | None = None
    cached: bool = True  # whether kernels go through the cache of object files
    numerics: str = "fast"
    whole_model: bool = False  # and not a part that was cut from it, which an option may miss

    def context(self) -> Context:
        return Context(
            self.target,
            self.opt_level,
            self.disabled,
            self.guards,
            self.bisection,
            self.precision,
            self.tuned,
            self.keep_float32,
            self.gates,
            self.numerics,
            self.whole_model,
        )


def check_options(
    target: Any = "cpu",
    *,
    opt_level: int | None = None,
    disabled_passes: Iterable[str] = (),
    extra_passes: Iterable[Any] = (),
    threads: int | None = None,
    guards: bool = True,
    precision: str | None = None,
    emulate: bool = False,
    keep_float32: Iterable[str] = (),
) -> Options:
    opt_level = pass_context.opt_level() if opt_level is None else opt_level
    if isinstance(opt_level, bool) or opt_level not in (0, 1, 2, 3):
        raise OptionError(
            f"there is no opt level {opt_level!r}",
            where="opt_level",
            hints=["use 0 (plain loops), 1 (no fusion), 2 (everything) or 3 (a search too)"],
        )
    extra = as_tuple(extra_passes)
    for candidate in extra:
        if not isinstance(candidate, tvm.transform.Pass):
            raise OptionError(
                f"{candidate!r} is not a TVM pass",
                where="extra_passes",
                hints=["give an instance, or wrap a function with tvm.transform.module_pass"],
            )
    disabled = disabled_names([*as_tuple(disabled_passes), *pass_context.disabled_passes(extra)])
    if config.is_set("TESSERA_DISABLE_FUSION"):
        disabled |= {"fuse"}
    if precision not in (None, *PRECISIONS):
        raise OptionError(
            f"there is no precision {precision!r}",
            where="precision",
            hints=f"use None for the model's own, or one of {', '.join(PRECISIONS)}",
        )
    if isinstance(target, list | tuple):
        raise OptionError(
            "only compile takes several targets", where="target", hints="give one of them"
        )
    machine = resolve(
        target, resolve_threads(described_cores(target) if threads is None else threads)
    )
    _check_for_target(machine, precision, threads)
    options = Options(
        _adjusted(machine, precision, check_flag("emulate", emulate)),
        int(opt_level),
        disabled,
        pass_context.enabled(extra),
        check_flag("guards", guards),
        precision,
        keep_float32=_kept_layers(keep_float32, precision),
    )
    return _reproducible(options, NUMERICS.get())


def _kept_layers(keep_float32: Iterable[str], precision: str | None) -> tuple[str, ...]:
    layers = tuple(map(str, as_tuple(keep_float32)))
    if layers and precision in (None, "tf32"):
        raise OptionError(
            f"keep_float32 has no effect with precision={precision!r}",
            where="keep_float32",
            hints='leave it out, or give a precision to exempt the layers from, such as "bf16"',
        )
    return layers


def _check_for_target(target: Target, precision: str | None, threads: int | None) -> None:
    if precision == "tf32" and not (isinstance(target, GpuTarget) and target.has_tf32):
        name = target.arch if isinstance(target, GpuTarget) else "a CPU"
        raise OptionError(
            f"{name} has no TF32 instructions, so precision='tf32' would change nothing",
            where="precision",
            hints='leave it out, or use "bf16" or "fp16"',
        )
    if isinstance(target, GpuTarget) and precision in QUANTIZED:
        message = f"there are no {precision} kernels for a GPU"
        raise OptionError(message, where="precision", hints='use "fp16" or "bf16"')
    if isinstance(target, GpuTarget) and threads not in (None, 1):
        message = f"one thread launches a GPU's kernels, so threads={threads} would change nothing"
        raise OptionError(message, where="threads", hints="leave it out")


def check_targets(target: Any) -> list[Any]:
    """One target, or several CPUs. Of those that the same machines can run, the first is kept."""
    if not isinstance(target, list | tuple):
        return [target]
    if len(target) == 1:
        return list(target)
    hint = 'give one target, or several CPUs: ["cpu:x86-64-v3", "cpu:x86-64-v4"]'
    if not target:
        raise OptionError("the list of targets is empty", where="target", hints=hint)
    distinct: dict[Any, Any] = {}
    for given in target:
        if not isinstance(cpu := resolve(given, 1), CpuTarget):
            message = f"{given} is a GPU, which needs an artifact of its own"
            raise OptionError(message, where="target", hints=hint)
        distinct.setdefault((architecture(cpu.triple), machine_of(cpu).features), given)
    return list(distinct.values())


def _reproducible(options: Options, numerics: str) -> Options:
    """Leave out whatever may round differently with the threads, or with the target."""
    if numerics == "fast":
        return options
    if options.opt_level == 3:
        message = f"opt level 3 searches for tuned plans, and the {numerics} profile uses none"
        raise OptionError(message, where="opt_level", hints="leave it out")
    target, disabled = options.target, options.disabled | {"tuned_plans"}
    if isinstance(target, CpuTarget):
        target = replace(target, cores=_NOMINAL_CORES)
    if numerics == "strict":
        if options.precision:
            message = (
                f"each target has its own {options.precision} arithmetic, so it cannot be strict"
            )
            raise OptionError(message, where="precision", hints="leave precision out")
        plain: Any = {"mmas": ()} if isinstance(target, GpuTarget) else {"bfloat16_dot": False}
        target, disabled = (
            replace(target, strict=True, **plain),
            disabled | disabled_names(_BY_TARGET),
        )
    return replace(options, target=target, disabled=disabled, numerics=numerics)


def _adjusted(target: Target, precision: str | None, emulate: bool) -> Target:
    if isinstance(target, GpuTarget):
        return replace(
            target,
            tf32=precision == "tf32",
            emulated=emulate,
            mmas=() if config.is_set("TESSERA_DISABLE_TENSORCORES") else target.mmas,
            pipeline=target.pipeline and not config.is_set("TESSERA_DISABLE_PIPELINE"),
        )
    if emulate:
        raise OptionError(
            "only a GPU can be emulated", where="emulate", hints='add target="cuda" or "rocm"'
        )
    return target


def as_tuple(given: Any) -> tuple[Any, ...]:
    if given is None:
        return ()
    return tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
