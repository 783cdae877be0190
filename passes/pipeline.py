"""Lists and runs the passes from imported Relax to Tile IR, where `codegen` takes over."""

import difflib
import time
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from tvm import ir

from tessera_tvm.base import progress
from tessera_tvm.base.errors import OptionError, TesseraError
from tessera_tvm.base.target import CpuTarget, GpuTarget
from tessera_tvm.passes.context import context
from tessera_tvm.passes.extra import run_extra_pass
from tessera_tvm.passes.failure import blame_user_pass, internal_error, user_pass_error
from tessera_tvm.passes.graph import (
    activations,
    attention,
    batch_norm,
    norms,
    projections,
    simplify,
)
from tessera_tvm.passes.graph.constants import fold_constants
from tessera_tvm.passes.quantization import blocks, integers, precision
from tessera_tvm.passes.rewrite import rules_of
from tessera_tvm.passes.sanitize import (
    canonicalize,
    collectives,
    conv_transpose,
    dtypes,
    experts,
    guards,
    indices,
    sizes,
    statistics,
)
from tessera_tvm.passes.sanitize.kernels import all_unchecked
from tessera_tvm.passes.sanitize.prepare import prepare
from tessera_tvm.passes.schedule import (
    channel_scales,
    copies,
    cpu_attention,
    decompose,
    direct,
    dot_products,
    exact_narrowing,
    fft,
    grouped_matmul,
    indexing,
    layout,
    legalize,
    memory,
    mlp,
    norm_layout,
    outline,
    packing,
    pairing,
    plans,
    strided_matmul,
    tied_embeddings,
    tiling,
    transposed,
    upsampling,
    weight_only,
    winograd,
)
from tessera_tvm.passes.step import PREFIX, Step
from tessera_tvm.passes.tile.kernels import emit_kernels
from tessera_tvm.passes.verify import verify, verify_interface

_CLEANUP = (fold_constants, *rules_of(simplify))

SANITIZE = (
    Step("prepare", 0, transform=prepare),
    Step(
        "sanitize",
        0,
        rules_of(
            sizes,
            canonicalize,
            dtypes,
            statistics,
            indices,
            guards,
            experts,
            collectives,
            conv_transpose,
        ),
    ),
)

LEVELS: dict[str, tuple[Step, ...]] = {
    "graph": (
        # `lower` runs SANITIZE and the user's own passes before these.
        Step("integer_products", 2, rules_of(integers)),
        Step("block_products", 2, rules_of(blocks)),
        Step("simplify", 1, _CLEANUP),
        Step("recognize", 2, (*_CLEANUP, *rules_of(activations, norms, attention))),
        Step("fold_batch_norm", 2, (*_CLEANUP, *rules_of(batch_norm))),
        Step("merge_qkv", 2, (*_CLEANUP, *rules_of(projections))),
        Step("lower_precision", 0, transform=precision.lower_precision),
    ),
    "schedule": (
        Step("delay_upsampling", 2, (*_CLEANUP, *rules_of(upsampling))),
        Step("pair_reductions", 2, rules_of(pairing), targets=(CpuTarget,)),
        Step("lower_fft", 0, rules_of(fft), choices=(fft.CHOICE,)),
        Step(
            "decompose",
            0,
            rules_of(transposed, decompose, cpu_attention, grouped_matmul, weight_only),
            choices=decompose.CHOICES,
        ),
        Step("narrow_weights", 2, (*_CLEANUP, *rules_of(exact_narrowing)), targets=(CpuTarget,)),
        Step("dot_products", 2, (*_CLEANUP, *rules_of(dot_products)), targets=(CpuTarget,)),
        Step("channels_last", 2, (*_CLEANUP, *rules_of(layout, norm_layout))),
        Step("index_operators", 2, (*_CLEANUP, *rules_of(indexing)), targets=(CpuTarget,)),
        Step("winograd", 2, (*_CLEANUP, *rules_of(winograd)), targets=(CpuTarget,)),
        Step(
            "direct_convolutions",
            2,
            (*_CLEANUP, *rules_of(channel_scales, direct)),
            targets=(CpuTarget,),
        ),
        Step(
            "pack_weights", 2, (*_CLEANUP, *rules_of(strided_matmul, packing)), targets=(CpuTarget,)
        ),
        Step("fuse_mlp", 2, rules_of(mlp), targets=(CpuTarget,)),
        Step("tile_products", 2, (*_CLEANUP, *rules_of(tiling)), targets=(GpuTarget,)),
        Step("rearrange_copies", 2, (*_CLEANUP, *rules_of(copies, tied_embeddings))),
        Step("legalize", 0, transform=legalize.legalize),
        Step("fuse", 2, transform=outline.fuse, code="E_SCHEDULE_FUSE_FAIL"),
        Step("outline", 0, transform=outline.outline),
        Step("plan_kernels", 0, transform=plans.plan_kernels, choices=plans.CHOICES),
        Step("plan_memory", 0, transform=memory.plan_memory),
    ),
    "tile": (Step("emit_kernels", 0, transform=emit_kernels),),
}


