"""Compiles tapes on first use, and runs them."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from tessera_tvm.base import errors
from tessera_tvm.base.modes import NUMERICS
from tessera_tvm.base.tensors import is_torch, to_torch
from tessera_tvm.compiler.program import Program
from tessera_tvm.driver.api import compile
from tessera_tvm.lang.lowering import Interface, import_tape, leaf
from tessera_tvm.lang.nodes import Device
from tessera_tvm.lang.tape import Tape, as_op, flattened
from tessera_tvm.runtime.model import CompiledModel
from tessera_tvm.runtime.signature import Parameter, Tree

_MOST_MODELS = 64  # each has an arena and threads of its own

_models: OrderedDict[Any, CompiledModel] = OrderedDict()
_lock = threading.Lock()


def program_of(tape: Tape) -> Program:
    names = [f"x{number}" for number in range(len(tape.inputs))]
    parameters = tuple(Parameter(names[n], leaf(n, x)) for n, x in enumerate(tape.inputs))
    results = tuple(leaf(n, x) for n, x in enumerate(as_op(tape, "").results))
    modules = (place.module.partition(".")[0] for place in reversed(tape.places) if place.module)
    name = next(modules, tape.steps[-1][0].definition.name if tape.steps else "tensor")
    return Program(
        import_tape(tape, Interface(name, names, parameters, Tree("list", None, results)))
    )


def _model(tape: Tape, device: Device) -> CompiledModel:
    """Tapes that differ only in their places share one."""
    key = tape[:-1], device, NUMERICS.get()
    with _lock:
        model = _models.pop(key, None)
    model = model or compile(program_of(tape), target=device.target, emulate=device.emulated)
    with _lock:
        _models[key] = model
        if len(_models) > _MOST_MODELS:
            _models.popitem(last=False)
    return model


def unallocated_bytes(tape: Tape, device: Device, numerics: str) -> int:
    """What a run will add to its inputs and results. Only a first run takes an arena."""
    token = NUMERICS.scoped.set(numerics)
    try:
        model = _model(tape, device)
    finally:
        NUMERICS.scoped.reset(token)
    return 0 if model._library else model._artifact.arena_bytes


def on_device(value: Any, device: Device) -> Any:
    """A GPU's memory is PyTorch's to allocate. Anything else is a NumPy array."""
    if device.target == "cpu" or device.emulated:
        return value
    if not torch.cuda.is_available() or device.ordinal >= torch.cuda.device_count():
        hint = "install a GPU and its build of PyTorch, or add emulate=True"
        raise errors.RuntimeError(f"there is no device {device}", code="E_DRIVER", hints=hint)
    return (value if is_torch(value) else to_torch(value.copy())).cuda(device.ordinal)


def run(tape: Tape, values: Sequence[Any], device: Device, numerics: str) -> list[Any]:
    token = NUMERICS.scoped.set(numerics)
    try:
        return _model(tape, device)(*[on_device(value, device) for value in values])
    except errors.TesseraError as error:
        if error.location and (number := error.location.node.rpartition("#")[2]).isdigit():
            file, line, module = flattened(tape)[0].places[int(number)]
            error.location = replace(error.location, file=file, line=line, module=module)
            error.where = str(error.location)
        raise
    finally:
        NUMERICS.scoped.reset(token)
