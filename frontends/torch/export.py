"""The export phase: traces a module or a function, or opens a program that is already traced."""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch
from torch.export import ExportedProgram
from torch.nn.parameter import is_lazy

from tessera_tvm.base.errors import ExportError
from tessera_tvm.base.garbage import collector_paused
from tessera_tvm.frontends.torch import eager_failures, internals, pt2_files, pytrees
from tessera_tvm.frontends.torch.capture import dynamic_inputs, merging, search
from tessera_tvm.frontends.torch.capture.call_tracer import ModelCall
from tessera_tvm.frontends.torch.exported_model import Case, ExportedModel, Variable
from tessera_tvm.frontends.torch.fx import autocast, layouts
from tessera_tvm.frontends.torch.fx.aliases import AliasAnalysis
from tessera_tvm.frontends.torch.fx.functionalize import to_functional
from tessera_tvm.frontends.torch.fx.programs import environment_of, example_of
from tessera_tvm.frontends.torch.fx.training_mode import check_mode
from tessera_tvm.frontends.torch.internals import pytree, sympy_expr
from tessera_tvm.frontends.torch.tensors import as_tensor
from tessera_tvm.frontends.torch.tracing.errors import as_export_error
from tessera_tvm.frontends.torch.tracing.threads import tracing_alone


class _Function(torch.nn.Module):
    """Wraps a function or a method in a module, which is what `torch.export` takes."""

    def __init__(self, function: Callable[..., object]) -> None:
        super().__init__()
        if isinstance(owner := getattr(function, "__self__", None), torch.nn.Module):
            self.owner = owner
        self.training = getattr(owner, "training", False)
        try:
            inspect.signature(function)
            self.forward = function
        except ValueError:  # a builtin
            self.forward = lambda *args, **kwargs: function(*args, **kwargs)


def export(source: object, example_inputs: object, dynamic_shapes: object) -> ExportedModel:
    with autocast.suspended() as dtypes:
        if not isinstance(source, ExportedProgram | str | os.PathLike):
            return _trace(source, example_inputs, dynamic_shapes, dtypes)
        if dynamic_shapes is not None:
            raise ExportError(
                "dynamic_shapes cannot change a program that is already exported",
                hints=["pass dynamic_shapes to torch.export.export, or compile the module itself"],
            )
        if isinstance(source, ExportedProgram):
            program, name = source, "model"
        else:
            program, name = pt2_files.load(Path(source)), Path(source).stem
        check_mode(program, training=None)
        return of_program(program, name, dtypes)


def of_program(
    program: ExportedProgram,
    name: str,
    dtypes: autocast.Dtypes | None = None,
    checks_layouts: bool = True,
) -> ExportedModel:
    """Makes a model with one case of a traced program, whose guards become run-time checks."""
    aliases = AliasAnalysis(program)
    required = layouts.requirements(aliases) if checks_layouts else layouts.Requirements()
    call = program.module_call_graph[0].signature
    args, kwargs = program.call_spec.in_spec.children()
    known = (call and call.forward_arg_names) or ()
    names = [known[n] if n < len(known) else f"arg{n}" for n in range(args.num_children)]
    spec = pytree.TreeSpec(dict, [*names, *kwargs.context], [*args.children(), *kwargs.children()])
    environment, variables = environment_of(program), {}
    traced = environment.backed_var_to_val if environment else ()
    for symbol in (x for x in traced if x.is_Symbol):  # a loaded file also lists formulas
        bounds = program.range_constraints.get(symbol) or environment.var_to_range[symbol]  # type: ignore[union-attr]
        low, high = internals.integer_bounds(bounds)
        # Tracing assumes that every size is at least 2, but its graph is meant to serve 1 too.
        variables[symbol] = Variable(1 if low == 2 != high and symbol.is_positive else low, high)
    with autocast.suspended():
        pure = to_functional(aliases, dtypes)
    case = Case(
        pure,
        pytrees.parameters(spec, names),
        pytrees.numbered(program.call_spec.out_spec, "a result"),
        symbols={symbol: symbol for symbol in variables},
        regions=(tuple(x for x in required.conditions if x.expr.free_symbols <= variables.keys()),),
    )
    formulas = tuple(tuple(map(sympy_expr, _sizes(example_of(x)))) for x in case.arguments)
    needed = tuple(required.layouts.values())
    return ExportedModel(name, program, (case,), variables, formulas, needed)


