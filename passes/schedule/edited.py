"""Makes a user's edits to Schedule IR and Tile IR, and refuses those that cannot take effect."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar

import tvm_ffi
from tvm import ir

from tessera_tvm.base.errors import CompileError, Location
from tessera_tvm.base.scopes import scoped
from tessera_tvm.base.target import Target
from tessera_tvm.base.tuning_records import Fields, Key
from tessera_tvm.ir.edited_text import did_you_mean
from tessera_tvm.ir.edits import CallSite, Edits, KernelEdit, PlanEdit
from tessera_tvm.ir.graph import all_values, callee
from tessera_tvm.ir.location import location
from tessera_tvm.ir.plan import PLAN, plan_fields
from tessera_tvm.ir.printer import field_text
from tessera_tvm.ir.types import type_shape
from tessera_tvm.passes.context import Options, context
from tessera_tvm.passes.tile.limits import verify_kernel
from tessera_tvm.schedules.dispatch import subject_of
from tessera_tvm.schedules.keys import key_of
from tessera_tvm.schedules.plan import Plan, Space, fields_of, with_plan

_PLANS: ContextVar[Sequence[PlanEdit]] = ContextVar("edited_plans", default=())
_MOST_TRIES = 4096  # plans to look at for one that fits, when an edited one does not


def packing_for(edits: Edits) -> AbstractContextManager[object]:
    """Lets the packing pass see the edited plans, inside the block."""
    return scoped(_PLANS, [x for x in edits.changes if isinstance(x, PlanEdit)])


def edited_vectors(key: Key, span: ir.Span | None) -> int | None:
    """Returns the tile width that an edited plan needs this GEMM's weights to be packed for."""
    ours = (x for x in _PLANS.get() if x.sites[0].key == key and location(span) in x.sources)
    return next((x.fields.get("vectors") for x in ours), None)


def call_sites(module: ir.IRModule, target: Target) -> dict[CallSite, ir.Call]:
    """Returns every call of a kernel in a module of Schedule IR."""
    keys: dict[ir.GlobalVar, Key] = {}
    counts, sites = Counter[Key](), {}
    for call in all_values(module):
        if (name := callee(call)) is not None:
            if name not in keys:
                keys[name] = key_of(module[name], *subject_of(module[name], target), target)
            sites[CallSite(keys[name], counts[keys[name]])] = call
            counts[keys[name]] += 1
    return sites


def knobs_of(kernel: ir.BaseFunc) -> Fields:
    """Returns the fields of a kernel's plan, without its family and reason."""
    fields = (x for x in plan_fields(kernel).items() if x[0] not in ("family", "reason"))
    return {name: str(x) if isinstance(x, str) else x for name, x in fields}  # not TVM's strings


def apply_edits(module: ir.IRModule, edits: Edits, level: str) -> ir.IRModule:
    """Makes the edits of one level. A bisection, which changes the kernels, may leave some out."""
    module = ir.IRModule(dict(module.functions_items()))
    for edit in edits.changes:
        try:
            if isinstance(edit, PlanEdit) and level == "schedule":
                _set_plan(module, edit)
            elif isinstance(edit, KernelEdit) and level == edit.level:
                _set_kernel(module, edit)
        except CompileError:
            if not context().bisection.limits:
                raise
    return module


def _set_plan(module: ir.IRModule, edit: PlanEdit) -> None:
    shared = context()
    names = {site: callee(call) for site, call in call_sites(module, shared.target).items()}
    found = {names.get(site) for site in edit.sites}
    if None in found or sum(name in found for name in names.values()) != len(edit.sites):
        raise _gone(edit.kernel, edit.where)
    for name in found:
        kernel = module[name]
        family, subject = subject_of(kernel, shared.target)
        plan = checked_plan(kernel, edit, shared)
        packed = family.on(shared.target).packed_operand(subject, shared.target)
        width = packed and edit.fields["vectors"] * packed.vector_width
        if packed and width != type_shape(packed.panels.ty)[-1]:
            message = f"the operand of {edit.kernel} cannot be packed for this plan"
            raise CompileError(message, where=edit.where, hints="leave vectors as it was")
        span = next(x.span for x in all_values(module) if callee(x) == name)
        if shared.allows(f"plan_{family.name}", span, "plan") or not shared.bisection.limits:
            module[name] = with_plan(kernel, family.name, plan)


