"""Questions about a model's graph, which `tessera_tvm.graph` exports.

Each function takes what `compile` takes, with its options, or else a compiled model. The default
model is the last one that was imported, compiled or called.
"""

from collections.abc import Iterable

from tessera_tvm.base import display
from tessera_tvm.base.display import Document, Part, Table
from tessera_tvm.base.errors import OptionError
from tessera_tvm.compiler import recent
from tessera_tvm.distributed.reports import plan_parts
from tessera_tvm.explorer import builds
from tessera_tvm.explorer.explanation import explanation
from tessera_tvm.lang import partitioning
from tessera_tvm.lang.tensors import Tensor
from tessera_tvm.runtime.artifact import LEVELS
from tessera_tvm.runtime.listing import Listing, check_level


def _build(
    model: object, examples: object, options: dict[str, object], until: str
) -> tuple[builds.Build, Iterable[Part]]:
    """Returns a model's build and a lazy description of how it is sharded, or raises its error.

    A tensor of the tensor language stands for the program that will compute it.
    """
    model = recent.latest() if model is None else model
    if model is None:
        hint = "give one, or compile or call one first"
        raise OptionError("there is no model to look at", hints=hint)
    with partitioning.plan_only() as plans:
        source = partitioning.pending_program(model._node) if isinstance(model, Tensor) else model
        build = builds.build(source, examples, options, until)
    if build.error:
        raise build.error
    return build, plan_parts(plans[-1]) if plans else ()


def check(model: object = None, example_inputs: object = None, **options: object) -> Document:
    """Raises a `TesseraError` unless every value is defined, typed and shaped as Graph IR needs."""
    build, _ = _build(model, example_inputs, options, "graph")
    count = sum(x.name != "input" for x in builds.operators(build.lines("graph")))
    return Document(f"{build.name}: ok, with {count} operators")


def dump_ir(
    model: object = None,
    example_inputs: object = None,
    level: str = "graph",
    *,
    show: bool = True,
    **options: object,
) -> Listing:
    """Shows and returns one level of IR."""
    if isinstance(example_inputs, str):
        level, example_inputs = example_inputs, None
    elif isinstance(model, str) and model in LEVELS:
        level, model = model, None
    check_level(level)
    build, _ = _build(model, example_inputs, options, level.removeprefix("target"))
    if build.artifact:
        listing = Listing.of(build.artifact, level)
    else:
        trace = build.trace
        assert trace is not None
        listing = Listing(level, trace(level), lambda: trace.level(level, None))
    return display.show(listing) if show else listing


def trace(model: object = None, example_inputs: object = None, **options: object) -> Document:
    """Lists the operators of Graph IR in the order that they run, with the values they read."""
    build, _ = _build(model, example_inputs, options, "graph")
    rows = [
        [x.value, x.name, ", ".join(x.reads), x.type, "".join(map(str, x.locations[:1]))]
        for x in builds.operators(build.lines("graph"))
    ]
    return Document(build.name, Table(["value", "operator", "reads", "type", "from"], rows))


def explain(
    model: object = None, example_inputs: object = None, *, show: bool = True, **options: object
) -> Document:
    """Shows and returns what fused, what did not and why, the tiles, memory and collectives."""
    build, sharding = _build(model, example_inputs, options, "schedule")
    report = explanation(build, *sharding)
    return display.show(report) if show else report
