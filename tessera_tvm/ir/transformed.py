"""Hands a module out to be transformed with TVM's tools, and takes the result back."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
import tvm
from tvm import ir, relax

from tessera_tvm.base.errors import ModelImportError, OptionError
from tessera_tvm.base.tensors import to_numpy
from tessera_tvm.ir.edited_text import did_you_mean
from tessera_tvm.ir.graph import graph_functions, with_main
from tessera_tvm.ir.imported import ImportedModel
from tessera_tvm.ir.printer import one_line, type_text
from tessera_tvm.ir.types import symbols_in
from tessera_tvm.ir.weights import Weight, Weights

LEVEL = "tessera.level"  # the attribute that says where a module was handed out


def handed_out(module: ir.IRModule, level: str) -> ir.IRModule:
    """Returns a marked copy of a module, which its new owner may change in place."""
    main = module["main"]
    module = with_main(module, main.with_attr(LEVEL, level))
    has_weights = len(main.params) > int(main.attrs["num_input"])
    # A pass that builds a new `main` drops its attributes, but keeps those of the module.
    return module.with_attr(LEVEL, level) if has_weights else module


def level_of(module: ir.IRModule) -> str:
    """Returns "imported" or the name of a level for a module that was handed out, or else ""."""
    return str(main_of(module).attrs.get(LEVEL, "") or (module.attrs or {}).get(LEVEL, ""))


def main_of(module: object) -> relax.Function:
    if not isinstance(module, ir.IRModule):
        hint = "give a tvm.IRModule. To put a function in one, assign it to module['main']"
        raise OptionError(f"a {type(module).__name__} is not a module", where="module", hints=hint)
    main = {x.name_hint: f for x, f in module.functions_items()}.get("main")
    if not isinstance(main, relax.Function):
        raise _refusal("the module has no Relax function called main", "name its entry point main")
    return main


def refuse_handed_out(module: ir.IRModule) -> None:
    """Refuses a module that `compile` would take for a user's own, with its weights as inputs."""
    if (level := level_of(module)) in ("schedule", "tile"):
        hint = f'compile program.lower("{level}").edit(module)'
        raise _refusal(f"this module is {level.title()} IR, which is lowered already", hint)
    main = module["main"]
    if level and len(main.params) > int(main.attrs.get("num_input", 0)):
        again = "program.with_module" if level == "imported" else 'program.lower("graph").edit'
        raise _refusal(
            "this module came from a Program, and does not hold the values of its weights",
            f"compile {again}(module), which keeps the weights and the signature",
            "to pass the weights as inputs instead, set main's num_input to count them too",
        )


def read_transformed(
    original: ImportedModel, module: ir.IRModule, values: Mapping[str, object]
) -> ImportedModel:
    """Returns `original` with another module, and with `values` in place of some weights."""
    main, count = main_of(module), len(original.signature.inputs)
    _check_well_formed(original.module, module)
    _check_inputs(original.module["main"], main, count)
    _check_results(original, main)
    before = {name.name_hint: f for name, f in graph_functions(original.module)}
    functions = {}
    for name, function in module.functions_items():
        if isinstance(function, relax.Function) and (old := before.get(name.name_hint)):
            attrs = dict(old.attrs.items())  # a mutator that builds a new function drops these
            function = _with_locations(function, old).without_attr(LEVEL).with_attrs(attrs)
        elif isinstance(function, relax.Function):
            function = function.without_attr("num_input")
        functions[name] = function
    module = ir.IRModule(functions)
    weights = _weights_for(module, original, values)
    return replace(original, module=module, weights=weights, sizes_checked=False)


def _refusal(message: str, *hints: str) -> ModelImportError:
    return ModelImportError(message, where="main", hints=hints)


def _check_well_formed(original: ir.IRModule, module: ir.IRModule) -> None:
    """Applies TVM's check, unless sizes that branches define make it reject the original too."""
    is_well_formed = relax.analysis.check_well_formed
    if is_well_formed(module) or not is_well_formed(original):
        return
    try:
        relax.analysis.well_formed(module)
    except Exception as error:  # its class depends on the violation
        reason = one_line(" ".join(str(error).split())[:400])
        hint = "tvm.relax.analysis.well_formed(module) repeats this check"
        raise _refusal(f"the module is not well formed: {reason}", hint) from None


