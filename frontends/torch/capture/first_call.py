"""The first traced call as an ordinary program, which the harness can run, shrink and save."""

from __future__ import annotations

import copy
from dataclasses import replace

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, TensorArgument
from torch.fx import GraphModule

from tessera_tvm.frontends.torch import pytrees
from tessera_tvm.frontends.torch.capture.call_tracer import Shell
from tessera_tvm.frontends.torch.exported_model import user_inputs
from tessera_tvm.frontends.torch.fx import flatten
from tessera_tvm.frontends.torch.internals import pytree
from tessera_tvm.runtime.structure import leaves


def first_call(shell: Shell, program: ExportedProgram) -> ExportedProgram:
    """Its outputs are the result's leaves alone, and any slots are constants."""
    call, module, count = shell.call, program.graph_module, len(list(leaves(shell.result)))
    if shell.stage.slots or len(program.graph.output_node().args[0]) > count:
        graph = copy.deepcopy(program.graph)
        graph.output_node().args = (graph.output_node().args[0][:count],)
        module = GraphModule(module, graph)
    alone, (root, *parts) = flatten.with_graph(program, module), program.module_call_graph
    _hold(alone, list(shell.stage.slots.values()))
    flat = tuple(leaf.with_values(shell.point) for leaf in call.leaves)
    signature = replace(root.signature, out_spec=pytree.tree_structure((0,) * count))  # type: ignore[type-var]
    if shell.stage.slots or not pytrees.is_builtin(
        call.spec
    ):  # its classes will not stay registered
        signature.in_spec, signature.forward_arg_names = pytree.tree_structure((flat, {})), None
        alone._guards_code = []
    alone._module_call_graph = [replace(root, signature=signature), *parts]
    alone._example_inputs = signature.in_spec.unflatten(flat)
    return alone


def _hold(program: ExportedProgram, tensors: list[torch.Tensor]) -> None:
    """Make the last inputs constants, which come before the others."""
    if not tensors:
        return
    inputs, specs = user_inputs(program), program.graph_signature.input_specs
    start = len(specs) - len(inputs)
    held = dict(zip(inputs[-len(tensors) :], tensors, strict=True))
    for node in (x for x in held if inputs[0] not in held):
        inputs[0].prepend(node)
    new = [InputSpec(InputKind.CONSTANT_TENSOR, TensorArgument(x.name), x.name) for x in held]
    specs[start:] = [*new, *specs[start : -len(tensors)]]
    program._constants = {**program.constants, **{x.name: held[x].clone() for x in held}}
    program.graph_module.recompile()
