"""Compiles tapes on first use, caches the models, and runs them."""

import threading
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import replace

import torch

from tessera_tvm.base import errors
from tessera_tvm.base.modes import NUMERICS
from tessera_tvm.base.scopes import scoped
from tessera_tvm.base.tensors import to_torch
from tessera_tvm.compiler.program import Program
from tessera_tvm.driver.api import compile
from tessera_tvm.lang.lowering import Interface, import_tape, leaf
from tessera_tvm.lang.nodes import Device
from tessera_tvm.lang.operators import Tape
from tessera_tvm.lang.sharded import Array, Value, local_array
from tessera_tvm.lang.tape import flatten
from tessera_tvm.runtime.model import CompiledModel
from tessera_tvm.runtime.signature import Parameter, Tree

_MAX_MODELS = 64  # each has an arena and threads of its own

_models: OrderedDict[Hashable, CompiledModel] = OrderedDict()
_lock = threading.Lock()


def program_of(tape: Tape) -> Program:
    """Imports a tape as a program, named after its outermost module or its last operator."""
    names = [f"x{number}" for number in range(len(tape.inputs))]
    parameters = tuple(Parameter(names[n], leaf(n, x)) for n, x in enumerate(tape.inputs))
    result = Tree("list", None, tuple(leaf(n, x) for n, x in enumerate(tape.results)))
    modules = (site.module.partition(".")[0] for site in reversed(tape.sites) if site.module)
    name = next(modules, tape.steps[-1][0].definition.name if tape.steps else "tensor")
    return Program(import_tape(tape, Interface(name, names, parameters, result)))


def _model(tape: Tape, device: Device) -> CompiledModel:
    """Returns the cached model. Tapes that differ only in their call sites share one."""
    key = tape[:-1], device, NUMERICS.get()
    with _lock:
        model = _models.pop(key, None)
    model = model or compile(program_of(tape), target=device.target, emulate=device.emulated)
    with _lock:
        _models[key] = model
        if len(_models) > _MAX_MODELS:
            _models.popitem(last=False)
    return model


def unallocated_bytes(tape: Tape, device: Device, numerics: str) -> int:
    """Returns the size of the arena that the next run allocates, which is 0 after the first."""
    with scoped(NUMERICS.scoped, numerics):
        model = _model(tape, device)
    return 0 if model._library else model._artifact.arena_bytes


def on_device(array: Array, device: Device) -> Array:
    """Moves an array into a real GPU's memory, through PyTorch. Other devices use host memory."""
    if device.target == "cpu" or device.emulated:
        return array
    if not torch.cuda.is_available() or device.ordinal >= torch.cuda.device_count():
        hint = "install a GPU and its build of PyTorch, or add emulate=True"
        raise errors.RuntimeError(f"there is no device {device}", code="E_DRIVER", hints=hint)
    tensor = array if isinstance(array, torch.Tensor) else to_torch(array.copy())
    return tensor.cuda(device.ordinal)


def run(tape: Tape, values: Sequence[Value], device: Device, numerics: str) -> list[Array]:
    """Runs a tape on plain values or on this rank's shards."""
    arrays = list(map(local_array, values))
    try:
        with scoped(NUMERICS.scoped, numerics):
            return _model(tape, device)(*[on_device(array, device) for array in arrays])
    except errors.TesseraError as error:
        # A cached model has the call sites of the tape that it was first compiled for.
        if error.location and (number := error.location.node.rpartition("#")[2]).isdigit():
            file, line, module = flatten(tape)[0].sites[int(number)]
            error.location = replace(error.location, file=file, line=line, module=module)
            error.where = str(error.location)
        raise
