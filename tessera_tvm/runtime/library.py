"""Loads a model's shared library, and mirrors the C structs through which it is called."""

import ctypes
import itertools
import os
import weakref
from collections.abc import Callable
from ctypes import c_char, c_int32, c_int64, c_void_p
from enum import IntEnum
from functools import cached_property

from tessera_tvm.base import affinity
from tessera_tvm.base.errors import ArtifactError
from tessera_tvm.base.shared_definitions import CONSTANTS, ERRORS
from tessera_tvm.runtime import collectives

DATA_DEPENDENT = CONSTANTS["data_dependent"]

_serial_numbers = itertools.count()
close_library = ctypes.CFUNCTYPE(c_int32, c_void_p)(("dlclose", ctypes.CDLL(None)))


class Cause(IntEnum):
    """Mirrors the FAILED_ constants of native/runtime.h and codegen/gpu/headers/types.h."""

    CHECK, ALLOCATION, ASSERTION, BOUNDS, DEADLINE, INTERRUPT, DRIVER = range(7)
    ALIGNMENT, RACE, BARRIER = range(7, 10)  # only the emulator detects these


class Failure(ctypes.Structure):
    """Mirrors `Failure` in native/runtime.h."""

    _fields_ = (
        ("site", c_int32),
        ("cause", c_int32),
        ("value", c_int64),
        ("bytes", c_int64),
        ("message", c_char * 512),
    )


class Arguments(ctypes.Structure):
    """Mirrors `Arguments` in native/call.c, which is the start of a native frame."""

    _fields_ = (
        *((name, c_void_p) for name in ("inputs", "outputs", "sizes", "dims", "weights")),
        *((name, c_void_p) for name in ("site_ns", "site_copy")),
        ("timeout_ns", c_int64),
        *((name, c_void_p) for name in ("lock", "interrupted", "unlock", "device")),
        ("failure", Failure),
    )


class Library:
    """A private copy of a model's library and its thread pool, which close when it is collected."""

    def __init__(self, image: bytes, threads: int) -> None:
        self._dll = open_library(image)
        try:
            self.open_frame = self._function("tessera_frame_open", c_void_p, c_int64)
            self.close_frame = self._function("tessera_frame_close", None, c_void_p)
            self.measure = self._function("tessera_frame_measure", c_int32, c_void_p)
            # A call may start the workers, which inherit its affinity.
            self.run = affinity.unpinned(self._function("tessera_frame_run", c_int32, c_void_p))
            open_pool = self._function("tessera_pool_open", c_int32, c_int32)
            close_pool = self._function("tessera_pool_close", None)
        except AttributeError as error:
            close_library(self._dll._handle)
            raise ERRORS["unloadable"](reason=error) from error
        collectives.connect(self._dll)
        finalize(self, _close, close_pool, self._dll._handle)
        if open_pool(threads):
            raise ArtifactError("out of memory for the thread pool", code="E_OOM")

    # The next two are looked up on demand, since old CPU artifacts lack them.
    @cached_property
    def wait_for_device(self) -> Callable[[int], int]:
        return self._function("tessera_frame_settle", c_int32, c_void_p)

    @cached_property
    def close_device(self) -> Callable[..., object]:
        return self._function("tessera_device_close", None, c_void_p)

    @cached_property
    def graph_launch(self) -> c_void_p:
        """The function of native/graph.c. A stored model that lacks it launches one by one."""
        return ctypes.cast(getattr(self._dll, "tessera_graph_launch", 0), c_void_p)

    def _function(self, name: str, result: type | None, *arguments: type) -> Callable[..., int]:
        function = self._dll[name]
        function.restype, function.argtypes = result, arguments
        return function


def finalize(owner: object, action: Callable[..., object], *arguments: object) -> None:
    """Runs `action` when `owner` is collected, but not at exit, when a daemon may still use it."""
    weakref.finalize(owner, action, *arguments).atexit = False


def _close(close_pool: Callable[[], object], handle: int) -> None:
    close_pool()
    close_library(handle)


def open_library(image: bytes) -> ctypes.CDLL:
    try:
        return _open(image)
    except OSError as error:
        raise ERRORS["unloadable"](reason=error) from error


def _open(image: bytes) -> ctypes.CDLL:
    try:
        return _open_from_memory(image)
    except (OSError, AttributeError):  # some sandboxes and Python builds have no memfd
        import tempfile

        with tempfile.NamedTemporaryFile(prefix="tessera-", suffix=".so") as file:
            file.write(image)
            file.flush()
            return ctypes.CDLL(file.name)


def _open_from_memory(image: bytes) -> ctypes.CDLL:
    with open(os.memfd_create("tessera-model"), "wb") as file:
        file.write(image)
        file.flush()
        # dlopen returns the old library for a path that it has seen, and descriptors are reused.
        # So each path is made unique, by encoding a serial number as redundant separators.
        unique = f"{next(_serial_numbers):b}".replace("0", "/").replace("1", "./")
        return ctypes.CDLL(f"/proc/self/fd/{unique}{file.fileno()}")
