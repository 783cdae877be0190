"""The instruction sets that generated code may use, by LLVM's names, and which this CPU has.

The processor itself is asked. /proc/cpuinfo omits some sets, and under an emulator or Valgrind it
describes the real CPU. include/tessera_cpu.cpp has the same tables.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import platform
import tempfile
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np

# By CPUID's leaf, subleaf and register (0 is EAX), each set with its bit.
X86_SETS = {
    (1, 0, 2): "sse3:0 ssse3:9 fma:12 sse4.1:19 sse4.2:20 movbe:22 popcnt:23 avx:28 f16c:29",
    (7, 0, 1): "bmi:3 avx2:5 bmi2:8 avx512f:16 avx512dq:17 adx:19 avx512ifma:21 avx512cd:28"
    " avx512bw:30 avx512vl:31",
    (7, 0, 2): "avx512vbmi:1 avx512vbmi2:6 gfni:8 avx512vnni:11 avx512bitalg:12 avx512vpopcntdq:14",
    (7, 0, 3): "avx512fp16:23",
    (7, 1, 0): "avxvnni:4 avx512bf16:5 avxifma:23",
    (7, 1, 3): "avxvnniint8:4 avxneconvert:5 avxvnniint16:10 egpr:21",
    (0x24, 0, 1): "avx10.2:1",
    (0x80000001, 0, 2): "lzcnt:5 sse4a:6 xop:11 fma4:16 tbm:21",
}
# By entry of the auxiliary vector: AT_HWCAP and AT_HWCAP2.
ARM_SETS = {
    16: "neon:1 fullfp16:10 rdm:12 complxnum:14 sha3:17 dotprod:20 sve:22 fp16fml:23",
    26: "sve2:1 i8mm:13 bf16:14 cssc:34 sve2p1:36 mops:43",
}

# void cpuid(uint32_t leaf, uint32_t subleaf, uint32_t registers[4])
_CPUID = bytes.fromhex(
    "53 4989d0 89f8 89f1"  # push rbx; mov r8, rdx; mov eax, edi; mov ecx, esi
    "0fa2"  # cpuid
    "418900 41895804 41894808 4189500c"  # store eax, ebx, ecx and edx at r8
    "5b c3"  # pop rbx; ret
)
_XGETBV = bytes.fromhex("31c9 0f01d0 c3")  # xor ecx, ecx; xgetbv; ret
_HAS_XGETBV = 1 << 27


def _bits(row: str) -> dict[str, int]:
    return {name: int(bit) for name, bit in (entry.split(":") for entry in row.split())}


INSTRUCTION_SETS = tuple(x for row in (*X86_SETS.values(), *ARM_SETS.values()) for x in _bits(row))


def present() -> frozenset[str]:
    """The sets that this process can use. It raises OSError if no code can be loaded."""
    if platform.machine() == "x86_64":
        return frozenset(_ask_x86())
    getauxval = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", ctypes.CDLL(None)))
    rows = ARM_SETS.items() if platform.machine() == "aarch64" else ()
    return frozenset(name for entry, row in rows for name in _set_in(getauxval(entry), row))


def _set_in(word: int, row: str) -> Iterator[str]:
    return (name for name, bit in _bits(row).items() if word >> bit & 1)


def _ask_x86() -> list[str]:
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

        saved = ctypes.CFUNCTYPE(word)(start + len(_CPUID))() if cpuid(1)[2] & _HAS_XGETBV else 0
        return [
            name
            for (leaf, subleaf, register), row in X86_SETS.items()
            if leaf <= cpuid(leaf & 0x80000000)[0]
            for name in _set_in(cpuid(leaf, subleaf)[register], row)
            if not _registers_of(name) & ~saved
        ]


def _registers_of(name: str) -> int:
    """The bits of XCR0 by which the system says that it saves the registers that a set uses."""
    if name.startswith(("avx512", "avx10")):
        return 0xE6
    if name.startswith(("avx", "fma", "f16c", "xop")):
        return 0x6
    return 1 << 19 if name == "egpr" else 0


def _scratch_file() -> BinaryIO:
    try:
        return open(os.memfd_create("tessera-cpuid"), "w+b")
    except (OSError, AttributeError):  # some sandboxes and Python builds have no memfd
        return tempfile.TemporaryFile()
