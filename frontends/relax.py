"""Imports a Relax module that the user built. Every parameter of `main` is an input."""

import tvm
from tvm import ir, relax

from tessera_tvm.base.errors import ModelImportError
from tessera_tvm.ir.imported import ImportedModel
from tessera_tvm.ir.transformed import LEVEL, refuse_handed_out
from tessera_tvm.ir.types import symbols_in, type_shape
from tessera_tvm.ir.weights import Weights
from tessera_tvm.runtime.signature import SymbolicDim, TensorSpec, Tree, flat_signature


def import_source(module: tvm.IRModule) -> ImportedModel:
    """Imports a module that was given as a model, unless its weights were left in a `Program`."""
    refuse_handed_out(module)
    return import_relax(module)


def import_relax(module: tvm.IRModule) -> ImportedModel:
    functions = {name.name_hint: (name, f) for name, f in module.functions_items()}
    name, main = functions.get("main", (None, None))
    if not isinstance(main, relax.Function):
        raise _refusal("the module has no Relax function called main", "name its entry point main")
    symbols = [symbol.name for symbol in symbols_in([var.ty for var in main.params])]
    if len(set(symbols)) < len(symbols):
        raise _refusal("two different sizes have one name", "share the variable, or rename one")
    inputs = tuple(map(_input_spec, main.params))
    outputs: list[TensorSpec] = []
    result = _result_tree(main.body.body.ty, outputs)
    signature = flat_signature(inputs, outputs, result, symbols)
    entry = {name: main.without_attr(LEVEL).with_attr("num_input", len(inputs))}
    others = {n: f.without_attr("num_input") for n, f in functions.values()}
    module = tvm.IRModule(others | entry)
    return ImportedModel(module, Weights(), signature, "main", sizes_checked=False)


def _input_spec(var: ir.Var) -> TensorSpec:
    ty = var.ty
    typed = isinstance(ty, relax.TensorType) and ty.shape is not None and ty.dtype is not None
    if not typed or not all(isinstance(n, int | ir.Var) for n in type_shape(ty)):
        raise _refusal(
            f"the parameter {var.name} has the type {ty}",
            "give it a tensor type with a dtype, and a number or a variable for each dimension",
        )
    shape = [n if isinstance(n, int) else SymbolicDim(n.name) for n in type_shape(ty)]
    return TensorSpec(var.name, str(ty.dtype), tuple(shape))


def _result_tree(ty: ir.Type, outputs: list[TensorSpec]) -> Tree:
    """Returns the structure of a result of type `ty`, and appends its tensors to `outputs`."""
    if isinstance(ty, ir.TupleType):
        return Tree("tuple", children=tuple(_result_tree(part, outputs) for part in ty.fields))
    if not isinstance(ty, relax.TensorType) or ty.shape is None:
        raise _refusal(
            f"main returns {ty}",
            "every operator needs a shape that Relax can infer: use one variable for equal sizes",
        )
    number, shape = len(outputs), tuple(n if isinstance(n, int) else None for n in type_shape(ty))
    outputs.append(TensorSpec(f"output_{number}", str(ty.dtype), shape))
    return Tree("tensor", number)


def _refusal(message: str, hint: str) -> ModelImportError:
    return ModelImportError(message, where="main", hints=[hint])
