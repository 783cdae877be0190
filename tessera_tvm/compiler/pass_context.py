"""Reads the options that an enclosing `tvm.transform.PassContext` gives to a compilation."""

from collections.abc import Sequence

import tvm
from tvm.ir.transform import Pass, PassContext

from tessera_tvm.passes.pipeline import is_pass_name


def opt_level() -> int:
    """Returns the context's level. In TVM, 3 means every pass and not tuning, so it counts as 2."""
    return min(max(int(PassContext.current().opt_level), 0), 2)


def disabled_passes(extra_passes: Sequence[Pass]) -> list[str]:
    """Returns the names that the context disables, except those that may be the user's passes."""
    own = {str(extra.info.name) for extra in extra_passes}
    names = [str(name) for name in PassContext.current().disabled_pass if name not in own]
    if any(isinstance(extra, tvm.transform.Sequential) for extra in extra_passes):
        return list(filter(is_pass_name, names))  # TVM applies the rest inside a Sequential
    return names


def enabled(extra_passes: Sequence[Pass]) -> tuple[Pass, ...]:
    """Returns the user's passes, without those that the context disables."""
    disabled = set(map(str, PassContext.current().disabled_pass))
    return tuple(extra for extra in extra_passes if str(extra.info.name) not in disabled)


def without_tvm_names() -> PassContext:
    """Returns a copy of the context that disables only Tessera's passes, and none of TVM's."""
    current = PassContext.current()
    names = list(filter(is_pass_name, map(str, current.disabled_pass)))
    return PassContext(opt_level=int(current.opt_level), disabled_pass=names)
