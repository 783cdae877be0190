"""Finding the C compiler, and the cores that may be used."""

import platform
import shutil

import pytest

from tessera_tvm.base import config
from tessera_tvm.codegen.link import find_compiler, link
from tessera_tvm.errors import CompileError

TRIPLE = f"{platform.machine()}-linux-gnu"


@pytest.mark.parametrize(
    ("variables", "triple", "message"),
    [
        ({"PATH": "", "CC": ""}, TRIPLE, "apt install gcc`"),
        ({"CC": "no-such-cc -O2"}, TRIPLE, "CC names, no-such-cc, was not found"),
        ({"PATH": ""}, "riscv64-linux-gnu", "apt install gcc-riscv64-linux-gnu"),
    ],
)
def test_a_missing_compiler_says_what_to_install(monkeypatch, variables, triple, message):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(CompileError, match=message) as caught:
        find_compiler(triple)
    assert caught.value.code == "E_TOOLCHAIN"


def test_a_broken_compiler_is_reported(monkeypatch, kernels, tmp_path):
    (tmp_path / "my cc").symlink_to(shutil.which("false"))
    monkeypatch.setenv("CC", str(tmp_path / "my cc"))
    with pytest.raises(CompileError, match="my cc' could not build"):
        link([kernels], TRIPLE)


def test_a_missing_function_fails_the_link():
    with pytest.raises(CompileError, match="tessera_main"):
        link([], TRIPLE)


def test_quotas_come_from_both_cgroup_versions_and_from_ancestors(tmp_path):
    files = {
        "membership": "0::/pod/box\n3:cpu,cpuacct:/job\n2:memory:/job\n",
        "pod/box/cpu.max": "max 100000\n",
        "pod/cpu.max": "150000 100000\n",
        "cpu/job/cpu.cfs_quota_us": "300000\n",
        "cpu/job/cpu.cfs_period_us": "100000\n",
        "cpu/cpu.cfs_quota_us": "-1\n",
        "cpu/cpu.cfs_period_us": "100000\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(config.cpu_quotas(tmp_path / "membership", tmp_path)) == [1.5, 3.0]
