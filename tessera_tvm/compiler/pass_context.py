"""Reads the options that an enclosing `tvm.transform.PassContext` gives to a compilation."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar

from tvm.ir.transform import Pass, PassContext, Sequential

from tessera_tvm.base.errors import OptionError
from tessera_tvm.base.logging import LOG
from tessera_tvm.base.scopes import scoped
from tessera_tvm.passes.pipeline import is_pass_name, lowest_level

# TVM's passes whose work one of ours does.
_EQUIVALENTS = {"FuseOps": "fuse", "FuseTIR": "fuse", "FoldConstant": "fold_constants"}
_SHARED_WITH_TVM: ContextVar[bool] = ContextVar("shared_with_tvm", default=False)
# Tools also compile a model without the user's passes, in a context that may name those.
_USERS_NAMES: set[str] = set()


class Selection(tuple[Pass, ...]):
    """The user's passes that a compilation runs. They stay selected under any later context."""


def opt_level() -> int:
    """Returns the context's level. In TVM, 3 means every pass and not tuning, so it counts as 2."""
    level = min(max(int(PassContext.current().opt_level), 0), 2)
    for name in filter(is_pass_name, _in_our_words(PassContext.current().required_pass)):
        if (needed := lowest_level(name)) > level:
            raise OptionError(
                f"{name} needs opt level {needed}, so it cannot be required at level {level}",
                where="required_pass",
                hints="raise the level, and put the passes that you do not want in disabled_pass",
            )
    return level


def _in_our_words(names: Iterable[str]) -> list[str]:
    return [_EQUIVALENTS.get(str(name).removeprefix("relax."), str(name)) for name in names]


def _names_in(passes: Iterable[Pass]) -> Iterator[str]:
    for one in passes:
        yield str(one.info.name)
        yield from _names_in(one.passes if isinstance(one, Sequential) else ())


def disabled_passes(given: Sequence[str], extra_passes: Sequence[Pass]) -> list[str]:
    """Returns the names in `given` and in the context, except those of the user's passes."""
    own = set(_names_in(extra_passes))
    _USERS_NAMES.update(own)
    outer = [x for x in map(str, PassContext.current().disabled_pass) if x not in own]
    known = (x for x in _in_our_words(outer) if is_pass_name(x) or not _is_anothers(x))
    return [*_in_our_words(x for x in given if str(x) not in own), *known]


def _is_anothers(name: str) -> bool:
    return name in _USERS_NAMES or _SHARED_WITH_TVM.get()


def selected(passes: Sequence[Pass], level: int | None, disabled: Sequence[str]) -> Selection:
    """Returns the user's passes that TVM would run, at `level` or else at the context's."""
    if isinstance(passes, Selection):
        return passes
    outer = PassContext.current()
    level = int(outer.opt_level) if level is None else level
    off = set(map(str, [*disabled, *outer.disabled_pass]))
    return Selection(_enabled(passes, level, off, set(map(str, outer.required_pass))))


def _enabled(
    passes: Iterable[Pass], level: int, disabled: Collection[str], required: Collection[str]
) -> Iterator[Pass]:
    for one in passes:
        name, needed = str(one.info.name), int(one.info.opt_level)
        if name in disabled:
            continue
        if needed > level and name not in required:
            LOG.info("the pass %s needs opt level %d, and is skipped at %d", name, needed, level)
        elif isinstance(one, Sequential):
            parts = list(_enabled(one.passes, level, disabled, required))
            yield one if parts == list(one.passes) else Sequential(parts, needed, name)
        else:
            yield one


def without_tvm_names() -> AbstractContextManager[bool]:
    """Leaves unknown names in `disabled_pass` to TVM, whose own passes run in the same context."""
    return scoped(_SHARED_WITH_TVM, True)
