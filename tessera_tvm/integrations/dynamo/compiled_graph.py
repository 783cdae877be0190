"""Runs one of Dynamo's graphs, and compiles it whenever no code fits a call."""

from __future__ import annotations

import inspect
import threading
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from tessera_tvm.base.errors import LaunchError, OptionError, TesseraError
from tessera_tvm.base.logging import LOG
from tessera_tvm.compiler.program import Program, Subgraph
from tessera_tvm.driver.api import compile
from tessera_tvm.integrations.dynamo import autograd_barrier, weight_hashes
from tessera_tvm.integrations.dynamo.aliased_inputs import Span, shared_spans
from tessera_tvm.integrations.dynamo.captured_graph import Captured
from tessera_tvm.integrations.dynamo.exporting import Recipe, Traced, trace
from tessera_tvm.integrations.dynamo.result_layouts import Results
from tessera_tvm.integrations.dynamo.weight_folding import Build, Folder
from tessera_tvm.passes.quantization.precision import QUANTIZED
from tessera_tvm.runtime.model import resolve_threads

_MOST_VARIANTS = 16  # of one build; each has its own copy of the folded weights
_OPTIONS = sorted(
    {"freezing", *inspect.signature(compile).parameters}
    - {"source", "example_inputs", "dynamic_shapes"}
)
_OTHER_SIZES = ("E_LAUNCH_INVALID_SHAPE", "E_LAUNCH_INVALID_ARGUMENT", "E_SHAPE_MISMATCH")


def _layout(x: torch.Tensor) -> tuple[Any, ...]:
    return x.shape, x.dtype, x.device, x.stride() if x.layout == torch.strided else None


class _Variant:
    """A compiled model, and the calls that it is for."""

    def __init__(
        self, captured: Captured, recipe: Recipe, traced: Traced, args: Any, options: Any
    ) -> None:
        self.recipe, self.extents = recipe, captured.extents(args)
        self._constants = dict(enumerate(filter(weight_hashes.is_plain, traced.constants)))
        self._snapshot = self._constants_now()
        program = (Program if captured.is_whole else Subgraph)(traced.imported)
        self._passed = recipe.passed(captured)
        self._draws = len(program.signature.parameters) > len(self._passed) + len(recipe.spans)
        examples = (*self._inputs(args), *[torch.zeros(1, dtype=torch.int64)] * self._draws)
        self._model = compile(program, examples, **options)

    def suits(self, args: Sequence[Any], spans: tuple[Span, ...]) -> bool:
        return (
            spans == self.recipe.spans
            and all(repr(args[n].item()) == text for n, text in self.recipe.floats.items())
            and (not self._constants or self._constants_now() == self._snapshot)
        )

    def _constants_now(self) -> tuple[Any, ...]:
        return weight_hashes.of(self._constants), *map(_layout, self._constants.values())

    def _inputs(self, args: Sequence[Any]) -> list[Any]:
        return [*map(args.__getitem__, self._passed), *(x.of(args) for x in self.recipe.spans)]

    def run(self, args: Sequence[Any]) -> Any:
        seed = [torch.randint(1 << 62, (1,), device="cpu")] if self._draws else []
        return self._model(*self._inputs(args), *seed)


