"""`import_model`, and the `Program` it returns, which can be lowered or compiled repeatedly."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

import numpy as np
from tvm import ir

from tessera_tvm.base import progress
from tessera_tvm.base.display import Document, fact_table, format_si
from tessera_tvm.base.errors import OptionError
from tessera_tvm.compiler import editing, recent
from tessera_tvm.compiler.levels import LevelIR
from tessera_tvm.compiler.lowering import Lowering
from tessera_tvm.compiler.options import TargetSpec, check_options
from tessera_tvm.frontends.sources import export_source
from tessera_tvm.ir.imported import ImportedModel
from tessera_tvm.runtime.listing import Listing, check_level
from tessera_tvm.runtime.signature import Signature
from tessera_tvm.runtime.structure import describe_interface


class Program:
    """An imported model. Its weights are views of the source's, and compiling copies them."""

    def __init__(self, imported: ImportedModel) -> None:
        self._imported = imported

    @property
    def module(self) -> ir.IRModule:
        """A copy of the imported Relax module. Weights are the trailing parameters of `main`."""
        return self._level().module()

    @property
    def weights(self) -> Mapping[str, np.ndarray]:
        """Read-only copies of the weights, by the names of their parameters in `module`."""
        return self._level().weights()

    @property
    def signature(self) -> Signature:
        return self._imported.signature

    def with_constants(self) -> ir.IRModule:
        """Returns `module` with the weights bound as constants, for TVM's own tools."""
        return self._level().with_constants()

    def with_module(
        self, module: ir.IRModule, weights: Mapping[str, object] | None = None
    ) -> "Program":
        """Returns a program that has a transformed `module`, and this one's signature and weights.

        `weights` gives the values of new weight parameters, or new values for the old ones.
        """
        return Program(
            editing.with_module(self._imported, module, {} if weights is None else weights)
        )

    def _level(self) -> LevelIR:
        return LevelIR("imported", self._imported.module, self._imported.weights)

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
        if level == "target":
            return Listing(level, text)

        def editor(edited: object, weights: Mapping[str, object]) -> Program:
            return Program(editing.edited_model(lowering, level, edited, weights))

        return Listing(level, text, lambda: replace(lowering.level(level), editor=editor))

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