def _sizes(example: object) -> Sequence[int | torch.SymInt]:
    return (example,) if isinstance(example, torch.SymInt) else getattr(example, "shape", ())


def _as_module(source: object) -> torch.nn.Module:
    if isinstance(source, Mapping):
        raise ExportError("a state dict has weights but no model", hints=[pt2_files.SAVE_HINT])
    if isinstance(source, torch.jit.ScriptModule | torch.jit.ScriptFunction):
        raise ExportError("TorchScript cannot be exported", hints=[pt2_files.SAVE_HINT])
    if isinstance(source, type) or not callable(source):
        kind = f"the class {source.__name__}" if isinstance(source, type) else type(source).__name__
        raise ExportError(f"{kind} is not a model", hints=["pass an nn.Module or a function"])
    model = internals.unwrap_compiled(source)
    return model if isinstance(model, torch.nn.Module) else _Function(model)


def _arguments(module: torch.nn.Module, inputs: object) -> inspect.BoundArguments:
    args, kwargs = (), {}
    if isinstance(inputs, Mapping):
        kwargs = dict(inputs)
    elif inputs is not None:
        args = tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,)
    signature = inspect.signature(module.forward)
    try:
        return signature.bind(*args, **kwargs)
    except TypeError as error:
        problem = "are needed" if inputs is None else "do not fit the model"
        eager = "" if inputs is None else ", so it fails in eager PyTorch too"
        failure = ExportError(
            f"example_inputs {problem}{eager}: {error}",
            where="example_inputs",
            hints=[f"pass a tuple, or a dict of keywords, for ({', '.join(signature.parameters)})"],
        )
        failure.blame = "inputs"
        raise failure from None


def positional_names(bound: inspect.BoundArguments) -> tuple[str, ...]:
    """Names each positional argument. Those of `*args` become `args_0`, `args_1` and so on."""
    names: list[str] = []
    for name, formal in bound.signature.parameters.items():
        if formal.kind == formal.VAR_POSITIONAL:
            names += [f"{name}_{i}" for i in range(len(bound.args) - len(names))]
        elif len(names) < len(bound.args):
            names.append(name)
    return tuple(names)


def _trace(
    source: object, example_inputs: object, dynamic_shapes: object, dtypes: autocast.Dtypes
) -> ExportedModel:
    module = _as_module(source)
    if any(map(is_lazy, (*module.parameters(), *module.buffers()))):
        hint = "call the model once, so that they create their weights"
        raise ExportError("the model has lazy layers without weights", hints=[hint])
    bound = _arguments(module, example_inputs)
    name = getattr(source, "__name__", type(source).__name__).strip("<>")
    tracing_errors = as_export_error("torch.export could not trace the model")
    # A trace makes so many objects that Python would search the whole heap for garbage.
    with tracing_errors, tracing_alone(), collector_paused(), pytrees.temporary_registrations():
        if hasattr(dynamic_shapes, "dynamic_shapes"):  # a ShapesCollection or AdditionalInputs
            dynamic_shapes = dynamic_shapes.dynamic_shapes(module, bound.args, bound.kwargs)
        pytrees.register_classes(bound.arguments)
        bound.arguments = pytree.tree_map(as_tensor, bound.arguments)
        leaves, variables = dynamic_inputs.read(bound, dynamic_shapes)
        positional = positional_names(bound)
        spec = pytree.tree_structure(dict(zip(positional, bound.args, strict=True)) | bound.kwargs)
        by_name = isinstance(example_inputs, Mapping)
        call = ModelCall(module, spec, positional, by_name, leaves, dtypes)
        try:
            found = search.search(call, variables)
        except ExportError as error:
            if error.__cause__ is not None and "data-dependent" not in error.message:
                arguments = ((), bound.kwargs | dict(zip(positional, bound.args, strict=True)))
                with autocast.mode_for(dtypes):
                    given = arguments if by_name else (bound.args, bound.kwargs)
                    eager_failures.check_call(module, *given)
            raise
        return merging.merge(name, found, leaves, variables)
