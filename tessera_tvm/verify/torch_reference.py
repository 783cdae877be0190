"""Runs eager PyTorch as the reference for a module, a function or an exported program."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from tessera_tvm.base import isolation
from tessera_tvm.base.errors import LaunchError, NumericsError, TesseraError
from tessera_tvm.base.logging import LOG
from tessera_tvm.base.tensors import to_numpy, to_torch
from tessera_tvm.frontends.torch.eager_failures import eager_error
from tessera_tvm.frontends.torch.pytrees import exportable
from tessera_tvm.frontends.torch.tracing import locations
from tessera_tvm.runtime.structure import leaves
from tessera_tvm.verify.calls import Model
from tessera_tvm.verify.compare import Expected, Outputs, compare, mismatch
from tessera_tvm.verify.model_under_test import ModelUnderTest
from tessera_tvm.verify.perturbation import Perturbation
from tessera_tvm.verify.references import (
    OPERAND_ERRORS,
    BrokenReferenceError,
    Reference,
    is_refusal,
    wrap_reference_errors,
)
from tessera_tvm.verify.samples import Sample
from tessera_tvm.verify.torch_interpreter import Interpreter
from tessera_tvm.verify.user_errors import result_or_error

_EXPORT_DIFFERS = (
    "the exported graph differs from the model in PyTorch too: look for Python state, or code that "
    "behaves differently while it is traced"
)
_SORTS = ("topk", "sort", "argsort")


class TorchReference(Reference):
    """Runs the user's model, or the module of a program that was given already exported."""

    name = "PyTorch"

    def __init__(self, tested: ModelUnderTest, limits: isolation.Limits) -> None:
        super().__init__(tested.caller, tested.imported)
        assert tested.exported is not None
        self._tested, self._program, self._limits = tested, tested.exported.model, limits
        eager = tested.eager_model
        self._model: Model = self._program.module() if eager is None else eager
        self._sorts = any(_short_name(node.target) in _SORTS for node in self._program.graph.nodes)

    def run(self, sample: Sample, perturb: Perturbation | None = None) -> Outputs:
        """A model with state runs in a forked child, which protects that state wherever it is."""
        if not self.caller.signature.state:
            return self._run(sample, perturb)
        work = partial(self._run, sample, perturb)
        outcome = isolation.isolated(lambda: result_or_error(work), self._limits)
        if outcome.death:
            hint = "check that the model runs on these inputs, within timeout and memory_limit"
            message = f"the reference's process ended in {outcome.death}"
            raise BrokenReferenceError(message, where=self.name, hints=hint)
        if isinstance(outcome.value, TesseraError):
            raise outcome.value
        return outcome.value

    def _run(self, sample: Sample, perturb: Perturbation | None) -> Outputs:
        weights = self._perturb_weights(perturb) if perturb else contextlib.nullcontext()
        with torch.no_grad(), _disable_attention_fast_path(), weights:
            try:
                return self.caller(self._call_eager, sample, is_eager=True)
            except LaunchError as error:  # for example, a number differs from the traced one
                problem = error.message.removeprefix("input ")
                raise mismatch(f"PyTorch returns something else: {problem}") from None

    def _call_eager(self, /, *args: object, **named: object) -> object:
        if self._tested.eager_model is None:  # a program takes arguments only as it was exported
            by_position = [p.name for p in self.caller.signature.parameters if p.positional]
            args += tuple(named.pop(name) for name in by_position[len(args) :])
        sorts = _StableSorts() if self._sorts else contextlib.nullcontext()
        try:
            with wrap_reference_errors(), sorts:
                return exportable(self._model(*args, **named))
        except TesseraError as error:
            if is_refusal(error) and isinstance(cause := error.__cause__, Exception):
                model = self._model if isinstance(self._model, torch.nn.Module) else None
                eager = eager_error(cause, locations.of_exception(cause, model), (args, named))
                error.message, error.hints, error.blame = eager.message, eager.hints, eager.blame
                error.where, error.location = eager.where, eager.location
            raise

    @contextlib.contextmanager
    def _perturb_weights(self, perturb: Perturbation) -> Iterator[None]:
        """Points each weight at a perturbed copy. The weight's own memory is never written."""
        held = [*self._program.state_dict.values(), *self._program.constants.values()]
        if isinstance(self._model, torch.nn.Module):
            held += self._model.parameters()
        weights = {x: x.data for x in held if isinstance(x, torch.Tensor) and _is_matrix(x)}
        try:
            for tensor in weights:
                tensor.data = to_torch(perturb(to_numpy(tensor)))
            yield
        finally:
            for tensor, original in weights.items():
                tensor.data = original

    def _interpreter(self, sample: Sample) -> Interpreter:
        return Interpreter(self._tested.traced_at(sample), sample.arrays)

    def _differs_from_eager(self, graph: Interpreter, outputs: Outputs) -> bool:
        """Tells whether PyTorch runs the exported graph to results other than the model's."""
        values, has_failed = graph.evaluation
        results = [] if has_failed else [to_numpy(values[name]) for name in graph.results]
        try:
            compare(self._named(results, outputs), Expected("", outputs), None)
        except NumericsError:
            return True
        return False

    def _named(self, results: Sequence[np.ndarray], outputs: Outputs) -> Outputs:
        """Names a graph's results after `outputs`. If their counts differ, the result is empty."""
        count = len(list(leaves(self.caller.signature.result)))
        return dict(zip(outputs, results, strict=False)) if len(results) == count else {}

    def in_float64(self, sample: Sample, outputs: Outputs) -> Outputs:
        try:
            if not self._differs_from_eager(graph := self._interpreter(sample), outputs):
                return self._named(graph.in_float64(), outputs)
        except OPERAND_ERRORS as error:  # some operators have no float64 form
            LOG.info("the reference cannot run in float64: %s", error)
        return {}

    def hints(self, sample: Sample, outputs: Outputs) -> list[str]:
        differs = self._differs_from_eager(self._interpreter(sample), outputs)
        return [_EXPORT_DIFFERS] if differs else []


def _is_matrix(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return is_plain and tensor.is_cpu and tensor.is_floating_point() and tensor.ndim > 1


@contextlib.contextmanager
def _disable_attention_fast_path() -> Iterator[None]:
    """With its fast path, nn.TransformerEncoder gives zeros at padding, but only under no_grad."""
    enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(enabled)


def _short_name(function: object) -> str:
    return str(getattr(function, "__name__", "")).partition(".")[0]


class _StableSorts(TorchFunctionMode):
    """Orders equal elements by their indices, as Tessera does. PyTorch allows any order."""

    def __torch_function__(
        self,
        function: Model,
        types: Sequence[type],
        args: Sequence[torch.Tensor] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        name, kwargs = _short_name(function), kwargs or {}
        result: Any = function(*args, **kwargs)
        if name not in _SORTS or not args or "out" in kwargs or not args[0].ndim:
            return result
        parameters = ("k", "dim", "largest") if name == "topk" else ("dim", "descending")
        options: dict[str, Any] = dict(zip(parameters, args[1:], strict=False), **kwargs)
        dim = options.get("dim", options.get("axis", -1))
        descending = options.get("largest", True) if name == "topk" else options.get("descending")
        ordered = torch.sort(args[0], dim=dim, descending=bool(descending), stable=True)
        if name == "argsort":
            return ordered.indices
        count = options.get("k", args[0].shape[dim])
        return type(result)([part.narrow(dim, 0, count).contiguous() for part in ordered])
