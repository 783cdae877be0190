"""`IOBinding`, which names a session's inputs and outputs once for any number of calls."""

from __future__ import annotations

import copy
import ctypes
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import numpy as np

from tessera_tvm.base.options import require
from tessera_tvm.integrations.onnx_feeds import Value, invalid_argument
from tessera_tvm.integrations.onnx_interface import NodeArg
from tessera_tvm.integrations.onnx_runtime import values
from tessera_tvm.integrations.onnx_runtime.exceptions import catchable
from tessera_tvm.integrations.onnx_runtime.values import ElementType, OrtValue


class _Session(Protocol):
    def get_inputs(self) -> list[NodeArg]: ...
    def get_outputs(self) -> list[NodeArg]: ...
    def get_overridable_initializers(self) -> list[NodeArg]: ...


class IOBinding:
    """The buffers of `run_with_iobinding`. Each call reads the inputs anew, and fills the outputs.

    Memory that is bound by its address must stay allocated for as long as it is bound.
    """

    def __init__(self, session: _Session) -> None:
        inputs = *session.get_inputs(), *session.get_overridable_initializers()
        self._input_names = [x.name for x in inputs]
        self._output_names = [x.name for x in session.get_outputs()]
        self._inputs: dict[str, object] = {}
        self._outputs: dict[str, np.ndarray | None] = {}  # None if each call allocates it
        self._results: dict[str, Value] = {}

    @catchable
    def bind_cpu_input(self, name: str, arr_on_cpu: np.ndarray) -> None:
        self._inputs[_known(name, "input", self._input_names)] = values.unwrapped(arr_on_cpu)

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self.bind_cpu_input(name, ortvalue)  # type: ignore[arg-type]

    @catchable
    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: ElementType,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        """Binds an input to the contiguous tensor at the address `buffer_ptr`."""
        values.check_device(device_type)
        self.bind_cpu_input(name, _array_at(buffer_ptr, element_type, shape))

    @catchable
    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: ElementType | None = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Asks for an output, which is written to the address `buffer_ptr` if that is given."""
        values.check_device(device_type)
        buffer = None if buffer_ptr is None else _array_at(buffer_ptr, element_type, shape)
        self._bind_output(name, buffer)

    @catchable
    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        """Asks for an output to be written into `ortvalue`."""
        hint = "give an OrtValue that wraps a writable array"
        is_writable = isinstance(ortvalue, OrtValue) and ortvalue.numpy().flags.writeable
        require(is_writable, "ortvalue", ortvalue, hint)
        self._bind_output(name, ortvalue.numpy())

    def _bind_output(self, name: str, buffer: np.ndarray | None) -> None:
        self._outputs[_known(name, "output", self._output_names)] = self._results[name] = buffer

    def get_outputs(self) -> list[OrtValue]:
        """Returns the last call's outputs, in the order in which they were bound."""
        return [OrtValue(x) for x in self._results.values()]

    def copy_outputs_to_cpu(self) -> list[Value]:
        """Returns copies of the last call's outputs, in the order in which they were bound."""
        return copy.deepcopy(list(self._results.values()))

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        self._results.clear()

    def synchronize_inputs(self) -> None:
        """Has no effect, since the CPU has nothing to wait for."""

    def synchronize_outputs(self) -> None:
        """Has no effect, since the CPU has nothing to wait for."""

    def _run(self, run: Callable[[list[str], Mapping[str, object]], list[Value]]) -> None:
        """Calls `run` on the bound inputs. No buffer is written unless all results fit theirs."""
        if not self._outputs:
            raise invalid_argument("no output is bound", "iobinding", "call bind_output first")
        results = dict(zip(self._outputs, run(list(self._outputs), self._inputs), strict=True))
        buffers = {name: x for name, x in self._outputs.items() if x is not None}
        for name, buffer in buffers.items():
            if (found := _describe(results[name])) != (bound := _describe(buffer)):
                problem = f"output {name!r} is {found}, but the buffer bound to it is {bound}"
                raise invalid_argument(problem, "iobinding", "bind it without a buffer")
        for name, buffer in buffers.items():
            buffer[...] = results[name]
        self._results = results | buffers


def _describe(value: Value) -> str:
    return f"{value.dtype}{list(value.shape)}" if isinstance(value, np.ndarray) else "no tensor"


def _known(name: str, role: str, names: Sequence[str]) -> str:
    if name not in names:
        hint = f"give one of: {', '.join(names)}"
        raise invalid_argument(f"the model has no {role} named {name!r}", "name", hint)
    return name


def _array_at(
    address: int, element_type: ElementType | None, shape: Sequence[int] | None
) -> np.ndarray:
    dtype, sizes = values.dtype_of(element_type), values.checked_shape(shape)
    if not (length := math.prod(sizes) * dtype.itemsize):
        return np.empty(sizes, dtype)  # an empty tensor may have no address
    is_address = isinstance(address, int | np.integer) and address > 0
    require(bool(is_address), "buffer_ptr", address, "give the address of the tensor's data")
    memory = (ctypes.c_char * length).from_address(int(address))
    return np.ndarray(sizes, dtype, memoryview(memory))
