"""Eager PyTorch, as the reference of a module, a function or an exported program."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.overrides import TorchFunctionMode

from tessera_tvm.base import isolation
from tessera_tvm.base.errors import LaunchError, NumericsError, TesseraError
from tessera_tvm.base.tensors import to_numpy, to_torch
from tessera_tvm.debug.sources import user_code
from tessera_tvm.frontends.torch.pytrees import exportable
from tessera_tvm.ir.imported import ImportedModel
from tessera_tvm.runtime.structure import leaves
from tessera_tvm.verify.calls import Caller, Model
from tessera_tvm.verify.compare import Expected, Outputs, compare, mismatch
from tessera_tvm.verify.perturbation import Nudge
from tessera_tvm.verify.references import Reference
from tessera_tvm.verify.samples import Sample
from tessera_tvm.verify.torch_graph import TorchGraph

_UNFAITHFUL = (
    "the exported graph differs from the model in PyTorch too: look for Python state, or code that "
    "acts otherwise while it is traced"
)
_ORDERING = ("topk", "sort", "argsort")


class TorchReference(Reference):
    """`model` is None for a program that was exported already, whose own module then runs."""

    name = "PyTorch"

    def __init__(
        self,
        caller: Caller,
        imported: Callable[[], ImportedModel],
        program: ExportedProgram,
        traced_at: Callable[[Sample], ExportedProgram],
        model: Model | None,
        limits: isolation.Limits,
    ) -> None:
        super().__init__(caller, imported)
        self._program, self._is_saved, self._limits = program, model is None, limits
        self._traced_at = traced_at
        self._model: Model = program.module() if model is None else model

    def run(self, sample: Sample, nudge: Nudge | None = None) -> Outputs:
        """A model with state runs in a forked child, so that its state stays, wherever it is."""
        if not self.caller.signature.state:
            return self._run(sample, nudge)

        def work() -> Outputs | TesseraError:
            try:
                return self._run(sample, nudge)
            except TesseraError as error:
                return error

        outcome = isolation.isolated(work, self._limits)
        if outcome.death:
            raise TesseraError(
                f"the reference ended in {outcome.death}",
                code="E_REFERENCE_FAILED",
                phase="verify",
                where=self.name,
                hints="check that the model runs on these inputs, within timeout and memory_limit",
            )
        if isinstance(outcome.value, TesseraError):
            raise outcome.value
        return outcome.value

    def _run(self, sample: Sample, nudge: Nudge | None) -> Outputs:
        ties = _StableTies() if self._orders else contextlib.nullcontext()
        weights = self._nudging_weights(nudge) if nudge else contextlib.nullcontext()
        with torch.no_grad(), _without_fast_path(), weights:
            try:
                return self.caller(lambda *a, **k: self._eager(ties, a, k), sample, is_eager=True)
            except LaunchError as error:  # such as a number that is not the one that was traced
                problem = error.message.removeprefix("input ")
                raise mismatch(f"PyTorch returns something else: {problem}") from None

    def _eager(
        self,
        ties: contextlib.AbstractContextManager[object],
        args: tuple[object, ...],
        named: dict[str, object],
    ) -> object:
        if self._is_saved:  # it takes arguments only as they were exported
            by_position = [p.name for p in self.caller.signature.parameters if p.positional]
            args += tuple(named.pop(name) for name in by_position[len(args) :])
        with user_code("the reference", phase="verify", code="E_REFERENCE_FAILED"), ties:
            return exportable(self._model(*args, **named))

    @cached_property
    def _orders(self) -> bool:
        return any(_short_name(node.target) in _ORDERING for node in self._program.graph.nodes)

    @contextlib.contextmanager
    def _nudging_weights(self, nudge: Nudge) -> Iterator[None]:
        """Point each weight at a nudged copy for a while. Its own memory is never written."""
        held = [*self._program.state_dict.values(), *self._program.constants.values()]
        if isinstance(self._model, torch.nn.Module):
            held += self._model.parameters()
        weights = {x: x.data for x in held if isinstance(x, torch.Tensor) and _is_matrix(x)}
        try:
            for tensor in weights:
                tensor.data = to_torch(nudge(to_numpy(tensor)))
            yield
        finally:
            for tensor, original in weights.items():
                tensor.data = original

    def graph(self, sample: Sample) -> TorchGraph:
        return TorchGraph.of_arrays(self._traced_at(sample), sample.arrays)

    def _is_faithful(self, graph: TorchGraph, outputs: Outputs) -> bool:
        """Whether the exported graph, run by PyTorch, gives what the model itself does."""
        try:
            results = [to_numpy(graph.values[name]) for name in graph.results]
            named = self._named(results, outputs)
            compare(named, Expected("", outputs), None)
        except NumericsError:
            return False
        except (KeyError, ValueError):  # it cannot be run, or its results cannot be lined up
            pass
        return True

    def _named(self, results: Sequence[Any], outputs: Outputs) -> Outputs:
        count = len(list(leaves(self.caller.signature.result)))
        return dict(zip(outputs, results, strict=False)) if len(results) == count else {}

    def in_float64(self, sample: Sample, outputs: Outputs) -> Outputs:
        try:
            graph = self.graph(sample)
            is_faithful = self._is_faithful(graph, outputs)
            return self._named(graph.in_float64(), outputs) if is_faithful else {}
        except Exception:  # some operators have no float64 form
            return {}

    def hints(self, sample: Sample, outputs: Outputs) -> list[str]:
        return [] if self._is_faithful(self.graph(sample), outputs) else [_UNFAITHFUL]


def _is_matrix(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return is_plain and tensor.is_cpu and tensor.is_floating_point() and tensor.ndim > 1


@contextlib.contextmanager
def _without_fast_path() -> Iterator[None]:
    """With its fast path, nn.TransformerEncoder gives zeros at padding, but only under no_grad."""
    enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(enabled)


def _short_name(function: object) -> str:
    return str(getattr(function, "__name__", "")).partition(".")[0]


class _StableTies(TorchFunctionMode):
    """Puts equal elements in the order of their indices, as Tessera does. PyTorch allows any."""

    def __torch_function__(
        self,
        function: Model,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> object:
        result, name = function(*args, **kwargs or {}), _short_name(function)
        if name not in _ORDERING or not args or "out" in (kwargs or {}) or not args[0].ndim:
            return result
        if name == "topk":
            options = dict(zip(("k", "dim", "largest"), args[1:], strict=False)) | dict(
                kwargs or {}
            )
        else:
            options = dict(zip(("dim", "descending"), args[1:], strict=False)) | dict(kwargs or {})
        dim = options.get("dim", options.get("axis", -1))
        descending = options.get("largest", True) if name == "topk" else options.get("descending")
        ordered = torch.sort(args[0], dim=dim, descending=bool(descending), stable=True)
        if name == "argsort":
            return ordered.indices
        count = options.get("k", args[0].shape[dim])
        return type(result)([part.narrow(dim, 0, count).contiguous() for part in ordered])  # type: ignore[call-arg]
