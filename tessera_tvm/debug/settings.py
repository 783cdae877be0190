"""The options of triage and the searches, checked before any work starts."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from numbers import Real
from types import ModuleType
from typing import Any

from tessera_tvm.base.errors import OptionError
from tessera_tvm.base.isolation import Limits
from tessera_tvm.compiler.options import check_options
from tessera_tvm.runtime.model import check_timeout

DEFAULT_TIMEOUT = 600.0
COMPILE_OPTIONS = (
    "target",
    "opt_level",
    "disabled_passes",
    "extra_passes",
    "threads",
    "guards",
    "precision",
    "keep_float32",
    "emulate",
)
_OWN_OPTIONS = "dynamic_shapes, samples, vary, seed, timeout, memory_limit, tolerance, plugins"


@dataclass(frozen=True)
class Settings:
    """How a model is compiled and judged, and what each attempt may use."""

    options: Mapping[str, Any]
    limits: Limits
    tolerance: float | None = None
    plugins: tuple[ModuleType, ...] = ()

    @staticmethod
    def of(
        timeout: float | None = DEFAULT_TIMEOUT,
        memory_limit: int | None = None,
        tolerance: float | None = None,
        **options: Any,
    ) -> Settings:
        if unknown := [name for name in options if name not in COMPILE_OPTIONS]:
            hint = f"the options are {_OWN_OPTIONS}, {', '.join(COMPILE_OPTIONS)}"
            raise OptionError(f"there is no option {unknown[0]!r}", where=unknown[0], hints=hint)
        for name, value, least in (("memory_limit", memory_limit, 1), ("tolerance", tolerance, 0)):
            is_number = isinstance(value, Real) and not isinstance(value, bool)
            if value is not None and not (is_number and least <= value < math.inf):
                hint = f"give a number from {least} up"
                raise OptionError(f"{name} cannot be {value!r}", where=name, hints=hint)
        for name in {"disabled_passes", "extra_passes", "keep_float32"} & set(options):
            options[name] = (
                list(options[name]) if isinstance(options[name], Iterator) else options[name]
            )
        check_options(**options)
        limits = Limits(check_timeout(timeout), int(memory_limit) if memory_limit else None)
        return Settings(options, limits, None if tolerance is None else float(tolerance))

    def changed(self, **options: Any) -> Settings:
        return dataclasses.replace(self, options={**self.options, **options})

    def without(self, *names: str) -> Settings:
        kept = {name: value for name, value in self.options.items() if name not in names}
        return dataclasses.replace(self, options=kept)

    def without_precision(self) -> Settings:
        return self.without("precision", "keep_float32")

    def described(self) -> dict[str, Any]:
        """The options that were given, as plain data."""
        checked = check_options(**self.options)
        plain = {
            "target": str(self.options.get("target")),
            "keep_float32": list(checked.keep_float32),
            "disabled_passes": sorted(checked.disabled),
            "extra_passes": [str(extra.info.name) for extra in checked.extra_passes],
        }
        return {name: plain.get(name, value) for name, value in self.options.items()}
