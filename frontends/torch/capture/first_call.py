"""Turns the first traced call into a plain program, which debugging can run, shrink and save."""

import copy
from dataclasses import replace

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, TensorArgument
from torch.fx import GraphModule

from tessera_tvm.frontends.torch import pytrees
from tessera_tvm.frontends.torch.capture.call_tracer import CallTracer
from tessera_tvm.frontends.torch.fx.programs import outputs_of, user_inputs, with_graph
from tessera_tvm.frontends.torch.internals import pytree, set_program_fields
from tessera_tvm.runtime.structure import leaves


def as_program(tracer: CallTracer, program: ExportedProgram) -> ExportedProgram:
    """Returns a program whose outputs are the result's leaves alone, with slots as constants.

    This copies the example inputs and the state. It cannot wait until debugging needs it, since by
    then a call of the model may have changed them.
    """
    call, module, count = tracer.call, program.graph_module, len(list(leaves(tracer.result)))
    if tracer.stage.slots or len(outputs_of(module)) > count:
        graph = copy.deepcopy(program.graph)
        graph.output_node().args = (graph.output_node().args[0][:count],)
        module = GraphModule(module, graph)
    standalone, (root, *parts) = with_graph(program, module), program.module_call_graph
    _make_constants(standalone, list(tracer.stage.slots.values()))
    flat = tuple(leaf.with_values(tracer.point) for leaf in call.leaves)
    signature = replace(root.signature, out_spec=pytree.tree_structure((0,) * count))  # type: ignore[type-var]
    # Take flat inputs if the arguments' classes will not stay registered with pytree.
    if tracer.stage.slots or not pytrees.is_builtin(call.spec):
        signature.in_spec, signature.forward_arg_names = pytree.tree_structure((flat, {})), None
        set_program_fields(standalone, guards_code=[])
    set_program_fields(standalone, module_call_graph=[replace(root, signature=signature), *parts])
    set_program_fields(standalone, example_inputs=signature.in_spec.unflatten(flat))
    return standalone


def _make_constants(program: ExportedProgram, tensors: list[torch.Tensor]) -> None:
    """Turns a program's last inputs into constants, which a signature lists before user inputs."""
    if not tensors:
        return
    inputs, specs = user_inputs(program), program.graph_signature.input_specs
    start = len(specs) - len(inputs)
    held = dict(zip(inputs[-len(tensors) :], tensors, strict=True))
    for node in (x for x in held if inputs[0] not in held):
        inputs[0].prepend(node)
    new = [InputSpec(InputKind.CONSTANT_TENSOR, TensorArgument(x.name), x.name) for x in held]
    specs[start:] = [*new, *specs[start : -len(tensors)]]
    copies = {node.name: tensor.clone() for node, tensor in held.items()}
    set_program_fields(program, constants={**program.constants, **copies})
    program.graph_module.recompile()
