"""The whole pipeline, from imported Relax to Tile IR. `target.codegen` takes it from there."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import tvm

from tessera_tvm.base.errors import OptionError, TesseraError
from tessera_tvm.base.target import CpuTarget, GpuTarget
from tessera_tvm.passes.context import context
from tessera_tvm.passes.failure import internal_error
from tessera_tvm.passes.graph import (
    activations,
    attention,
    batch_norm,
    norms,
    projections,
    simplify,
)
from tessera_tvm.passes.graph.constants import fold_constants
from tessera_tvm.passes.quantization import integers, precision
from tessera_tvm.passes.rewrite import rules_of
from tessera_tvm.passes.sanitize import (
    canonicalize,
    collectives,
    dtypes,
    guards,
    indices,
    sizes,
    statistics,
)
from tessera_tvm.passes.sanitize.prepare import prepare
from tessera_tvm.passes.schedule import (
    decompose,
    layout,
    legalize,
    memory,
    outline,
    packing,
    plans,
    tiling,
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
        rules_of(sizes, canonicalize, dtypes, statistics, indices, guards, collectives),
    ),
)

LEVELS: dict[str, tuple[Step, ...]] = {
    "graph": (
        # The sanitizers, then the user's own passes, come first.
        Step("integer_products", 2, rules_of(integers)),
        Step("simplify", 1, _CLEANUP),
        Step("recognize", 2, (*_CLEANUP, *rules_of(activations, norms, attention))),
        Step("fold_batch_norm", 2, (*_CLEANUP, *rules_of(batch_norm))),
        Step("merge_qkv", 2, (*_CLEANUP, *rules_of(projections))),
        Step("lower_precision", 0, transform=precision.lower_precision),
    ),
    "schedule": (
        Step("decompose", 0, rules_of(decompose), choices=decompose.CHOICES),
        Step("channels_last", 2, (*_CLEANUP, *rules_of(layout))),
        Step("winograd", 2, (*_CLEANUP, *rules_of(winograd)), targets=(CpuTarget,)),
        Step("pack_weights", 2, (*_CLEANUP, *rules_of(packing)), targets=(CpuTarget,)),
        Step("tile_products", 2, (*_CLEANUP, *rules_of(tiling)), targets=(GpuTarget,)),
        Step("legalize", 0, transform=legalize.legalize),
        Step("fuse", 2, transform=outline.fuse, code="E_SCHEDULE_FUSE_FAIL"),
        Step("outline", 0, transform=outline.outline),
        Step("plan_kernels", 0, transform=plans.plan_kernels, choices=plans.CHOICES),
        Step("plan_memory", 0, transform=memory.plan_memory),
    ),
    "tile": (Step("emit_kernels", 0, transform=emit_kernels),),
}


class Observer(Protocol):
    def starting(self, name: str) -> None: ...

    def finished(self, name: str, module: Any) -> None: ...


def lower(module: Any, level: str, extra_passes: Sequence[Any], observer: Observer) -> Any:
    """Take a module from the level before `level` to `level`, under the active context."""
    if level == "graph":
        module = _run_steps(module, SANITIZE, observer, level)
        for extra in extra_passes:
            context().step = name = str(extra.info.name)
            if context().allows("", None):
                before, module = module, _run(extra, module, observer)
                with blaming(name):  # what cannot be sanitized now was fine before it
                    module = _run_steps(module, SANITIZE, observer, level)
                    verify_interface(before, module)
    return _run_steps(module, LEVELS[level], observer, level)


@contextmanager
def blaming(name: str) -> Iterator[None]:
    """Name the pass behind any error that is raised inside."""
    try:
        yield
    except TesseraError as error:
        error.pass_name = name
        raise


def _run_steps(module: Any, steps: Sequence[Step], observer: Observer, level: str) -> Any:
    for step in steps:
        wanted = step.opt_level <= context().opt_level and step.name not in context().disabled
        if wanted and isinstance(context().target, step.targets):
            module = _run(step.as_pass(), module, observer, step)
    verify(module, level)
    return module


def _run(tvm_pass: Any, module: Any, observer: Observer, step: Step | None = None) -> Any:
    context().step = name = step.name if step else str(tvm_pass.info.name)
    observer.starting(name)
    with blaming(name):
        try:
            # A pass may update its module in place, and the caller's must stay as it is.
            module = tvm_pass(tvm.IRModule(dict(module.functions_items())))
        except Exception as copy:
            error, context().raised = context().raised or copy, None
            if isinstance(error, TesseraError) or not isinstance(error, Exception):
                raise error from error.__cause__
            optional = name if step and step.opt_level else None
            code = step.code if step else Step.code
            raise internal_error(f"the pass {name}", error, None, optional, code) from error
    observer.finished(name, module)
    return module


def _required_by_name() -> dict[str, bool]:
    steps = [*SANITIZE, *(step for steps in LEVELS.values() for step in steps)]
    rules = [*(rule for step in steps for rule in step.rules), *rules_of(legalize)]
    required = {s.name: not s.opt_level for s in steps} | {r.name: r.required for r in rules}
    return required | {choice: False for step in steps for choice in step.choices}


def is_pass_name(name: str) -> bool:
    """Whether it names one of Tessera's passes, rules or choices."""
    return name.removeprefix(PREFIX) in _required_by_name()


def disabled_names(names: Iterable[str]) -> frozenset[str]:
    """Check the names of passes and rules that a user wants left out."""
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
