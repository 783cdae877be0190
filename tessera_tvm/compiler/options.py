"""Validates the options of a compilation, before any work starts."""

import inspect
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TypeAlias

import tvm

from tessera_tvm.base import amx, config
from tessera_tvm.base.errors import OptionError
from tessera_tvm.base.modes import NUMERICS
from tessera_tvm.base.options import as_tuple, check_flag
from tessera_tvm.base.target import CpuTarget, GpuTarget, Target, described_cores, resolve
from tessera_tvm.codegen.cpu.machine import machine_of
from tessera_tvm.compiler import pass_context
from tessera_tvm.passes.context import Options
from tessera_tvm.passes.pipeline import disabled_names
from tessera_tvm.passes.quantization.precision import PRECISIONS, QUANTIZED
from tessera_tvm.passes.schedule import decompose
from tessera_tvm.runtime.host import architecture
from tessera_tvm.runtime.model import resolve_threads

TargetSpec: TypeAlias = str | Target | tvm.target.Target  # a target, as a user may give it

_NOMINAL_CORES = 8  # reproducible builds plan for this many, whatever the machine has
# Strict numerics disable these, since the target decides the order in which each of them sums.
_TARGET_DEPENDENT = (*decompose.CHOICES, "winograd", "pack_convolution", "tile_convolution")


def check_options(
    target: TargetSpec = "cpu",
    *,
    opt_level: int | None = None,
    precision: str | None = None,
    keep_float32: Iterable[str] = (),
    disabled_passes: Iterable[str] = (),
    extra_passes: Iterable[tvm.transform.Pass] = (),
    threads: int | None = None,
    guards: bool = True,
    emulate: bool = False,
) -> Options:
    """Validates the options for one target, under the active `PassContext` and numerics."""
    given_level, names = opt_level, as_tuple(disabled_passes)
    opt_level = pass_context.opt_level() if opt_level is None else opt_level
    if isinstance(opt_level, bool) or opt_level not in (0, 1, 2, 3):
        hint = "use 0 (plain loops), 1 (no fusion), 2 (everything) or 3 (tuning too)"
        raise OptionError(f"there is no opt level {opt_level!r}", where="opt_level", hints=hint)
    extra = as_tuple(extra_passes)
    for candidate in extra:
        if not isinstance(candidate, tvm.transform.Pass):
            hint = "give an instance, or wrap a function with tvm.transform.module_pass"
            raise OptionError(f"{candidate!r} is not a TVM pass", where="extra_passes", hints=hint)
    disabled = disabled_names(pass_context.disabled_passes(names, extra))
    if config.is_set("TESSERA_DISABLE_FUSION"):
        disabled |= {"fuse"}
    if precision not in (None, *PRECISIONS):
        hint = f"use None for the model's own, or one of {', '.join(PRECISIONS)}"
        raise OptionError(f"there is no precision {precision!r}", where="precision", hints=hint)
    if isinstance(target, list | tuple):
        message = "only compile takes several targets"
        raise OptionError(message, where="target", hints="give one of them")
    cores = resolve_threads(described_cores(target) if threads is None else threads)
    machine = resolve(target, cores)
    _check_for_target(machine, precision, threads)
    options = Options(
        _configure_target(machine, precision, check_flag("emulate", emulate)),
        int(opt_level),
        disabled,
        pass_context.selected(extra, given_level, names),
        check_flag("guards", guards),
        precision,
        _check_keep_float32(keep_float32, precision),
    )
    return _apply_numerics(options, NUMERICS.get())


OPTION_NAMES = tuple(inspect.signature(check_options).parameters)


def _check_keep_float32(keep_float32: Iterable[str], precision: str | None) -> tuple[str, ...]:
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


def check_targets(target: TargetSpec | Sequence[TargetSpec]) -> list[TargetSpec]:
    """Validates one target or a list of CPUs, and drops any CPU that equals an earlier one."""
    if not isinstance(target, list | tuple):
        return [target]
    if len(target) == 1:
        return list(target)
    hint = 'give one target, or several CPUs: ["cpu:x86-64-v3", "cpu:x86-64-v4"]'
    if not target:
        raise OptionError("the list of targets is empty", where="target", hints=hint)
    distinct: dict[tuple[str, tuple[str, ...]], TargetSpec] = {}
    for given in target:
        if not isinstance(cpu := resolve(given, 1), CpuTarget):
            message = f"{given} is a GPU, which needs an artifact of its own"
            raise OptionError(message, where="target", hints=hint)
        distinct.setdefault((architecture(cpu.triple), machine_of(cpu).features), given)
    return list(distinct.values())


def _apply_numerics(options: Options, numerics: str) -> Options:
    """Disables whatever rounds differently with the thread count or, if strict, with the target."""
    if numerics == "fast":
        return options
    if options.opt_level == 3:
        message = f"opt level 3 searches for tuned plans, and the {numerics} profile uses none"
        raise OptionError(message, where="opt_level", hints="leave it out")
    target, disabled = options.target, options.disabled | {"tuned_plans"}
    if isinstance(target, CpuTarget):
        target = replace(target, cores=_NOMINAL_CORES)
    else:
        target = target.typical()
    if numerics == "strict":
        if options.precision:
            message = f"{options.precision} arithmetic varies by target, so it cannot be strict"
            raise OptionError(message, where="precision", hints="leave precision out")
        disabled |= disabled_names(_TARGET_DEPENDENT)
        if isinstance(target, GpuTarget):
            target = replace(target, strict=True, mmas=())
        else:
            target = replace(target.without_amx(), strict=True, bfloat16_dot=False)
    return replace(options, target=target, disabled=disabled, numerics=numerics)


def _configure_target(target: Target, precision: str | None, emulate: bool) -> Target:
    if isinstance(target, GpuTarget):
        return replace(
            target,
            tf32=precision == "tf32",
            emulated=emulate,
            mmas=() if config.is_set("TESSERA_DISABLE_TENSORCORES") else target.mmas,
            pipeline=target.pipeline and not config.is_set("TESSERA_DISABLE_PIPELINE"),
        )
    if emulate:
        hint = 'add target="cuda" or "rocm"'
        raise OptionError("only a GPU can be emulated", where="emulate", hints=hint)
    return target.without_amx() if amx.is_disabled() else target
