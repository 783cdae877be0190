"""Questions about a model's graph, which `tessera_tvm.graph` exports.

Each function takes what `compile` takes, with its options, or else a compiled model.
"""

from __future__ import annotations

from typing import Any

from tessera_tvm.base import display
from tessera_tvm.base.display import Document, Table
from tessera_tvm.base.errors import OptionError
from tessera_tvm.compiler import recent
from tessera_tvm.distributed import partitioner
from tessera_tvm.distributed.reports import plan_parts
from tessera_tvm.explorer import builds
from tessera_tvm.explorer.explanation import explanation
from tessera_tvm.lang.ops.directives import program_behind
from tessera_tvm.lang.tensors import Tensor
from tessera_tvm.runtime.listing import LEVELS, Listing, check_level


def _build(model: Any, examples: Any, options: dict[str, Any], until: str) -> builds.Build:
    """A tensor stands for the program that is yet to compute it."""
    with partitioner.planning() as plans:
        source = program_behind(model._node) if isinstance(model, Tensor) else model
        build = builds.sound_build(source, examples, options, until)
    build.plan = plans[-1] if plans else None
    return build


def check(model: Any, example_inputs: Any = None, **options: Any) -> Document:
    """Raise a `TesseraError` unless every value is defined, typed and shaped as Graph IR needs."""
    build = _build(model, example_inputs, options, "graph")
    count = sum(x.name != "input" for x in builds.operators(build.lines("graph")))
    return Document(f"{build.name}: ok, with {count} operators")


def dump_ir(
    model: Any = None,
    example_inputs: Any = None,
    level: str = "graph",
    *,
    show: bool = True,
    **options: Any,
) -> Listing:
    """Show and return one level. Without a model, it is of the last one imported or compiled."""
    if isinstance(example_inputs, str):
        example_inputs, level = None, example_inputs
    elif isinstance(model, str) and model in LEVELS:
        model, level = None, model
    check_level(level)
    model = recent.latest() if model is None else model
    if model is None:
        raise OptionError("there is no model to dump", hints="give one, or compile one first")
    build = _build(model, example_inputs, options, level.removeprefix("target"))
    listing = Listing(level, build.artifact.ir(level) if build.artifact else build.trace(level))
    return display.show(listing) if show else listing


def trace(model: Any, example_inputs: Any = None, **options: Any) -> Document:
    """The operators of Graph IR in the order that they run, each with what it waits for."""
    build = _build(model, example_inputs, options, "graph")
    rows = [
        [x.value, x.name, ", ".join(x.reads), x.type, "".join(map(str, x.places[:1]))]
        for x in builds.operators(build.lines("graph"))
    ]
    return Document(build.name, Table(["value", "operator", "reads", "type", "from"], rows))


def explain(
    model: Any, example_inputs: Any = None, *, show: bool = True, **options: Any
) -> Document:
    """Show and return what fused, what did not and why, the tiles, memory and collectives."""
    build = _build(model, example_inputs, options, "schedule")
    report = explanation(build, *plan_parts(build.plan) if build.plan else ())
    return display.show(report) if show else report
