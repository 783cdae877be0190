"""Attributes a failure of code generation to the kernel, and the user's line, that caused it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from tvm import ir

from tessera_tvm.base.errors import TesseraError
from tessera_tvm.ir.location import location
from tessera_tvm.passes.failure import internal_error

_Kernel = TypeVar("_Kernel")
_Result = TypeVar("_Result")
Origin = tuple[str, ir.Span | None]  # a kernel's name, and the span of its first call


@contextmanager
def attribute_errors_to(name: str, span: ir.Span | None) -> Iterator[None]:
    try:
        yield
    except TesseraError as error:
        error.place(location(span))
        error.place(f"kernel {name}")
        raise
    except Exception as error:
        what = f"code generation for {name}"
        raise internal_error(what, error, span, code="E_TARGET_CODEGEN") from error


def build_batch(
    build: Callable[[Sequence[_Kernel]], _Result],
    batch: Sequence[_Kernel],
    origin: Callable[[_Kernel], Origin],
) -> _Result:
    """Builds several kernels together. If that fails, each is built alone to find the culprit."""
    try:
        return build(batch)
    except Exception:
        for kernel in batch if len(batch) > 1 else ():
            build_batch(build, [kernel], origin)
        with attribute_errors_to(*origin(batch[0])):
            raise
