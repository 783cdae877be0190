"""Runs one of Dynamo's graphs, and compiles it whenever no compiled code fits a call."""

import threading
import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from tessera_tvm.base.errors import LaunchError, OptionError, TesseraError
from tessera_tvm.base.logging import LOG
from tessera_tvm.base.options import check_names
from tessera_tvm.compiler.options import OPTION_NAMES
from tessera_tvm.compiler.program import Program, Subgraph
from tessera_tvm.driver.api import compile
from tessera_tvm.frontends.torch.internals import is_in_forward_ad
from tessera_tvm.integrations.dynamo import autograd_barrier, weight_hashes
from tessera_tvm.integrations.dynamo.aliased_inputs import Span, shared_spans
from tessera_tvm.integrations.dynamo.captured_graph import Args, CapturedGraph
from tessera_tvm.integrations.dynamo.exporting import Specialization, TracedGraph, trace
from tessera_tvm.integrations.dynamo.result_layouts import ResultAssembler
from tessera_tvm.integrations.dynamo.weight_folding import Build, WeightFolder
from tessera_tvm.passes.quantization.precision import QUANTIZED
from tessera_tvm.runtime.model import resolve_threads

_MAX_VARIANTS = 16  # for one build; each has its own copy of the folded weights
_SIZE_ERRORS = ("E_LAUNCH_INVALID_SHAPE", "E_LAUNCH_INVALID_ARGUMENT", "E_SHAPE_MISMATCH")


def _layout(x: torch.Tensor) -> tuple[object, ...]:
    return x.shape, x.dtype, x.device, x.stride() if x.layout == torch.strided else None


class _Variant:
    """A compiled model, and the specialization that says which calls it serves."""

    def __init__(
        self,
        captured: CapturedGraph,
        spec: Specialization,
        traced: TracedGraph,
        args: Args,
        options: dict[str, Any],
    ) -> None:
        self.spec, self.dynamic_values = spec, captured.dynamic_values(args)
        self._constants = dict(enumerate(filter(weight_hashes.is_hashable, traced.constants)))
        self._snapshot = self._constants_now()
        program = (Program if captured.is_whole else Subgraph)(traced.imported)
        self._passed = spec.passed(captured)
        self._is_random = len(program.signature.parameters) > len(self._passed) + len(spec.spans)
        examples = (*self._inputs(args), *[torch.zeros(1, dtype=torch.int64)] * self._is_random)
        self._model = compile(program, examples, **options)

    def serves(self, args: Args, spans: tuple[Span, ...]) -> bool:
        return (
            spans == self.spec.spans
            and all(repr(args[n].item()) == text for n, text in self.spec.floats.items())
            and (not self._constants or self._constants_now() == self._snapshot)
        )

    def _constants_now(self) -> tuple[object, ...]:
        return weight_hashes.of(self._constants), *map(_layout, self._constants.values())

    def _inputs(self, args: Args) -> list[object]:
        return [*map(args.__getitem__, self._passed), *(x.of(args) for x in self.spec.spans)]

    def run(self, args: Args) -> Args:
        seed = [torch.randint(1 << 62, (1,), device="cpu")] if self._is_random else []
        return self._model(*self._inputs(args), *seed)


