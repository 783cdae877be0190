"""Makes a new model from a level of IR that was edited as text, or transformed as a module."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import tvm_ffi
from tvm import ir, tirx

from tessera_tvm.base.errors import Location, ModelImportError, OptionError, TesseraError
from tessera_tvm.compiler.edited_kernels import checked_edit
from tessera_tvm.compiler.edited_options import deciding_options
from tessera_tvm.compiler.lowering import Lowering
from tessera_tvm.ir import schedule_text, transformed
from tessera_tvm.ir.edited_text import EditedText, did_you_mean
from tessera_tvm.ir.edits import CallSite, Edits, KernelEdit, PlanEdit
from tessera_tvm.ir.graph import callee
from tessera_tvm.ir.imported import ImportedModel
from tessera_tvm.ir.location import locations
from tessera_tvm.ir.parser import Operators, read_edited
from tessera_tvm.ir.plan import PLAN, plan_fields
from tessera_tvm.passes.schedule.edited import call_sites, checked_plan, knobs_of
from tessera_tvm.schedules.common.elementwise import OPERATORS
from tessera_tvm.schedules.families import FAMILIES

_Plans = Mapping[str, tuple[dict[str, object], str, Location]]  # fields, reason and place by kernel


def edited_model(
    lowering: Lowering, level: str, edited: object, weights: Mapping[str, object]
) -> ImportedModel:
    """Returns the model whose IR at `level` is `edited`: text, a file's path or a module."""
    if not isinstance(edited, str | os.PathLike | ir.IRModule):
        hint = "give the edited text, its path, or a tvm.IRModule"
        raise OptionError(f"a {type(edited).__name__} is not IR", where="edit", hints=hint)
    is_module = isinstance(edited, ir.IRModule)
    if not (is_module and level == "graph") and len(weights):
        hint = "give them to Program.with_module, and lower the result"
        raise OptionError("only a module of Graph IR takes weights", where="weights", hints=hint)
    if level == "graph":
        graph = replace(lowering.imported, module=lowering.module(level), weights=lowering.weights)
        if is_module:
            return with_module(graph, edited, weights)
        _check_unscheduled(graph)
        parsers = {name: x.parse for x in FAMILIES.values() if x.parse for name in x.anchors}
        return read_edited(graph, EditedText.read(edited, level), Operators(OPERATORS, parsers))
    if is_module:
        return _from_module(lowering, level, edited)
    if level == "tile":
        hint = "transform the listing's module and give that, or edit a plan in Schedule IR"
        raise OptionError("the text of Tile IR cannot be edited", where="edit", hints=hint)
    return _from_schedule_text(lowering, EditedText.read(edited, level))


def with_module(
    model: ImportedModel, module: ir.IRModule, weights: Mapping[str, object]
) -> ImportedModel:
    """Returns a model that has a transformed copy of its graph."""
    _check_unscheduled(model)
    _check_level(module, "", "imported", "graph")
    return transformed.read_transformed(model, module, weights)


def _check_unscheduled(model: ImportedModel) -> None:
    if model.edits:
        raise OptionError(
            "this program has edited kernels, which a new graph would lose",
            where=model.name,
            hints="change the graph of the original program first, and its kernels after that",
        )


def _check_level(module: ir.IRModule, *allowed: str) -> None:
    if (level := transformed.level_of(module)) not in allowed:
        way = "program.with_module" if level == "imported" else f'program.lower("{level}").edit'
        message = f"this is the {level} module, and not the {allowed[-1]} module"
        raise OptionError(message, where="module", hints=f"give it to {way}")


def _from_schedule_text(lowering: Lowering, edited: EditedText) -> ImportedModel:
    refusal = None
    try:
        schedule_text.check_rest_unchanged(edited, lowering.text("schedule"))
    except TesseraError as error:
        refusal = error
    try:
        written = schedule_text.changed_plans(edited, lowering.module("schedule"))
        plans = {name: (x.fields, x.reason, edited.at(x.line)) for name, x in written.items()}
        result = _lower_again(lowering, "schedule", _plan_edits(lowering, plans))
        if refusal:  # the text may have been saved after this edit, with its new shapes and offsets
            schedule_text.check_rest_unchanged(edited, result.text("schedule"))
    except TesseraError as error:
        raise refusal or error from None
    return result.imported


def _plan_edits(lowering: Lowering, plans: _Plans) -> list[PlanEdit]:
    module, calls = lowering.module("schedule"), defaultdict[str, dict[CallSite, ir.Call]](dict)
    for site, call in call_sites(module, lowering.options.target).items():
        calls[callee(call).name_hint][site] = call  # type: ignore[union-attr]
    edits = []
    for name, (fields, reason, where) in plans.items():
        spans = (call.span for call in calls[name].values())
        sources = frozenset(x for span in spans for x in locations(span) or [Location()])
        reason = reason or (f"edited at {where}" if where.line else "edited")
        edits.append(PlanEdit(name, tuple(calls[name]), sources, fields, reason, where))
        checked_plan(module[name], edits[-1], lowering.options)
    return edits


