"""Detects which of the instruction sets in include/tessera_tables.def this CPU has.

It asks the CPU itself, because /proc/cpuinfo omits some sets, and under an emulator or Valgrind
describes the real CPU instead of the emulated one.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import platform
from typing import BinaryIO

import numpy as np

from tessera_tvm.base.shared_definitions import TABLES

_X86, _ARM = TABLES["x86_features"], TABLES["arm_features"]

# Python cannot execute CPUID, so here is the machine code of:
# void cpuid(uint32_t leaf, uint32_t subleaf, uint32_t registers[4])
_CPUID = bytes.fromhex(
    "53 4989d0 89f8 89f1"  # push rbx; mov r8, rdx; mov eax, edi; mov ecx, esi
    "0fa2"  # cpuid
    "418900 41895804 41894808 4189500c"  # store eax, ebx, ecx and edx at r8
    "5b c3"  # pop rbx; ret
)
_XGETBV = bytes.fromhex("31c9 0f01d0 c3")  # xor ecx, ecx; xgetbv; ret
_HAS_XGETBV = 1 << 27


def _sets_in(word: int, sets: str) -> list[str]:
    """Returns the instruction sets whose bits are set in `word`. `sets` reads "name:bit ..."."""
    entries = (entry.split(":") for entry in sets.split())
    return [name for name, bit in entries if word >> int(bit) & 1]


# Every set that generated code may use, by LLVM's name. All the bits of -1 are set.
INSTRUCTION_SETS = tuple(name for *_, sets in (*_X86, *_ARM) for name in _sets_in(-1, sets))


def supported_sets() -> frozenset[str]:
    """Returns the sets that this process can use. Raises OSError if it may not load code."""
    if platform.machine() == "x86_64":
        return frozenset(_x86_sets())
    getauxval = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", ctypes.CDLL(None)))
    rows = _ARM if platform.machine() == "aarch64" else ()
    return frozenset(name for entry, sets in rows for name in _sets_in(getauxval(entry), sets))


def _x86_sets() -> list[str]:
    with _scratch_file() as file:
        file.write(_CPUID + _XGETBV)
        file.flush()
        pages = mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE, mmap.PROT_READ | mmap.PROT_EXEC)
    with pages:
        start, word = np.frombuffer(pages, np.uint8).ctypes.data, ctypes.c_uint32
        call = ctypes.CFUNCTYPE(None, word, word, ctypes.c_void_p)(start)

        def cpuid(leaf: int, subleaf: int = 0) -> list[int]:
            call(leaf, subleaf, registers := (word * 4)())
            return list(registers)

        xcr0 = ctypes.CFUNCTYPE(word)(start + len(_CPUID))() if cpuid(1)[2] & _HAS_XGETBV else 0
        return [
            name
            for leaf, subleaf, register, xcr0_bits, sets in _X86
            if leaf <= cpuid(leaf & 0x80000000)[0] and not xcr0_bits & ~xcr0
            for name in _sets_in(cpuid(leaf, subleaf)[register], sets)
        ]


def _scratch_file() -> BinaryIO:
    try:
        return open(os.memfd_create("tessera-cpuid"), "w+b")
    except (OSError, AttributeError):  # some sandboxes and Python builds have no memfd
        import tempfile

        return tempfile.TemporaryFile()