def _check_inputs(before: relax.Function, main: relax.Function, count: int) -> None:
    hint = "keep the inputs as they are, before the weights, and convert inside the function"
    old, new = before.params[:count], main.params[: int(main.attrs.get("num_input", count))]
    if len(new) != count:
        raise _refusal(f"main has {len(new)} inputs, and the program has {count}", hint)
    names = [x.name for x in old]
    for a, b in zip(old, new, strict=True):
        if a.name != b.name and b.name in (x.name for x in before.params):
            raise _refusal(f"main takes {b.name} in the place of {a.name}", hint)
        if _type_text(a.ty) != _type_text(b.ty):
            message = f"the input {a.name} was {_type_text(a.ty)}, and is now {_type_text(b.ty)}"
            raise _refusal(message, hint)
    if len(symbols_in([x.ty for x in old])) != len(symbols_in([x.ty for x in new])):
        raise _refusal(f"the inputs {', '.join(names)} no longer share their sizes", hint)


def _type_text(ty: ir.Type) -> str:
    is_known = isinstance(ty, relax.TensorType) and isinstance(ty.shape, relax.ShapeExpr)
    return type_text(ty) if is_known else str(ty)


def _leaf_types(ty: ir.Type) -> Iterator[ir.Type]:
    if isinstance(ty, ir.TupleType):
        yield from (leaf for part in ty.fields for leaf in _leaf_types(part))
    else:
        yield ty


def _check_results(original: ImportedModel, main: relax.Function) -> None:
    old, new = (list(_leaf_types(f.body.body.ty)) for f in (original.module["main"], main))
    hint = "return the same results, in the same order"
    if len(old) != len(new):
        raise _refusal(f"main returns {len(new)} results, and the program has {len(old)}", hint)
    for number, ty in enumerate(new):
        if not isinstance(ty, relax.TensorType):
            raise _refusal(f"result {number} is {ty}, which is not a tensor", hint)
    for number, _ in original.signature.updates:
        if _type_text(old[number]) != _type_text(new[number]):
            raise _refusal(f"result {number} is written back, so its type cannot change", hint)


def _weights_for(
    module: ir.IRModule, original: ImportedModel, values: Mapping[str, object]
) -> Weights:
    if not isinstance(values, Mapping):
        hint = "give a dict from the names of parameters to arrays"
        raise OptionError(f"a {type(values).__name__} has no names", where="weights", hints=hint)
    functions = (function for _, function in graph_functions(module))
    stored = [x for f in functions for x in f.params[int(f.attrs["num_input"]) :]]
    weights, names = Weights(original.weights), [x.name for x in stored]
    for name, value in values.items():
        if name not in names:
            hints = [*did_you_mean(str(name), names), "name a weight parameter of the module"]
            raise OptionError(f"the module has no weight {name!r}", where="weights", hints=hints)
        array = value.numpy() if isinstance(value, tvm.runtime.Tensor) else to_numpy(value)
        weights[name] = Weight.of(np.array(array, array.dtype.newbyteorder("="), order="C"))
    for var in stored:
        hint = f"give its value as weights={{{var.name!r}: array}}"
        if (weight := weights.get(var.name)) is None:
            level = "a lowered module has weights of its own: give it to its listing's edit"
            raise _refusal(f"the parameter {var.name} has no value", hint, level)
        has = f"{weight.dtype}[{', '.join(map(str, weight.shape)) or '()'}]"
        if has != _type_text(var.ty):
            message = f"the weight {var.name} is {has}, and its parameter is {_type_text(var.ty)}"
            raise _refusal(message, hint)
    return weights


def _with_locations(function: relax.Function, original: relax.Function) -> relax.Function:
    """Gives back the source locations that TVM's passes and mutators drop from new calls.

    Such a call is bound to the variable of the call that it replaces, or to one of the same name.
    A call that only helps to compute another takes that one's location.
    """
    old = {x.var: x.value.span for block in original.body.blocks for x in block.bindings}
    by_name = {(var.name, _type_text(var.ty)): span for var, span in old.items()}
    spans = set(filter(None, old.values()))
    names = Counter(x.var.name for block in function.body.blocks for x in block.bindings)
    of_reader: dict[ir.Var, ir.Span] = {}

    def located(binding: relax.Binding) -> relax.Binding:
        var, call = binding.var, binding.value
        named = by_name.get((var.name, _type_text(var.ty))) if names[var.name] == 1 else None
        span = call.span if call.span in spans else old.get(var) or named or of_reader.get(var)
        if span is None:
            return binding
        of_reader.update(dict.fromkeys(relax.analysis.free_vars(call), span))
        if not isinstance(binding, relax.VarBinding) or not isinstance(call, ir.Call):
            return binding
        call = ir.Call(call.op, call.args, call.attrs, call.ty_args, span, call.ty)
        return relax.VarBinding(var, call)

    backwards = function.body.blocks[::-1]
    blocks = [type(x)([*map(located, x.bindings[::-1])][::-1]) for x in backwards][::-1]
    body = relax.SeqExpr(blocks, function.body.body)
    relax.expr._update_type(body, function.body.ty)
    return relax.Function(function.params, body, function.ret_ty, function.is_pure, function.attrs)