def _lower_again(lowering: Lowering, level: str, new: Sequence[PlanEdit | KernelEdit]) -> Lowering:
    """Lowers with some more edits, so that any that cannot take effect is refused at once."""
    if not new:
        return lowering
    plans = [x for x in new if isinstance(x, PlanEdit)]
    replaced = {site for edit in plans for site in edit.sites}
    earlier = lowering.imported.edits.changes
    kept = [x for x in earlier if isinstance(x, KernelEdit) or replaced.isdisjoint(x.sites)]
    edits = Edits((*kept, *new), deciding_options(lowering.options))
    result = Lowering(replace(lowering.imported, edits=edits), lowering.options)
    result.module("tile" if level == "tile" or kept else level)
    if plans:
        _check_others_kept(lowering, result, plans)
    return result


def _check_others_kept(before: Lowering, after: Lowering, edits: list[PlanEdit]) -> None:
    """Refuses a packing that changed a kernel with an equal GEMM at the same source location."""
    old, new, target = before.module("schedule"), after.module("schedule"), before.options.target
    edited, calls = {site for x in edits for site in x.sites}, call_sites(new, target)
    for site, call in call_sites(old, target).items():
        edit = next((x for x in edits if x.sites[0].key == site.key), None)
        if edit is None or site in edited or site not in calls:
            continue
        name, vectors = callee(call), knobs_of(new[callee(calls[site])]).get("vectors")
        if name is not None and knobs_of(old[name]).get("vectors") != vectors:
            raise ModelImportError(
                f"{edit.kernel} and {name.name_hint} have their weights packed alike",
                where=edit.where,
                hints=f"give {name.name_hint} vectors={vectors} too",
            )


def _from_module(lowering: Lowering, level: str, module: ir.IRModule) -> ImportedModel:
    """Takes the TIR functions that have changed and, in Schedule IR, the plans."""
    _check_level(module, "", level)
    old, new = (_by_name(x) for x in (lowering.level(level).module(), module))
    hint = 'here only kernels can change: transform lower("graph").module to change the graph'
    for name in sorted(old.keys() ^ new.keys()):
        message = f"the function {name} was {'added' if name in new else 'removed'}"
        raise ModelImportError(message, where=name, hints=hint)
    kernels, plans = [], {}
    for name, function in new.items():
        original = old[name]
        if _is_same(original, function):
            continue
        if level == "schedule" and _is_same(*(x.without_attr(PLAN) for x in (original, function))):
            plans[name] = _plan_in(name, original, function)
        elif isinstance(original, tirx.PrimFunc) and isinstance(function, tirx.PrimFunc):
            actual = lowering.module(level)[name]
            kernels.append(KernelEdit(name, level, actual, _replacement(name, original, function)))
        else:
            raise ModelImportError(f"the Relax function {name} has changed", where=name, hints=hint)
    kernels = [checked_edit(lowering, edit) for edit in kernels]
    return _lower_again(lowering, level, [*_plan_edits(lowering, plans), *kernels]).imported


def _by_name(module: ir.IRModule) -> dict[str, ir.BaseFunc]:
    return {name.name_hint: function for name, function in module.functions_items()}


def _is_same(a: ir.BaseFunc, b: ir.BaseFunc) -> bool:
    a, b = (x.without_attr(transformed.LEVEL) for x in (a, b))
    return bool(tvm_ffi.structural_equal(a, b, map_free_vars=True))


def _plan_in(
    name: str, original: ir.BaseFunc, kernel: ir.BaseFunc
) -> tuple[dict[str, object], str, Location]:
    before, where = plan_fields(original) if PLAN in original.attrs else {}, Location(module=name)
    after = plan_fields(kernel) if PLAN in kernel.attrs else {}
    for field in sorted(before.keys() ^ after.keys()):
        hints = [*did_you_mean(field, before.keys() - {field}), "keep every field of the plan"]
        problem = "has no field" if field in after else "lacks"
        raise ModelImportError(f"the plan of {name} {problem} {field}", where=name, hints=hints)
    if after["family"] != before["family"]:
        hint = "a kernel's operators decide its family"
        raise ModelImportError(f"the family of {name} has changed", where=name, hints=hint)
    return knobs_of(kernel), "" if after["reason"] == before["reason"] else after["reason"], where


def _replacement(name: str, original: tirx.PrimFunc, kernel: tirx.PrimFunc) -> tirx.PrimFunc:
    """Checks that a kernel can be called like the original, and gives it Tessera's attributes."""
    stubs = (tirx.PrimFunc(x.params, tirx.Evaluate(0), x.ret_type) for x in (original, kernel))
    if not _is_same(*stubs):
        hint = "keep its parameters, since its callers stay as they are"
        raise ModelImportError(f"the parameters of {name} have changed", where=name, hints=hint)
    ours = {key: x for key, x in original.attrs.items() if key.startswith("tessera.")}
    for key in (x for x in ours if x in kernel.attrs):
        if not tvm_ffi.structural_equal(kernel.attrs[key], ours[key]):
            hint = "change either a kernel's TIR, or its plan in Schedule IR"
            message = f"the new {key} of {name} would have no effect"
            raise ModelImportError(message, where=name, hints=hint)
    return kernel.with_attrs(ours)
