"""100,000 calls from four threads, and 200 loads, in Python and in C++."""

import subprocess
from pathlib import Path

import pytest


@pytest.mark.parametrize("case", ["calls", "loads"])
@pytest.mark.extended
def test_python_stays_right_and_leaks_nothing(bare_python, samples, case):
    command = [*bare_python, Path(__file__).with_name("endurance.py"), case, samples[3]]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize("case", ["calls", "loads"])
def test_cpp_stays_right_and_leaks_nothing(programs, samples, case):
    exact = "GLIBC_TUNABLES=glibc.malloc.tcache_count=0"  # or freed blocks count as used
    command = ["env", exact, programs / "embedded", case, samples[1]]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert (result.returncode, result.stderr) == (0, "")
