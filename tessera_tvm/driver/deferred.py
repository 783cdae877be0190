"""Holds `compile`'s options for a caller that compiles later, or more than once."""

from collections.abc import Mapping
from typing import Any

from tessera_tvm.base.modes import NUMERICS
from tessera_tvm.base.scopes import scoped
from tessera_tvm.compiler.options import check_options
from tessera_tvm.compiler.program import Program
from tessera_tvm.driver.api import compile
from tessera_tvm.ir.imported import ImportedModel
from tessera_tvm.runtime.model import CompiledModel, check_timeout


class DeferredCompiler:
    """Validates the options at once, and applies them and the numerics profile to each compile."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        check_timeout(options.get("timeout"))
        checked = check_options(**{name: x for name, x in options.items() if name != "timeout"})
        self._numerics = checked.numerics
        self._options = {  # the caller's own may be iterators, or lists that it edits later
            **options,
            "opt_level": checked.opt_level,
            "disabled_passes": checked.disabled,
            "extra_passes": checked.extra_passes,
            "keep_float32": checked.keep_float32,
        }

    def __call__(self, imported: ImportedModel) -> CompiledModel:
        numerics = NUMERICS.get() if self._numerics == "fast" else self._numerics
        with scoped(NUMERICS.scoped, numerics):
            return compile(Program(imported), **self._options)