def _set_kernel(module: ir.IRModule, edit: KernelEdit) -> None:
    target, kernel = context().target, edit.replacement
    # A new packing may have renumbered the kernels, so their names do not identify them.
    same = [n for n, f in module.functions_items() if tvm_ffi.structural_equal(f, edit.original)]
    same = [name for name in same if name.name_hint == edit.kernel] or same
    if len(same) != 1:
        raise _gone(edit.kernel, f"kernel {edit.kernel}")
    if edit.level == "schedule":
        family, subject = subject_of(kernel, target)
        plan = family.on(target).choose(subject, target)
        kernel = with_plan(kernel, family.name, plan)
    elif PLAN in kernel.attrs:
        verify_kernel(kernel, target)
    module[same[0]] = kernel


def _gone(kernel: str, where: Location | str) -> CompileError:
    return CompileError(
        f"the edit of {kernel} cannot take effect, since the model no longer has that kernel",
        where=where,
        hints="another plan, a tuning record or a pass has changed it: lower again, and edit that",
    )


def checked_plan(kernel: ir.BaseFunc, edit: PlanEdit, options: Options) -> Plan:
    """Returns an edited plan, or says which of its fields keeps it out of the kernel's space."""
    family, subject = subject_of(kernel, options.target)
    whole = family.space(subject, options.target, "fast")
    space = whole if options.numerics == "fast" else whole.stable()
    before = knobs_of(kernel)
    changed = [name for name, value in edit.fields.items() if value != before.get(name)]
    if not changed:
        return type(space.default)(reason=edit.reason, **edit.fields)

    def refusal(message: str, *hints: str) -> CompileError:
        return CompileError(message, code="E_TILE_LOWERING", where=edit.where, hints=hints)

    # A trace for only some sizes, which is a JSON object, leaves the other fields to the rest.
    if str(edit.fields.get("trace")).startswith("[") and (
        moot := [x for x in changed if x != "trace"]
    ):
        message = f"a trace decides the schedule of {edit.kernel}, so {moot[0]} has no effect"
        raise refusal(message, "remove the trace from the plan too")
    if plan := space.plan(edit.fields, edit.reason):
        return plan
    usual = fields_of(space.default)
    for name, value in edit.fields.items():
        allowed = space.knobs.get(name, ())
        if value == usual[name] or value in allowed or (name == "trace" and space.takes_traces):
            continue
        message = f"{edit.kernel} cannot have {name}={value}"
        if allowed:
            close = did_you_mean(value, map(str, allowed)) if isinstance(value, str) else []
            raise refusal(message, *close, f"{name} can be {_values_text(allowed)}")
        if name in whole.knobs:
            reason = f"{name} changes rounding, which the {options.numerics} profile forbids"
            raise refusal(message, reason)
        others = f"change {', '.join(space.knobs)}" if space.knobs else "it has no other plan"
        raise refusal(message, f"it needs {name}={usual[name]}; {others}")
    fitting = _nearest_fitting(space, edit.fields, changed)
    raise refusal(
        f"{_fields_text({name: edit.fields[name] for name in changed})} does not fit the other"
        f" fields of the plan of {edit.kernel}",
        *([f"it would with {_fields_text(fitting)}"] if fitting else []),
        "a plan must suit the kernel's sizes, and the target's registers and memory",
    )


def _fields_text(fields: Fields) -> str:
    return ", ".join(f"{name}={field_text(value)}" for name, value in fields.items())


def _values_text(values: Sequence[object]) -> str:
    if isinstance(values, range) and values.step == 1 and len(values) > 3:
        return f"{values[0]} to {values[-1]}"
    return ", ".join(map(str, values))


def _nearest_fitting(space: Space[Plan], fields: Fields, changed: Sequence[str]) -> Fields | None:
    """Returns new values for as few fields as will make a plan fit. The user's own come last."""

    def alternatives(name: str) -> list[int]:
        values = [x for x in space.knobs[name] if x != fields[name]]
        is_number = isinstance(fields[name], int)
        return sorted(values, key=lambda x: abs(x - fields[name]) if is_number else 0)[:16]

    def candidates(names: Sequence[str]) -> Iterator[Fields]:
        for group in (*itertools.combinations(names, 1), *itertools.combinations(names, 2)):
            for values in itertools.product(*map(alternatives, group)):
                yield dict(zip(group, values, strict=True))

    others = [name for name in space.knobs if name not in changed]
    own = [name for name in space.knobs if name in changed]
    tries = (itertools.islice(candidates(names), _MOST_TRIES) for names in (others, own))
    return next((x for x in itertools.chain(*tries) if space.plan(fields | x)), None)
