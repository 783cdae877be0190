"""Links generated objects with the native runtime into one self-contained shared library.

This module does not import TVM, so that the runtime can be compiled while TVM loads.
"""

import contextlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path

from tessera_tvm import runtime
from tessera_tvm.base import affinity, config
from tessera_tvm.base.cache import cache_key
from tessera_tvm.base.errors import CompileError
from tessera_tvm.codegen.object_cache import cached_object
from tessera_tvm.runtime.host import architecture, is_native

_RUNTIME_SOURCES = Path(runtime.__file__).parent / "native"
_COMPILE_FLAGS = ("-std=c11", "-O2", "-fPIC", "-fvisibility=hidden")
_LINK_FLAGS = (
    "-shared",
    "-Wl,-Bsymbolic",  # no symbol of ours binds to another library in the process, such as TVM's
    "-Wl,-z,defs",  # a missing function is a link error, rather than one at the first call
    "-Wl,-z,noexecstack",
)

_runtimes: dict[tuple[str, ...], bytes] = {}  # the runtime's object file, by compiler
_runtime_lock = threading.Lock()  # held while a runtime is compiled


def _renew_lock() -> None:
    """Frees the lock in a forked child, which lacks the thread that may have held it."""
    global _runtime_lock
    _runtime_lock = threading.Lock()


os.register_at_fork(after_in_child=_renew_lock)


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


def prepare_runtime(triple: str = platform.machine()) -> None:
    """Starts to compile the native runtime in a thread, and returns at once.

    `link` waits for that thread. If it failed, `link` meets the same error and reports it.
    """

    def prepare(compiler: tuple[str, ...]) -> None:
        with contextlib.suppress(CompileError, OSError):
            _compiled_runtime(compiler)

    with contextlib.suppress(CompileError, RuntimeError):  # there may be no thread to spare
        compiler = find_compiler(triple)
        if compiler not in _runtimes and not _runtime_lock.locked():
            work = affinity.unpinned(prepare)
            threading.Thread(target=work, args=(compiler,), name="tessera-runtime").start()


def compile_runtime(triple: str) -> None:
    """Compiles the native runtime ahead of the first link, so that forked children inherit it."""
    _compiled_runtime(find_compiler(triple))


def _compiled_runtime(compiler: tuple[str, ...]) -> bytes:
    def build() -> bytes:
        sources = sorted(_RUNTIME_SOURCES.glob("*.c"))
        return _run_compiler(compiler, [*_COMPILE_FLAGS, "-r", "-nostdlib", *sources])

    with _runtime_lock:
        if compiler not in _runtimes:
            _runtimes[compiler] = cached_object(_runtime_key(compiler), build)
        return _runtimes[compiler]


def _runtime_key(compiler: tuple[str, ...]) -> str:
    """Identifies a compiler by its command, and by each program in it, as in `ccache gcc`."""
    programs = [Path(path).resolve() for path in map(shutil.which, compiler) if path]
    versions = [(path, path.stat().st_size, path.stat().st_mtime_ns) for path in programs]
    return cache_key("native runtime", platform.machine(), compiler, versions)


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