class CompiledGraph:
    """`held` are the graph's last arguments, which Dynamo neither passes nor checks."""

    def __init__(
        self, captured: Captured, held: list[Any], options: dict[str, Any], mode: str | None
    ) -> None:
        self._captured, self._options, self._mode = captured, options, mode
        self._held, self._layouts = held, list(map(_layout, held))
        self._is_frozen = options.pop("freezing", False)
        self._folder: Folder | None = None
        self._written: frozenset[int] = frozenset()
        self._floats: dict[int, str] = {}  # those that have had one value so far
        self._lock = threading.RLock()

    @cached_property
    def _results(self) -> Results:
        return Results(self._captured)

    def call(self, *args: Any) -> Any:
        captured = self._captured
        if torch.autograd.forward_ad._current_level >= 0:
            autograd_barrier.refuse(captured.place)
        try:
            args = (*args, *self._checked_held(len(args)))
            results = self._results.assemble(args, self._run(args), self._written)
        except TesseraError as error:
            error.place(captured.place)
            raise
        if captured.grad_modes:
            torch.set_grad_enabled(captured.grad_modes[-1])
        return results

    def _checked_held(self, start: int) -> list[Any]:
        for n, (tensor, layout) in enumerate(zip(self._held, self._layouts, strict=True), start):
            if _layout(tensor) != layout:
                raise LaunchError(
                    f"{self._captured.name(n)} has another shape, layout, dtype or device than "
                    "when Dynamo captured it as a constant",
                    code="E_LAUNCH_INVALID_ARGUMENT",
                    hints="call torch.compiler.reset() after such a change",
                )
        return self._held

    def _start(self, args: Sequence[Any]) -> Folder:
        if self._mode is not None:
            hint = 'leave it out; options={"opt_level": 3} searches for faster kernels'
            raise OptionError(f"there is no mode {self._mode!r}", where="mode", hints=hint)
        if unknown := [name for name in self._options if name not in _OPTIONS]:
            hint = f"the options are {', '.join(_OPTIONS)}"
            raise OptionError(f"there is no option {unknown[0]!r}", where="options", hints=hint)
        if not isinstance(self._is_frozen, bool):
            message = f"freezing must be True or False, not {self._is_frozen!r}"
            raise OptionError(message, where="options", hints="leave it out if weights may change")
        self._floats = {n: repr(args[n].item()) for n in self._captured.floats}
        weights = (n for n in self._captured.weights if weight_hashes.is_plain(args[n]))
        threads = resolve_threads(self._options.get("threads"))
        must_fold = self._options.get("precision") in tuple(QUANTIZED)
        self._folder = Folder(weights, self._is_frozen, must_fold, threads)
        return self._folder

    def _run(self, args: Sequence[Any]) -> Any:
        captured, folder = self._captured, self._folder or self._start(args)
        spans = shared_spans(args, captured.tensors, self._written) if self._written else ()
        if spans:
            folder.bar(view.index for span in spans for view in span.views)
        build = folder.build_for(args)
        variants, may_vary = build.variants, True
        for variant in variants:
            if not variant.suits(args, spans):
                continue
            try:
                return variant.run(args)
            except TesseraError as error:
                # Export can assume more of the sizes than Dynamo did. Nothing has been written.
                is_own = variant.extents == captured.extents(args)
                if error.code not in _OTHER_SIZES or (is_own and not variant.recipe.is_dynamic):
                    raise
                may_vary &= not is_own
        with self._lock:
            if variants is build.variants:  # or another thread has compiled meanwhile
                self._compile(folder, build, args, spans, may_vary)
        return self._run(args)

    def _recipes(
        self, build: Build, args: Sequence[Any], spans: tuple[Span, ...], may_vary: bool
    ) -> Iterator[Recipe]:
        """From the one that serves the most calls, to the one that is surest to trace."""
        floats = {n: repr(args[n].item()) for n in self._captured.floats}
        self._floats = {n: text for n, text in self._floats.items() if floats[n] == text}
        is_dynamic = may_vary and bool(self._captured.extents(args))
        recipe = Recipe(list(build.folded), floats, spans, is_dynamic, self._results.computed)
        if may_vary and self._floats != floats:
            yield replace(recipe, floats=self._floats)
        yield recipe
        if is_dynamic:
            yield replace(recipe, is_dynamic=False)

    def _compile(
        self, folder: Folder, build: Build, args: Any, spans: tuple[Span, ...], may_vary: bool
    ) -> None:
        """Add a variant to the build, or else learn of a write that calls for another."""
        recipes = list(self._recipes(build, args, spans, may_vary))
        for recipe in recipes:
            try:
                traced = trace(self._captured, recipe, args)
                break
            except TesseraError as error:
                if recipe is recipes[-1]:
                    raise
                LOG.info("fixing more of a graph's numbers, since %s", error.message)
        self._written |= traced.written
        folder.bar(traced.written)
        overlaps = shared_spans(args, self._captured.tensors, self._written)
        if traced.written.intersection(build.folded) or overlaps != spans:
            return
        if not folder.confirm(build, args):  # or the code would not be what its digests say
            return
        if len(build.variants) == _MOST_VARIANTS:
            warnings.warn(
                f"the graph that ends at {self._captured.place} keeps being compiled, since one of "
                "its operators needs a fixed size, number or tensor that changes from call to call",
                stacklevel=1,
            )
        variant = _Variant(self._captured, recipe, traced, args, self._options)
        build.variants = [variant, *build.variants[: _MOST_VARIANTS - 1]]
