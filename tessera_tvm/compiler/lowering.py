"""Lowers an imported model through the four levels: Graph, Schedule, Tile and Target."""

import time
from collections.abc import Iterator
from functools import cached_property

from tvm import ir

from tessera_tvm.base import progress
from tessera_tvm.base.errors import NumericsError
from tessera_tvm.base.logging import LOG
from tessera_tvm.codegen.generate import GeneratedCode, generate
from tessera_tvm.compiler.edited_options import check_edited_options
from tessera_tvm.compiler.ir_dumper import IRDumper
from tessera_tvm.compiler.levels import LevelIR
from tessera_tvm.compiler.pass_trace import PassTrace
from tessera_tvm.ir.imported import ImportedModel
from tessera_tvm.ir.weight_layout import WeightLayout, lay_out_weights
from tessera_tvm.ir.weights import Weights
from tessera_tvm.passes import pipeline
from tessera_tvm.passes.context import Options
from tessera_tvm.passes.pipeline import PassRun
from tessera_tvm.passes.schedule import edited


class Lowering:
    """One compilation of one model. Each level is computed on first use, and then kept."""

    def __init__(self, imported: ImportedModel, options: Options) -> None:
        self.imported, self.options = imported, options
        self.context = options.context()
        self.context.sizes_checked, self.context.hints = imported.sizes_checked, imported.hints
        if imported.random_op_location and options.numerics != "fast":
            raise NumericsError(
                f"{imported.random_op_location.node} draws new random numbers at each call,"
                f" and the numerics profile is {options.numerics}",
                code="E_NONDETERMINISTIC",
                phase="compile",
                where=imported.random_op_location,
                hints="pass the numbers in, or call .eval() if this is dropout",
            )
        self.weights = Weights(imported.weights)
        self.trace = PassTrace(options.target)
        self.modules = self.trace.modules
        self.dumper = IRDumper(imported.name)
        self._code: GeneratedCode | None = None

    def module(self, level: str) -> ir.IRModule:
        """Returns the module at the level "graph", "schedule" or "tile"."""
        module = self.imported.module
        if not self.modules:
            self.dumper.dump_module("import", module)
        for name in pipeline.LEVELS:
            if name not in self.modules:
                timed = progress.timed(f"the {name.title()} passes")
                with timed, self.weights.active(), self.context.active():
                    for run in self._lower(module, name):
                        self._record(run)
                self.modules[name] = run.module
            module = self.modules[name]
            if name == level:
                break
        return module

    def _lower(self, module: ir.IRModule, level: str) -> Iterator[PassRun]:
        """Runs one level's passes, and then makes the user's edits of that level."""
        edits = self.imported.edits
        if not edits or level == "graph":
            yield from pipeline.lower(module, level)
            return
        check_edited_options(edits, self.options)
        with edited.packing_for(edits):
            module = yield from pipeline.lower(module, level)
        self.context.step, started = f"edit_{level}", time.perf_counter()
        with pipeline.attribute_errors_to(self.context.step):
            module = edited.apply_edits(module, edits, level)
        yield PassRun(self.context.step, time.perf_counter() - started, {}, module)

    def level(self, level: str) -> LevelIR:
        """Returns a level as it is shown to users: as a module, with its weights."""
        self.module(level)
        return self.trace.level(level, self.weights)

    @cached_property
    def weight_layout(self) -> WeightLayout:
        """The places of the weights in the artifact, which the Schedule level decides."""
        return lay_out_weights(self.module("schedule"), self.weights)

    def code(self) -> GeneratedCode:
        """Returns the Target level: the generated code, before it is linked."""
        if self._code is None:
            weights, module, options = self.weight_layout, self.module("tile"), self.options
            sizes = [symbol.name for symbol in self.imported.signature.symbols]
            progress.report("compile", "generate_code")
            started = time.perf_counter()
            with progress.timed("code generation"), pipeline.attribute_errors_to("generate_code"):
                self._code = generate(module, weights, sizes, options.target, options.cached)
            self.trace.add_code(self._code, weights.offsets)
            self._record(PassRun("generate_code", time.perf_counter() - started, {}, None))
            self.dumper.dump_code(self._code)
        return self._code

    def _record(self, run: PassRun) -> None:
        LOG.debug("%s took %.3f s", run.name, run.seconds)
        self.trace.runs.append(run)
        if run.module is not None:
            self.dumper.dump_module(run.name, run.module)

    def text(self, level: str) -> str:
        if level == "target":
            self.code()
        else:
            self.module(level)
        return self.trace(level)
