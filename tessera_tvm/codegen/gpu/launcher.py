"""Splits a GPU kernel into device kernels and a launcher, the host function that starts them."""

import tvm
from tvm import ir, tirx

from tessera_tvm.codegen.abi import c_function, call_checked, fail_if, implied_sizes, symbol_of
from tessera_tvm.codegen.gpu.expression_printer import unsupported
from tessera_tvm.codegen.gpu.kernel_printer import DeviceKernel, print_launch
from tessera_tvm.ir.loops import Loops, load
from tessera_tvm.ir.tir_nodes import nodes_in
from tessera_tvm.ir.types import as_expr
from tessera_tvm.schedules.gpu.launches import array_bytes, is_launch


class _Launcher:
    def __init__(self, symbol: str, body: tirx.Stmt, kernels: list[DeviceKernel]) -> None:
        self.symbol, self.kernels, self.loops = symbol, kernels, Loops()
        self.addresses: dict[tirx.Buffer, ir.Expr] = {}  # in device memory
        self.scratch: list[ir.Expr] = []  # the allocations to free at the end of the scope
        self._first = len(kernels)
        users = [*filter(is_launch, nodes_in(body, tirx.For)), *nodes_in(body, tirx.DeclBuffer)]
        self._on_device = {var for user in users for var in nodes_in(user, ir.Var)}

    def write_scope(self, node: tirx.Stmt) -> None:
        """Writes a statement, and then frees the device memory that it allocated."""
        outer, self.scratch = self.scratch, []
        self.write(node)
        for block in self.scratch:
            self.loops.add(tirx.Evaluate(tirx.call_extern("void", "tessera_device_free", block)))
        self.scratch = outer

    def write(self, node: tirx.Stmt) -> None:
        if is_launch(node):
            self._launch(node)
        elif isinstance(node, tirx.SeqStmt):
            for part in node.seq:
                self.write(part)
        elif isinstance(node, tirx.While):
            with self.loops.loop_while(node.condition):
                self.write(node.body)
        elif isinstance(node, tirx.IfThenElse) and any(map(is_launch, nodes_in(node, tirx.For))):
            with self.loops.when(node.condition):
                self.write_scope(node.then_case)
            if node.else_case is not None:
                with self.loops.otherwise():
                    self.write_scope(node.else_case)
        elif isinstance(node, tirx.DeclBuffer):
            self.addresses[node.buffer] = self._address_of(node.data)
        elif isinstance(node, tirx.AllocBuffer) and self._is_on_device(node.buffer):
            size = as_expr(array_bytes(node.buffer)).astype("int64")
            block = self.loops.let(tirx.call_extern("int64", "tessera_device_alloc", size), "block")
            fail_if(self.loops, tirx.EQ(block, as_expr(0)))
            self.addresses[node.buffer] = block
            self.scratch.append(block)
        else:
            self.loops.add(node)

    def _is_on_device(self, array: tirx.Buffer) -> bool:
        return array.scope() == "global" or array in self._on_device

    def _address_of(self, data: ir.Expr) -> ir.Expr:
        owners = [x for x in nodes_in(data, ir.Var) if x in self.addresses]
        if not owners:
            raise unsupported("a view of memory that is not a tensor's")
        return self.addresses[owners[0]]

    def _launch(self, launch: tirx.For) -> None:
        serial = len(self.kernels) - self._first
        kernel = print_launch(self.symbol + (f"_{serial}" if serial else ""), launch)
        values = self.loops.local("arguments", "int64", len(kernel.parameters) + 1)
        for n, parameter in enumerate(kernel.parameters):
            self.loops.store(values, self.addresses.get(parameter, parameter).astype("int64"), n)
        numbers = map(as_expr, (len(self.kernels), launch.extent, len(kernel.parameters)))
        arguments = tirx.address_of(load(values, 0))
        call_checked(self.loops, "tessera_device_launch", *numbers, arguments)
        self.kernels.append(kernel)


def split_kernel(
    name: ir.GlobalVar,
    function: tirx.PrimFunc,
    kernels: list[DeviceKernel],
    llvm: tvm.target.Target,
) -> tirx.PrimFunc:
    """Returns the launcher, and appends the device kernels to `kernels`, which it indexes."""
    launcher = _Launcher(symbol_of(name, function), function.body, kernels)
    arrays = filter(tirx.is_buffer_var, function.params)
    launcher.addresses = {array: tirx.Var(array.name, "int64") for array in arrays}
    parameters = [launcher.addresses.get(parameter, parameter) for parameter in function.params]
    launcher.write_scope(function.body)
    parameters += implied_sizes(function)
    return c_function(launcher.symbol, parameters, [launcher.loops.body()], llvm)
