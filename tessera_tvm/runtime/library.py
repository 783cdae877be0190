"""A model's shared library, loaded into this process, and the layouts that it shares with us."""

from __future__ import annotations

import ctypes
import itertools
import os
import tempfile
import weakref
from collections.abc import Callable
from ctypes import c_char, c_int32, c_int64, c_void_p
from functools import cached_property
from typing import Any

from tessera_tvm.base import affinity
from tessera_tvm.base.errors import ArtifactError
from tessera_tvm.runtime import collectives

(
    FAILED_CHECK,
    FAILED_ALLOCATION,
    FAILED_ASSERTION,
    FAILED_BOUNDS,
    FAILED_DEADLINE,
    FAILED_INTERRUPT,
    FAILED_DRIVER,
    FAILED_ALIGNMENT,
    FAILED_RACE,
    FAILED_BARRIER,
) = range(10)

DATA_DEPENDENT = -(1 << 62)  # in place of a dimension of an output

_serial_numbers = itertools.count()
close_library = ctypes.CFUNCTYPE(c_int32, c_void_p)(("dlclose", ctypes.CDLL(None)))


class Failure(ctypes.Structure):
    """`Failure` in native/runtime.h."""

    _fields_ = (
        ("site", c_int32),
        ("cause", c_int32),
        ("value", c_int64),
        ("bytes", c_int64),
        ("message", c_char * 512),
    )


class Arguments(ctypes.Structure):
    """`Arguments` in native/call.c, which is how a native frame starts."""

    _fields_ = (
        ("inputs", c_void_p),
        ("outputs", c_void_p),
        ("sizes", c_void_p),
        ("dims", c_void_p),
        ("weights", c_void_p),
        ("site_ns", c_void_p),
        ("site_copy", c_void_p),
        ("timeout_ns", c_int64),
        ("lock", c_void_p),
        ("interrupted", c_void_p),
        ("unlock", c_void_p),
        ("device", c_void_p),
        ("failure", Failure),
    )


class Library:
    """A private copy of the library, with its own thread pool. Both go when this object does."""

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
            raise _unloadable(error) from error
        collectives.connect(self._dll)
        release(self, _close, close_pool, self._dll._handle)
        if open_pool(threads):
            raise ArtifactError("out of memory for the thread pool", code="E_OOM")

    @cached_property
    def settle(self) -> Any:
        return self._function("tessera_frame_settle", c_int32, c_void_p)

    @cached_property
    def close_device(self) -> Any:
        return self._function("tessera_device_close", None, c_void_p)

    def _function(self, name: str, result: Any, *arguments: Any) -> Any:
        function = self._dll[name]
        function.restype, function.argtypes = result, arguments
        return function


def release(owner: object, action: Callable[..., None], *arguments: Any) -> None:
    """Run `action` when `owner` is collected, but not at exit: a daemon thread may be using it."""
    weakref.finalize(owner, action, *arguments).atexit = False


def _close(close_pool: Callable[[], None], handle: int) -> None:
    close_pool()
    close_library(handle)


def _unloadable(error: Exception) -> ArtifactError:
    return ArtifactError(
        f"cannot load the model's code: {error}",
        hints="if it was compiled on a system with a newer C library, compile it here",
    )


def open_library(image: bytes) -> ctypes.CDLL:
    try:
        return _open(image)
    except OSError as error:
        raise _unloadable(error) from error


def _open(image: bytes) -> ctypes.CDLL:
    try:
        return _open_from_memory(image)
    except (OSError, AttributeError):  # some sandboxes and Python builds have no memfd
        with tempfile.NamedTemporaryFile(prefix="tessera-", suffix=".so") as file:
            file.write(image)
            file.flush()
            return ctypes.CDLL(file.name)


def _open_from_memory(image: bytes) -> ctypes.CDLL:
    with open(os.memfd_create("tessera-model"), "wb") as file:
        file.write(image)
        file.flush()
        # Given a path that it has seen, dlopen returns the old library, and descriptors are
        # reused. So spell each path differently, with a serial number in harmless separators.
        unique = f"{next(_serial_numbers):b}".replace("0", "/").replace("1", "./")
        return ctypes.CDLL(f"/proc/self/fd/{unique}{file.fileno()}")