class CompiledGraph:
    """Serves a graph's calls. Dynamo neither passes nor checks its last arguments, `lifted`."""

    def __init__(
        self,
        captured: CapturedGraph,
        lifted: list[torch.Tensor],
        options: dict[str, Any],
        mode: str | None,
    ) -> None:
        self._captured, self._options, self._mode = captured, options, mode
        self._lifted, self._layouts = lifted, list(map(_layout, lifted))
        self._is_frozen = options.pop("freezing", False)
        self._folder: WeightFolder[_Variant] | None = None
        self._written: frozenset[int] = frozenset()
        self._floats: dict[int, str] = {}  # the floats that have had only one value so far
        self._lock = threading.RLock()

    @cached_property
    def _results(self) -> ResultAssembler:
        return ResultAssembler(self._captured)

    def call(self, *args: torch.Tensor) -> tuple[object, ...]:
        captured = self._captured
        if is_in_forward_ad():
            autograd_barrier.refuse(captured.location)
        try:
            if self._lifted:
                args = (*args, *self._checked_lifted(len(args)))
            results = self._results.assemble(args, self._run(args), self._written)
        except TesseraError as error:
            error.place(captured.location)
            raise
        if captured.grad_modes:
            torch.set_grad_enabled(captured.grad_modes[-1])
        return results

    def _checked_lifted(self, start: int) -> list[torch.Tensor]:
        for n, (tensor, layout) in enumerate(zip(self._lifted, self._layouts, strict=True), start):
            if _layout(tensor) != layout:
                raise LaunchError(
                    f"{self._captured.name(n)} has another shape, layout, dtype or device than "
                    "when Dynamo captured it as a constant",
                    code="E_LAUNCH_INVALID_ARGUMENT",
                    hints="call torch.compiler.reset() after such a change",
                )
        return self._lifted

    def _start(self, args: Args) -> WeightFolder[_Variant]:
        """Validates the options, at the first call, and decides which weights may be folded."""
        if self._mode is not None:
            hint = 'leave it out; options={"opt_level": 3} searches for faster kernels'
            raise OptionError(f"there is no mode {self._mode!r}", where="mode", hints=hint)
        check_names(self._options, ["freezing", "timeout", *OPTION_NAMES])
        if not isinstance(self._is_frozen, bool):
            message = f"freezing must be True or False, not {self._is_frozen!r}"
            raise OptionError(message, where="options", hints="leave it out if weights may change")
        self._floats = {n: repr(args[n].item()) for n in self._captured.floats}
        weights = (n for n in self._captured.weights if weight_hashes.is_hashable(args[n]))
        threads = resolve_threads(self._options.get("threads"))
        must_fold = self._options.get("precision") in QUANTIZED
        self._folder = WeightFolder(weights, self._is_frozen, must_fold, threads)
        return self._folder

    def _run(self, args: Args) -> Args:
        captured, folder = self._captured, self._folder or self._start(args)
        spans = shared_spans(args, captured.tensors, self._written) if self._written else ()
        if spans:
            folder.exclude(view.index for span in spans for view in span.views)
        build = folder.build_for(args)
        variants, may_vary = build.variants, True
        for variant in variants:
            if not variant.serves(args, spans):
                continue
            try:
                return variant.run(args)
            except TesseraError as error:
                # Export may assume more about sizes than Dynamo did. A failed call writes nothing.
                is_traced_here = variant.dynamic_values == captured.dynamic_values(args)
                is_exact = is_traced_here and not variant.spec.is_dynamic
                if error.code not in _SIZE_ERRORS or is_exact:
                    raise
                may_vary &= not is_traced_here
        with self._lock:
            if variants is build.variants:  # otherwise another thread has just compiled
                self._compile(folder, build, args, spans, may_vary)
        return self._run(args)

    def _specializations(
        self, build: Build[_Variant], args: Args, spans: tuple[Span, ...], may_vary: bool
    ) -> Iterator[Specialization]:
        """Yields specializations, from the most general to the one that is surest to trace."""
        floats = {n: repr(args[n].item()) for n in self._captured.floats}
        self._floats = {n: text for n, text in self._floats.items() if floats[n] == text}
        is_dynamic = may_vary and bool(self._captured.dynamic_values(args))
        spec = Specialization(list(build.folded), floats, spans, is_dynamic, self._results.computed)
        if may_vary and self._floats != floats:
            yield replace(spec, floats=self._floats)
        yield spec
        if is_dynamic:
            yield replace(spec, is_dynamic=False)

    def _compile(
        self,
        folder: WeightFolder[_Variant],
        build: Build[_Variant],
        args: Args,
        spans: tuple[Span, ...],
        may_vary: bool,
    ) -> None:
        """Adds a variant to the build, unless tracing finds a write that rules the build out."""
        specs = list(self._specializations(build, args, spans, may_vary))
        for spec in specs:
            try:
                traced = trace(self._captured, spec, args)
                break
            except TesseraError as error:
                if spec is specs[-1]:
                    raise
                LOG.info("specializing a graph to more of its numbers, since %s", error.message)
        self._written |= traced.written
        folder.exclude(traced.written)
        overlaps = shared_spans(args, self._captured.tensors, self._written)
        if traced.written.intersection(build.folded) or overlaps != spans:
            return
        if not folder.confirm(build, args):  # a weight changed after it was hashed
            return
        if len(build.variants) == _MAX_VARIANTS:
            warnings.warn(
                f"the graph that ends at {self._captured.location} keeps being compiled, since an "
                "operator needs a fixed size, number or tensor that changes from call to call",
                stacklevel=1,
            )
        variant = _Variant(self._captured, spec, traced, args, self._options)
        build.variants = [variant, *build.variants[: _MAX_VARIANTS - 1]]