class PassRun(NamedTuple):
    """The record of one run of a pass."""

    name: str
    seconds: float
    rules: dict[str, int]  # how often each rule was applied
    module: ir.IRModule | None  # the pass's result; None for code generation


# Yields the record of each pass as it finishes, and returns the last module.
_Runs = Generator[PassRun, None, ir.IRModule]


def lower(module: ir.IRModule, level: str) -> _Runs:
    """Lowers a module from the previous level to `level`, under the active context."""
    if level == "graph":
        module = module if context().sizes_checked else all_unchecked(module)
        module = yield from _run_steps(module, SANITIZE, level)
        for extra in context().extra_passes:
            context().step = name = str(extra.info.name)
            if context().allows("", None):
                changed = yield from _run_pass(extra, module)
                # The module was sound before the user's pass.
                with attribute_errors_to(name), blame_user_pass():
                    changed = yield from _run_steps(all_unchecked(changed), SANITIZE, level)
                    verify_interface(module, changed)
                module = changed
    return (yield from _run_steps(module, LEVELS[level], level))


@contextmanager
def attribute_errors_to(pass_name: str) -> Iterator[None]:
    try:
        yield
    except TesseraError as error:
        error.pass_name = pass_name
        raise


def _run_steps(module: ir.IRModule, steps: Sequence[Step], level: str) -> _Runs:
    for step in steps:
        wanted = step.opt_level <= context().opt_level and step.name not in context().disabled
        if wanted and isinstance(context().target, step.targets):
            module = yield from _run_pass(step.as_pass(), module, step)
    verify(module, level)
    return module


def _run_pass(tvm_pass: ir.transform.Pass, module: ir.IRModule, step: Step | None = None) -> _Runs:
    """Runs one of Tessera's steps, or a user's pass if `step` is None."""
    shared = context()
    shared.step = name = step.name if step else str(tvm_pass.info.name)
    progress.report("compile", name)
    started, earlier_rewrites = time.perf_counter(), len(shared.rewrites)
    with attribute_errors_to(name):
        try:
            # A pass may update its module in place, so it gets a copy of the caller's.
            copy = ir.IRModule(dict(module.functions_items()))
            module = tvm_pass(copy) if step else run_extra_pass(tvm_pass, copy, shared.opt_level)
        except Exception as from_tvm:
            error, shared.raised = shared.raised or from_tvm, None
            if step is None and isinstance(error, Exception):
                failure = user_pass_error(name, error)
                raise failure from failure.__cause__
            if isinstance(error, TesseraError) or not isinstance(error, Exception):
                raise error from error.__cause__
            optional = name if step and step.opt_level else None
            code = step.code if step else Step.code
            raise internal_error(f"the pass {name}", error, None, optional, code) from error
    rules = Counter(x.rule for x in shared.rewrites[earlier_rewrites:] if x.rule)
    yield PassRun(name, time.perf_counter() - started, dict(rules), module)
    return module


def _required_by_name() -> dict[str, bool]:
    """Maps the name of every pass, rule and choice to whether it is required."""
    steps = [*SANITIZE, *(step for steps in LEVELS.values() for step in steps)]
    rules = [*(rule for step in steps for rule in step.rules), *rules_of(legalize)]
    required = {s.name: not s.opt_level for s in steps} | {r.name: r.required for r in rules}
    return required | {choice: False for step in steps for choice in step.choices}


def is_pass_name(name: str) -> bool:
    """Returns whether `name` is one of Tessera's passes, rules or choices."""
    return name.removeprefix(PREFIX) in _required_by_name()


def lowest_level(name: str) -> int:
    """Returns the lowest opt level at which a pass runs, or else any pass that has the rule."""
    steps, name = [step for steps in LEVELS.values() for step in steps], name.removeprefix(PREFIX)
    levels = (x.opt_level for x in steps if name in (x.name, *(rule.name for rule in x.rules)))
    return min(levels, default=0)


def disabled_names(names: Iterable[str]) -> frozenset[str]:
    """Validates the names in `disabled_passes`, and returns them without their prefix."""
    required = _required_by_name()
    optional = [name for name, needed in required.items() if not needed]
    chosen = [str(name).removeprefix(PREFIX) for name in names]
    for name in (name for name in chosen if name not in optional):
        close = difflib.get_close_matches(name, optional, n=1)
        raise OptionError(
            f"{name!r} is required, and cannot be disabled"
            if name in required
            else f"there is no pass or rule called {name!r}",
            where="disabled_passes",
            hints=[*(f"did you mean {c!r}?" for c in close), f"optional: {', '.join(optional)}"],
        )
    return frozenset(chosen)
