"""Links generated objects with the native runtime into one self-contained shared library."""

import functools
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from tessera_tvm import runtime
from tessera_tvm.base import config
from tessera_tvm.base.errors import CompileError
from tessera_tvm.runtime.host import architecture, is_native

_RUNTIME_SOURCES = Path(runtime.__file__).parent / "native"
_COMPILE_FLAGS = ("-std=c11", "-O2", "-fPIC", "-fvisibility=hidden")
_LINK_FLAGS = (
    "-shared",
    "-Wl,-Bsymbolic",  # no symbol of ours binds to another library in the process, such as TVM's
    "-Wl,-z,defs",  # a missing function is a link error, rather than one at the first call
    "-Wl,-z,noexecstack",
)


def find_compiler(triple: str) -> tuple[str, ...]:
    """Returns the command of a C compiler that can link for the target `triple`."""
    chosen = config.c_compiler()
    if not is_native(triple):
        arch = architecture(triple)
        names = [f"{arch}-linux-gnu-gcc"]
        package = f"gcc-{arch.replace('_', '-')}-linux-gnu"
        hint = f"install a cross compiler: `apt install {package}` on Debian or Ubuntu"
    elif chosen:
        if path := shutil.which(chosen[0]):
            return (path, *chosen[1:])
        raise toolchain_error(
            f"the C compiler that CC names, {chosen[0]}, was not found",
            "set CC to an installed compiler such as gcc or clang, or unset it",
        )
    else:
        names = ["cc", "gcc", "clang"]
        hint = "install one (`apt install gcc` or `dnf install gcc`), or set CC to its path"
    for name in names:
        if path := shutil.which(name):
            return (path,)
    raise toolchain_error(
        f"linking a model for {triple} needs a C compiler, and none was found "
        f"(tried {', '.join(names)})",
        hint,
    )


def link(objects: Sequence[Path], triple: str) -> bytes:
    """Returns a shared library of `objects`, which define the entry points, and the runtime."""
    compiler = find_compiler(triple)
    with tempfile.TemporaryDirectory(prefix="tessera-") as folder:
        native = Path(folder, "runtime.o")
        native.write_bytes(_compiled_runtime(compiler))
        return _run_compiler(compiler, [*_LINK_FLAGS, *objects, native, "-lm", "-pthread"])


def prepare_runtime(triple: str) -> None:
    """Compiles the native runtime ahead of the first link, so that forked children inherit it."""
    _compiled_runtime(find_compiler(triple))


@functools.cache
def _compiled_runtime(compiler: tuple[str, ...]) -> bytes:
    return _run_compiler(
        compiler, [*_COMPILE_FLAGS, "-r", "-nostdlib", *sorted(_RUNTIME_SOURCES.glob("*.c"))]
    )


def _run_compiler(compiler: Sequence[str], arguments: Sequence[str | Path]) -> bytes:
    """Runs the C compiler, and returns the contents of its output file."""
    with tempfile.TemporaryDirectory(prefix="tessera-") as folder:
        output = Path(folder, "output")
        command = [*compiler, *arguments, "-o", output]
        try:
            result = subprocess.run(command, capture_output=True, text=True, errors="replace")
        except OSError as error:
            problem = str(error)
        else:
            if not result.returncode and output.exists():
                return output.read_bytes()
            problem = result.stderr.strip()[-2000:] or f"no output, status {result.returncode}"
    raise toolchain_error(
        f"{shlex.join(compiler)} could not build the model's library: {problem}",
        "check that it can build a C program: it needs the C library's headers (libc6-dev)",
    )


def toolchain_error(message: str, hint: str) -> CompileError:
    return CompileError(message, code="E_TOOLCHAIN", hints=hint)
