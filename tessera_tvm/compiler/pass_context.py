"""The options that an enclosing `tvm.transform.PassContext` gives to a compilation."""

from __future__ import annotations

from collections.abc import Sequence

import tvm
from tvm.ir.transform import Pass, PassContext

from tessera_tvm.passes.pipeline import is_pass_name


def opt_level() -> int:
    """Under TVM, level 3 asks for every pass and not for a search, so it counts as 2."""
    return min(max(int(PassContext.current().opt_level), 0), 2)


def disabled_passes(extra_passes: Sequence[Pass]) -> list[str]:
    """The context's disabled names, less those that may belong to the user's own passes."""
    own = {str(extra.info.name) for extra in extra_passes}
    names = [str(name) for name in PassContext.current().disabled_pass if name not in own]
    if any(isinstance(extra, tvm.transform.Sequential) for extra in extra_passes):
        return list(filter(is_pass_name, names))  # TVM applies the rest inside a Sequential
    return names


def enabled(extra_passes: Sequence[Pass]) -> tuple[Pass, ...]:
    disabled = set(map(str, PassContext.current().disabled_pass))
    return tuple(extra for extra in extra_passes if str(extra.info.name) not in disabled)


def without_tvm_names() -> PassContext:
    """The context's options, for a pipeline in which TVM's own passes follow Tessera's."""
    current = PassContext.current()
    names = list(filter(is_pass_name, map(str, current.disabled_pass)))
    return PassContext(opt_level=int(current.opt_level), disabled_pass=names)
