"""The scripts that contributors rely on must be able to fail."""

import pytest

from benchmarks import report
from tessera_tvm.errors import CompileError
from tests import system_tools
from tools import compare_kernels

ASSEMBLY = """; LLVM IR
; Assembly
.LCPI0_0:
\t.long\t0x3f800000
\t.globl\tkernel_add
kernel_add:  # @kernel_add
\tvaddps\t.LCPI0_0(%rip), %ymm0, %ymm0
.LBB0_1:
\tjne\t.LBB0_1
.Lfunc_end0:
kernel_exp:
\tcallq\texpf@PLT
.Lfunc_end1:
"""
PTX = """// PTX
.visible .entry kernel_add(
\t.param .u64 kernel_add_param_0,
\t.param .u64 kernel_add_param_1
)
{
\tld.param.u64 \t%rd1, [kernel_add_param_0];
\tadd.f32 \t%f1, %f2, %f3;
}
"""


@pytest.mark.parametrize(
    ("listing", "old", "new", "differs"),
    [
        (ASSEMBLY, "kernel_add", "kernel_sum", False),
        (ASSEMBLY, ".LBB0_1", ".LBB7_3", False),
        (ASSEMBLY, "vaddps", "vmulps", True),
        (ASSEMBLY, "0x3f800000", "0x40000000", True),
        (ASSEMBLY, "expf", "logf", True),
        (ASSEMBLY, "jne\t.LBB0_1", "jne\tkernel_add", True),
        (ASSEMBLY, "kernel_exp:\n\tcallq\texpf@PLT\n.Lfunc_end1:", "", True),
        (PTX, "kernel_add", "kernel_sum", False),
        (PTX, "[kernel_add_param_0]", "[kernel_add_param_1]", True),
        (PTX, "%f3", "%f2", True),
    ],
    ids=lambda value: str(value)[:12],
)
def test_kernels_are_compared_without_their_names(listing, old, new, differs):
    assert old in listing
    assert bool(compare_kernels.differences(listing, listing.replace(old, new))) == differs


def test_the_report_replaces_its_own_blocks_and_no_other_text():
    page = report.PAGE.read_text()
    names = list(report.SECTIONS)
    written = report.with_blocks(page, {name: rf"\1 {name}" for name in names})
    assert all(f"<!-- report: {name} -->\n\n\\1 {name}\n\n<!-- end" in written for name in names)
    emptied = dict.fromkeys(names, "")
    assert report.with_blocks(written, emptied) == report.with_blocks(page, emptied)


@pytest.mark.parametrize("is_present", [True, False])
def test_a_toolchain_error_skips_only_if_the_tool_is_missing(monkeypatch, is_present):
    tool = system_tools.Tool("fortran-compiler", lambda: is_present, "needs Fortran")
    monkeypatch.setitem(system_tools.TOOLS, f"fortran {is_present}", tool)
    check = system_tools.skip_if_caused_by_missing_tool
    reason = None
    try:
        check(CompileError("it needs Fortran", code="E_TOOLCHAIN"))
    except pytest.skip.Exception as skip:
        reason = skip.msg
    assert reason == (None if is_present else "needs fortran False: apt install fortran-compiler")
