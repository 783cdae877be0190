"""`import_model`, and the `Program` it returns, which can be lowered or compiled repeatedly."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from tvm import ir

from tessera_tvm.base import progress
from tessera_tvm.base.display import Document, fact_table, format_si
from tessera_tvm.base.errors import OptionError
from tessera_tvm.compiler import recent
from tessera_tvm.compiler.lowering import Lowering
from tessera_tvm.compiler.options import TargetSpec, check_options
from tessera_tvm.frontends.sources import export_source
from tessera_tvm.ir.imported import ImportedModel
from tessera_tvm.ir.parser import Operators, read_edited
from tessera_tvm.runtime.listing import Listing, check_level
from tessera_tvm.runtime.signature import Signature
from tessera_tvm.runtime.structure import describe_interface
from tessera_tvm.schedules.common.elementwise import OPERATORS
from tessera_tvm.schedules.families import FAMILIES


class Program:
    """An imported model. Its weights are views of the source's, and compiling copies them."""

    def __init__(self, imported: ImportedModel) -> None:
        self._imported = imported

    @property
    def module(self) -> ir.IRModule:
        """The Relax module as it was imported. Weights are the trailing parameters of `main`."""
        return self._imported.module

    @property
    def signature(self) -> Signature:
        return self._imported.signature

    def lower(
        self,
        level: str = "graph",
        *,
        target: TargetSpec = "cpu",
        opt_level: int | None = None,
        precision: str | None = None,
        keep_float32: Iterable[str] = (),
        disabled_passes: Iterable[str] = (),
        extra_passes: Iterable[ir.transform.Pass] = (),
        threads: int | None = None,
        guards: bool = True,
        emulate: bool = False,
    ) -> Listing:
        """Returns the IR at "graph", "schedule", "tile" or "target". Nothing is linked or run."""
        check_level(level)
        options = check_options(
            target,
            opt_level=opt_level,
            disabled_passes=disabled_passes,
            extra_passes=extra_passes,
            threads=threads,
            guards=guards,
            precision=precision,
            emulate=emulate,
            keep_float32=keep_float32,
        )
        lowering = Lowering(self._imported, replace(options, whole_model=True))
        text = lowering.text(level)
        if level != "graph":
            return Listing(level, text)
        graph = replace(self._imported, module=lowering.module(level), weights=lowering.weights)
        parsers = {name: x.parse for x in FAMILIES.values() if x.parse for name in x.anchors}
        operators = Operators(OPERATORS, parsers)
        return Listing(level, text, lambda edited: Program(read_edited(graph, edited, operators)))

    def _repr_html_(self) -> str:
        weights = self._imported.weights
        size = f"{format_si(weights.nbytes(), 'B')}, in {len(weights)} tensors"
        rows = *describe_interface(self.signature), ("weights", size)
        return Document(f"Program {self._imported.name}", fact_table(*rows))._repr_html_()

    def __repr__(self) -> str:
        inputs = ", ".join(spec.name for spec in self.signature.inputs)
        return f"<Program {self._imported.name}({inputs})>"


class Subgraph(Program):
    """One of several graphs that make up a model. `precision` need not find a GEMM in it."""


def convert(front_end: Callable[[], ImportedModel]) -> Program:
    """Runs the import phase."""
    progress.report("import", "convert its operators")
    with progress.timed("import"):
        return recent.remember(Program(front_end()))


def import_model(
    source: object, example_inputs: object = None, *, dynamic_shapes: object = None
) -> Program:
    """Exports and imports a model, without compiling it. The arguments are those of `compile`."""
    if not isinstance(source, Program):
        progress.report("export", "read or trace the model")
        with progress.timed("export"):
            exported = export_source(source, example_inputs, dynamic_shapes)
        return convert(exported.convert)
    if dynamic_shapes is not None:
        raise OptionError(
            "a Program's shapes were fixed when it was imported",
            where="dynamic_shapes",
            hints=["give dynamic_shapes to import_model"],
        )
    return source
