"""The options of `compile` as the user gave them. They make a cache key without importing TVM."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING

from tessera_tvm.base.modes import NUMERICS
from tessera_tvm.base.options import as_tuple
from tessera_tvm.base.scopes import scoped
from tessera_tvm.base.tvm_import import import_tvm, is_tvm_imported
from tessera_tvm.caching import keys
from tessera_tvm.caching.keys import Parts, Uncached
from tessera_tvm.caching.lookup import remembered
from tessera_tvm.runtime.calibration import UNKEYED, Calibration, check_calibration
from tessera_tvm.runtime.model import check_timeout, resolve_threads

if TYPE_CHECKING:
    from tvm import ir

    from tessera_tvm.compiler.options import TargetSpec
    from tessera_tvm.passes.context import Options

_PLAIN_TYPES = (str, int, bool, type(None))


@dataclass(frozen=True)
class Request:
    """Holds keywords of `compile`, and the numerics profile under which they were given."""

    target: TargetSpec | Sequence[TargetSpec] = "cpu"
    opt_level: int | None = None
    precision: str | None = None
    keep_float32: Iterable[str] = ()
    calibration: object = None
    disabled_passes: Iterable[str] = ()
    extra_passes: Iterable[ir.transform.Pass] = ()
    threads: int | None = None
    guards: bool = True
    emulate: bool = False
    timeout: float | None = None
    # Whether the source is only a part of the user's model. `precision` and the names of
    # `keep_float32` may then find nothing to apply to.
    is_part: bool = False
    numerics: str = field(default_factory=NUMERICS.get, init=False)

    def __post_init__(self) -> None:
        # The caller's own may be iterators, or lists that it edits later.
        for name in ("keep_float32", "disabled_passes", "extra_passes"):
            object.__setattr__(self, name, as_tuple(getattr(self, name)))
        object.__setattr__(self, "calibration", self._calibration())

    def validated(self) -> Request:
        """Refuses bad options before any work starts, and takes in those of the `PassContext`.

        Checking needs TVM, so the cache remembers which options have passed on this machine.
        """
        check_timeout(self.timeout)
        try:
            question = {**self.key_parts(), **keys.machine()}
            keys.check_enabled()
        except Uncached:
            first = self.options()[0]
            level, disabled, extra = first.opt_level, sorted(first.disabled), first.extra_passes
            return replace(self, opt_level=level, disabled_passes=disabled, extra_passes=extra)
        remembered(question, lambda: bool(self.options()))
        return replace(self, opt_level=self._opt_level())

    def options(self) -> list[Options]:
        """Returns the checked options for each target, whose tools must be installed."""
        from tessera_tvm.codegen.link import prepare_runtime

        if self.target == "cpu":
            prepare_runtime()
        import_tvm()
        from tessera_tvm.compiler.assemble import check_toolchain
        from tessera_tvm.compiler.options import OPTION_NAMES, check_options, check_targets

        given = {name: getattr(self, name) for name in OPTION_NAMES if name != "target"}
        with scoped(NUMERICS.scoped, self._profile()):
            wanted = [check_options(target, **given) for target in check_targets(self.target)]
        for options in wanted:
            check_toolchain(options.target)
        return [replace(x, calibration=self._calibration(), is_part=self.is_part) for x in wanted]

    def key_parts(self) -> Parts:
        """Returns the options' part of a key, if they are plain values and name one CPU."""
        if type(self.target) is not str or self.target.partition(":")[0] not in ("cpu", "llvm"):
            raise Uncached("its target is not one named CPU")
        if self.extra_passes or self.opt_level == 3:
            raise Uncached("passes of your own take part" if self.extra_passes else "it is tuned")
        values = self.opt_level, self.precision, self.guards, self.emulate, self.is_part
        lists = self.keep_float32, self.disabled_passes
        if any(type(x) not in _PLAIN_TYPES for group in (values, *lists) for x in group):
            raise Uncached("an option is not a plain value")
        if (calibration := self._calibration()) and calibration.key is None:
            raise Uncached(UNKEYED)
        return {
            "the target": self.target,
            "the calibration": calibration,
            "the options": (self._opt_level(), values[1:], lists),
            "the number of threads": resolve_threads(self.threads),
            "the numerics profile": self._profile(),
        }

    def _calibration(self) -> Calibration | None:
        return check_calibration(self.calibration, self.precision)

    def _profile(self) -> str:
        """A later compile keeps a profile that was asked for, or else takes the active one."""
        return NUMERICS.get() if self.numerics == "fast" else self.numerics

    def _opt_level(self) -> int:
        if self.opt_level is not None or not is_tvm_imported():
            return 2 if self.opt_level is None else self.opt_level
        from tessera_tvm.compiler import pass_context

        return pass_context.opt_level()


OPTIONS = [x.name for x in fields(Request) if x.init and x.name != "is_part"]
CPU_OPTIONS = [x for x in OPTIONS if x not in ("target", "emulate")]  # they keep it on this CPU
