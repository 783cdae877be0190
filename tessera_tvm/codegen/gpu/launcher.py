"""Splits a GPU kernel into the kernels of the device and the host function that launches them."""

from __future__ import annotations

from typing import Any

from tvm import ir, tirx

from tessera_tvm.codegen.cpu.kernels import c_function, implied_sizes, symbol_of
from tessera_tvm.codegen.gpu.expression_printer import unsupported
from tessera_tvm.codegen.gpu.kernel_printer import DeviceKernel, print_launch
from tessera_tvm.ir.loops import Loops, load
from tessera_tvm.ir.types import as_expr
from tessera_tvm.schedules.gpu.launches import array_bytes, is_launch, nodes_in


class _Stub:
    def __init__(self, symbol: str, body: Any, kernels: list[DeviceKernel]) -> None:
        self.symbol, self.kernels, self.loops = symbol, kernels, Loops()
        self.addresses: dict[Any, Any] = {}
        self.scratch: list[Any] = []
        self._first = len(kernels)
        users = [*filter(is_launch, nodes_in(body, tirx.For)), *nodes_in(body, tirx.DeclBuffer)]
        self._on_device = {var for user in users for var in nodes_in(user, ir.Var)}

    def write(self, node: Any) -> None:
        if is_launch(node):
            self._launch(node)
        elif isinstance(node, tirx.SeqStmt):
            for part in node.seq:
                self.write(part)
        elif isinstance(node, tirx.While):
            with self.loops.loop_while(node.condition):
                self.write(node.body)
        elif isinstance(node, tirx.DeclBuffer):
            self.addresses[node.buffer] = self._address_of(node.data)
        elif isinstance(node, tirx.AllocBuffer) and self._is_on_device(node.buffer):
            size = as_expr(array_bytes(node.buffer)).astype("int64")
            block = self.loops.let(tirx.call_extern("int64", "tessera_device_alloc", size), "block")
            self._stop_if(tirx.EQ(block, as_expr(0)))
            self.addresses[node.buffer] = block
            self.scratch.append(block)
        else:
            self.loops.add(node)

    def _is_on_device(self, array: Any) -> bool:
        return array.scope() == "global" or array in self._on_device

    def _address_of(self, data: Any) -> Any:
        owners = [x for x in nodes_in(data, ir.Var) if x in self.addresses]
        if not owners:
            raise unsupported("a view of memory that is not a tensor's")
        return self.addresses[owners[0]]

    def _stop_if(self, failed: Any) -> None:
        with self.loops.when(failed):
            self.loops.add(tirx.Evaluate(tirx.tvm_throw_last_error()))  # returns -1

    def _launch(self, launch: Any) -> None:
        serial = len(self.kernels) - self._first
        kernel = print_launch(self.symbol + (f"_{serial}" if serial else ""), launch)
        values = self.loops.local("arguments", "int64", len(kernel.parameters) + 1)
        for n, parameter in enumerate(kernel.parameters):
            self.loops.store(values, self.addresses.get(parameter, parameter).astype("int64"), n)
        numbers = map(as_expr, (len(self.kernels), launch.extent, len(kernel.parameters)))
        status = tirx.call_extern(
            "int32", "tessera_device_launch", *numbers, tirx.address_of(load(values, 0))
        )
        self._stop_if(tirx.NE(status, tirx.IntImm("int32", 0)))
        self.kernels.append(kernel)


def split_kernel(name: Any, function: Any, kernels: list[DeviceKernel], llvm: Any) -> Any:
    """The host function. Its device kernels join `kernels`, and it launches them by position."""
    stub = _Stub(symbol_of(name, function), function.body, kernels)
    arrays = filter(tirx.is_buffer_var, function.params)
    stub.addresses = {array: tirx.Var(array.name, "int64") for array in arrays}
    parameters = [stub.addresses.get(parameter, parameter) for parameter in function.params]
    stub.write(function.body)
    for block in stub.scratch:
        stub.loops.add(tirx.Evaluate(tirx.call_extern("void", "tessera_device_free", block)))
    parameters += implied_sizes(function)
    return c_function(stub.symbol, parameters, [stub.loops.body()], llvm)
