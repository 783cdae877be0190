"""Lists the parts of a compilation that bisection can leave out, and the options that do so."""

from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from itertools import count
from typing import Any, Literal, NamedTuple

from tvm.ir.transform import Pass, Sequential

from tessera_tvm.base.errors import OptionError
from tessera_tvm.base.options import as_tuple
from tessera_tvm.compiler.options import check_options
from tessera_tvm.compiler.pass_context import Selection
from tessera_tvm.debug.cases import DebugCase
from tessera_tvm.debug.trial import RewriteRecord
from tessera_tvm.frontends import user_converters
from tessera_tvm.frontends.user_converters import UserConverter
from tessera_tvm.passes.pipeline import disabled_names, is_pass_name


class Part(NamedTuple):
    """A user's pass or converter, by its position, or a name that `disabled_passes` takes."""

    kind: Literal["pass", "converter", "rule"]
    name: str
    position: int = -1


class Suspects:
    """The parts of one case. Each member of a `Sequential` is a pass of its own."""

    def __init__(self, case: DebugCase) -> None:
        self._case, self._options = case, check_options(**case.options)
        positions = count()
        self._groups = [
            (str(extra.info.name), [Part("pass", x, next(positions)) for x in _names_in(extra)])
            for extra in self._options.extra_passes
        ]
        self.passes = [part for _, members in self._groups for part in members]

    @cached_property
    def converters(self) -> dict[Part, UserConverter]:
        """The user's converters. Read this in a child, once the model is exported."""
        found = user_converters.registered(self._case.model.kind)
        return {Part("converter", x.name, n): x for n, x in enumerate(found)}

    @property
    def replacements(self) -> list[Part]:
        """The converters of standard operators, which the model can do without."""
        return [part for part, x in self.converters.items() if x.is_replacement]

    def rules(self, *names: str) -> list[Part]:
        """Returns the parts for those of Tessera's rules and passes that can be disabled."""
        enabled = (x for x in dict.fromkeys(names) if x not in self._options.disabled)
        return [Part("rule", name) for name in enabled if _is_optional(name)]

    def members(self, ran: Sequence[RewriteRecord], removed: Collection[Part]) -> list[Part]:
        """Returns the parts of the last of the user's passes that `ran`. Others may be skipped."""
        kept = ((name, [x for x in parts if x not in removed]) for name, parts in self._groups)
        groups = (group for group in kept if group[1])
        found = [next((x for name, x in groups if name == made.pass_name), []) for made in ran]
        return found[-1]

    def options(self, removed: Collection[Part]) -> dict[str, Any]:
        """Returns the arguments for `compile` that leave passes and rules out."""
        changes: dict[str, Any] = {}
        positions = {x.position for x in removed if x.kind == "pass"}
        names = [x.name for x in removed if x.kind == "rule"]
        # If `disabled_passes` names a pass of the user's, neither option can change alone.
        given = as_tuple(self._case.options.get("disabled_passes", ()))
        are_linked = bool(positions or names) and not all(is_pass_name(str(x)) for x in given)
        if positions or are_linked:
            kept = _without(self._options.extra_passes, positions, count())
            is_selected = isinstance(self._case.options.get("extra_passes"), Selection)
            changes["extra_passes"] = Selection(kept) if is_selected else kept
        if names or are_linked:
            changes["disabled_passes"] = [*sorted(self._options.disabled), *names]
        return changes

    def dropped(self, removed: Collection[Part]) -> tuple[UserConverter, ...]:
        return tuple(self.converters[x] for x in removed if x.kind == "converter")


def _names_in(extra: Pass) -> Iterator[str]:
    if not isinstance(extra, Sequential):
        yield str(extra.info.name)
    else:
        yield from (name for member in extra.passes for name in _names_in(member))


def _without(passes: Sequence[Pass], removed: set[int], positions: Iterator[int]) -> list[Pass]:
    kept: list[Pass] = []
    for extra in passes:
        if not isinstance(extra, Sequential):
            kept += [] if next(positions) in removed else [extra]
        elif members := _without(extra.passes, removed, positions):
            info = extra.info
            kept.append(Sequential(members, info.opt_level, info.name, list(info.required)))
    return kept


def _is_optional(name: str) -> bool:
    try:
        return bool(disabled_names([name]))
    except OptionError:
        return False
