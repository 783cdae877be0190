"""What "cuda" and "rocm" mean, on machines with made-up drivers."""

import ctypes
import subprocess

import pytest
from cuda.bindings.driver import CUdevice_attribute

from tessera_tvm import numerics
from tessera_tvm.base.target import cuda_probe, local_gpu, resolve
from tessera_tvm.compiler.options import check_options
from tessera_tvm.errors import OptionError

DRIVER = """
#include <stdlib.h>
static const int gpus[][4] = {{8, 6, 68, 101376}, {9, 0, 114, 232448}, {13, 0, 200, 90000}};
static int first = -1;
int cuInit(unsigned flags) {
  const char* visible = getenv("CUDA_VISIBLE_DEVICES");
  first = visible ? atoi(visible) : 0;
  return 0;
}
int cuDeviceGet(int* device, int n) { return first < 0 ? 3 : (*device = first + n) > 2 ? 101 : 0; }
int cuDeviceGetAttribute(int* value, int n, int device) {
  *value = gpus[device][n == 75 ? 0 : n == 76 ? 1 : n == 16 ? 2 : 3];
  return 0;
}
"""


def facts(name):
    target = resolve(name, 1)
    return target.arch, target.sms, target.shared_bytes


@pytest.fixture
def driver(tmp_path, monkeypatch):
    path = str(tmp_path / "libcuda.so")
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", path], input=DRIVER, text=True)
    monkeypatch.setattr(local_gpu, "_CUDA_DRIVER", path)
    yield ctypes.CDLL(path)
    local_gpu._probed.cache_clear()


def test_cuda_is_the_first_visible_gpu(driver, monkeypatch):
    for visible, expected in [
        ("0", ("sm_86", 68, 101376)),
        ("1", ("sm_90", 114, 232448)),
        ("2", ("sm_121", 200, 90000)),  # it is not listed, and gets PTX
        ("-1", ("sm_80", 108, 99 << 10)),
    ]:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        assert facts("cuda") == expected
    assert not cuda_probe.attributes(driver, 0)  # this process may still fork


def test_a_process_that_has_started_cuda_keeps_its_gpu(driver, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    driver.cuInit(0)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert facts("cuda")[0] == "sm_90"


def test_the_attributes_are_cudas():
    names = [CUdevice_attribute(n).name.partition("ATTRIBUTE_")[2] for n in cuda_probe.ATTRIBUTES]
    assert names == [
        "COMPUTE_CAPABILITY_MAJOR",
        "COMPUTE_CAPABILITY_MINOR",
        "MULTIPROCESSOR_COUNT",
        "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN",
    ]


def test_an_unlisted_name_gets_older_ptx_and_portable_shared_memory():
    assert facts("cuda:sm_110")[::2] == ("sm_103", 99 << 10)
    assert facts("cuda:sm_90a") == facts("cuda:sm_90") == ("sm_90", 132, 227 << 10)
    for name in ("cuda:sm_70", "cuda:sm_", "cuda:hopper", "rocm:gfx1100"):
        with pytest.raises(OptionError, match="no back end"):
            resolve(name, 1)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, ("gfx90a", 110)),
        ({"HIP_VISIBLE_DEVICES": "1"}, ("gfx942", 228)),
        ({"ROCR_VISIBLE_DEVICES": "1,0", "CUDA_VISIBLE_DEVICES": "1"}, ("gfx90a", 110)),
        ({"ROCR_VISIBLE_DEVICES": "GPU-000000000000000a"}, ("gfx942", 228)),
        ({"HIP_VISIBLE_DEVICES": "-1"}, ("gfx942", 304)),
    ],
)
def test_rocm_is_the_first_visible_gpu(variables, expected, tmp_path, monkeypatch):
    for node, version, simds in (0, 0, 0), (2, 90010, 440), (10, 90402, 912):
        (tmp_path / str(node)).mkdir()
        (tmp_path / str(node) / "properties").write_text(
            f"simd_count {simds}\nsimd_per_cu 4\nlds_size_in_kb 64\n"
            f"gfx_target_version {version}\nunique_id {node}\n"
        )
    monkeypatch.setattr(local_gpu, "_AMD_NODES", tmp_path)
    for vendor in ("ROCR", "HIP", "CUDA"):
        monkeypatch.setenv(name := f"{vendor}_VISIBLE_DEVICES", variables.get(name, ""))
    assert facts("rocm") == (*expected, 64 << 10)


def test_deterministic_plans_do_not_depend_on_the_card(driver, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    with numerics.profile("deterministic"):
        assert check_options("cuda").target == check_options("cuda:sm_90").target
