"""Runs the calls of an accelerated model and its submodules, compiling each new kind of call."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch.nn import Module
from transformers import PreTrainedConfig

from tessera_tvm.base.errors import LaunchError, TesseraError
from tessera_tvm.base.modes import NUMERICS
from tessera_tvm.base.scopes import scoped
from tessera_tvm.driver.request import Request
from tessera_tvm.frontends.torch import internals
from tessera_tvm.integrations.huggingface import sizes
from tessera_tvm.integrations.huggingface.copying import plain_copies
from tessera_tvm.integrations.huggingface.flattening import Flattened, name_of
from tessera_tvm.integrations.huggingface.programs import Method, Program, Subject, compile_call
from tessera_tvm.integrations.huggingface.read_only import ReadOnlyTensor, refuse
from tessera_tvm.runtime.artifact import Artifact
from tessera_tvm.runtime.variants import same_bytes

T = TypeVar("T")

_MAX_PROGRAMS = 16  # for one kind of call, of a model that is compiled for each size
_OTHER_SIZES = ("E_LAUNCH_INVALID_SHAPE", "E_SHAPE_MISMATCH")
_compiling = threading.RLock()


class _Compiled:
    """All that has been compiled since the model's configs and attributes last changed."""

    def __init__(self, holders: Sequence[object]) -> None:
        self.programs: dict[Hashable, tuple[Program, ...]] = {}
        self.derived: dict[Hashable, Any] = {}
        self._watched: list[object] = []
        for holder in holders:
            self._watch(holder)
        self._contents = [x.copy() for x in self._watched]  # type: ignore[attr-defined]

    def _watch(self, value: object) -> None:
        value = vars(value) if isinstance(value, PreTrainedConfig) else value
        if isinstance(value, dict | list | set) and not any(x is value for x in self._watched):
            self._watched.append(value)
            for item in value.values() if isinstance(value, dict) else value:
                self._watch(item)

    def is_current(self) -> bool:
        try:
            return self._watched == self._contents
        except (RuntimeError, ValueError):  # an array has replaced something
            return False


class Engine:
    """Holds the compiled code of one accelerated model. Each of its modules refers to it."""

    def __init__(
        self, root: Module, weights: Sequence[ReadOnlyTensor], options: Mapping[str, Any]
    ) -> None:
        self.root, self.options = root, dict(options)
        self.paths = {module: path for path, module in root.named_modules()}
        self.request = Request(**options).validated()
        self._weights, self._plain = weights, [weight.plain for weight in weights]
        self._versions = list(map(internals.version_of, self._plain))
        self._packed: WeakValueDictionary[int, np.ndarray] = WeakValueDictionary()
        self.forget()

    def forget(self) -> None:
        """Drops the compiled code, because something that a trace may have read has changed."""
        values = (
            value
            for module in self.paths
            for name, value in list(vars(module).items())
            if name[0] != "_" and module.is_traced(name)  # type: ignore[operator]
        )
        self._compiled = _Compiled(list(values))

    def _current(self) -> _Compiled:
        if (versions := list(map(internals.version_of, self._plain))) != self._versions:
            pairs = zip(self._weights, versions, self._versions, strict=True)
            changed = next(weight.path for weight, now, before in pairs if now != before)
            refuse("run after a weight was overwritten", changed)
        if not self._compiled.is_current():
            self.forget()
        return self._compiled

    @contextmanager
    def _compiling(self) -> Iterator[None]:
        """Lets one thread compile at a time, under the same modes whichever call asked for it."""
        asked = self.request.numerics
        profile = scoped(NUMERICS.scoped, NUMERICS.get() if asked == "fast" else asked)
        with _compiling, torch.inference_mode(False), torch.no_grad(), profile:
            yield

    def derived(self, module: Module, make: Callable[[Any, dict[str, Any]], T]) -> T:
        """Returns `make(ordinary copy of module, options)`, kept until the model changes."""
        known, key = self._current().derived, (module, make, NUMERICS.get())
        if key not in known:
            with self._compiling():
                if key not in known:
                    known[key] = make(plain_copies(self.root)[module], self.options)
        return known[key]

    def run(
        self, module: Module, method: Method, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> Any:
        """Returns what `method(module, *args, **kwargs)` would for the original model."""
        programs, call = self._current().programs, Flattened((args, kwargs))
        is_seq2seq = getattr(vars(module).get("config"), "is_encoder_decoder", False)
        roles = sizes.roles_of(call.paths, call.leaves, is_seq2seq)
        dtypes = tuple(getattr(x, "dtype", None) for x in call.leaves)
        autocast = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
        key = module, method, call.node, roles, dtypes, autocast, NUMERICS.get()
        tried: tuple[Program, ...] = ()
        while True:
            known = programs.get(key, ())
            for program in (x for x in known if x not in tried):
                try:
                    return _without_gradients(program(call), call)
                except TesseraError as error:
                    if error.code not in _OTHER_SIZES:
                        raise
            tried = known
            _check_real(call)
            with self._compiling():
                if programs.get(key, ()) is not known:
                    continue  # another thread has just compiled one
                copies = plain_copies(self.root)
                path = self.paths[module]
                subject = Subject(copies[self.root], copies[module], path, method, call, roles)
                made = compile_call(subject, self.request, not known, self._sharing_weights)
                programs[key] = made, *known[: _MAX_PROGRAMS - 1]
            if known:  # it was traced at these very sizes
                return _without_gradients(made(call), call)

    def _sharing_weights(self, artifact: Artifact) -> Artifact:
        """Makes a new program use the packed weights of an earlier one, if they are equal."""
        for weights in list(self._packed.values()):
            if same_bytes(weights, artifact.weights):
                return replace(artifact, weights=weights)
        self._packed[id(artifact.weights)] = artifact.weights
        return artifact


def _check_real(call: Flattened) -> None:
    for path, leaf in zip(call.paths, call.leaves, strict=True):
        if isinstance(leaf, torch.Tensor) and (leaf.is_meta or internals.is_fake(leaf)):
            raise LaunchError(
                "an accelerated model is already compiled, so it cannot be traced",
                code="E_LAUNCH_INVALID_ARGUMENT",
                where=name_of(path),
                hints="call it with tensors that hold data, and trace the original model",
            )


def _without_gradients(result: Any, call: Flattened) -> Any:
    """Makes a backward pass fail clearly, from a loss or towards an input that requires grad."""
    if not torch.is_grad_enabled():
        return result
    if any(getattr(leaf, "requires_grad", False) for leaf in call.leaves):
        results = Flattened(result, call.objects).leaves
    else:
        results = [result["loss"]] if isinstance(result, Mapping) and "loss" in result else []
    for tensor in results:
        if isinstance(tensor, torch.Tensor) and tensor.is_floating_point():
            zero = tensor.new_zeros((), requires_grad=True)
            zero.register_hook(lambda _: refuse("compute gradients"))
            tensor.sub_(zero)
    return result


def _renew_lock() -> None:
    """Replaces the lock in a forked child, where the thread that held it does not exist."""
    global _compiling
    _compiling = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)
