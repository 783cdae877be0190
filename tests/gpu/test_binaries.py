import re
import struct
import sys

import pytest

import tessera_tvm as tessera
from tessera_tvm.codegen.gpu import rocm
from tessera_tvm.errors import CompileError, OptionError
from tests.gpu import cases
from tests.gpu.kit import heavy, matmul, resources

EM_CUDA, EM_AMDGPU = 190, 224


def assembly_of(listing, kernel):
    text = re.split(r"^// (?:PTX|AMDGCN)$", str(listing), flags=re.MULTILINE)[1]
    return re.search(
        rf"(?:\.entry {kernel}\(|^{kernel}:).*?(?:^}}|\.Lfunc_end)", text, re.S | re.M
    )[0]


@pytest.mark.parametrize(
    ("target", "machine", "instruction"),
    [
        ("cuda:sm_80", EM_CUDA, "mma.sync.aligned.m16n8k16"),
        ("cuda:sm_90", EM_CUDA, "mma.sync.aligned.m16n8k16"),
        ("rocm:gfx90a", EM_AMDGPU, "v_mfma_f32_16x16x16"),
        ("rocm:gfx942", EM_AMDGPU, "v_mfma_f32_16x16x16"),
    ],
)
def test_float16_gemms_use_matrix_instructions_and_spill_nothing(target, machine, instruction):
    model = tessera.compile(heavy(), target=target)
    for binary in model._artifact.device.binaries:
        assert (binary[:4], struct.unpack_from("<H", binary, 18)[0]) == (b"\x7fELF", machine)
        assert machine != EM_AMDGPU or binary[8] == 3  # the ELF ABI of code object version 5
    listing = model.inspect("target")
    used = {k: v for k, v in resources(listing).items() if re.search("matmul|conv|attention", k)}
    tiled = [name for name, row in used.items() if row["shared_bytes"]]  # the rest add up splits
    assert len(tiled) == 3
    assert len(used) == 3 + len(re.findall(r"splits=(?!1\b)", str(model.inspect("schedule"))))
    assert ("fetched" in listing) == (machine == EM_AMDGPU)  # NVIDIA's copies skip the registers
    for name, row in used.items():
        assert (instruction in assembly_of(listing, name)) == (name in tiled)
        assert row["registers"] > 0
        assert row["spilled_bytes"] == row["stack_bytes"] == 0


@pytest.mark.parametrize("name", ["sorts_and_scans", "elementwise", "fallbacks", "matmuls-tf32"])
@pytest.mark.extended
def test_other_families_build(name):
    case = cases.make(name)
    program = tessera.import_model(case.module, case.calls[0])
    for target in ("cuda:sm_90", "rocm:gfx942"):
        used = resources(program.lower("target", target=target, **case.options))
        assert used and all(row["registers"] for row in used.values())


def test_float32_uses_matrix_instructions_only_as_tf32():
    program = tessera.import_model(matmul(dtype="float32")[0])
    assert "mma_" not in program.lower("tile", target="cuda:sm_90")
    assert "mma_m16n8k8_tf32" in program.lower("tile", target="cuda:sm_90", precision="tf32")
    assert "mma_" not in program.lower("tile", target="rocm:gfx90a")


@pytest.mark.parametrize(
    ("variable", "gone"),
    [("TESSERA_DISABLE_TENSORCORES", "mma_m16"), ("TESSERA_DISABLE_PIPELINE", "copy_async")],
)
def test_variables_disable_tensor_cores_and_pipelining(variable, gone, monkeypatch):
    module, x, expected = matmul()
    assert gone in tessera.import_model(module).lower("tile", target="cuda:sm_90")
    monkeypatch.setenv(variable, "1")
    model = tessera.compile(module, target="cuda:sm_90", emulate=True)
    assert gone not in model.inspect("tile")
    assert ("stages=1" in model.inspect("schedule")) == ("PIPELINE" in variable)
    assert model(x) == pytest.approx(expected, abs=0.05)


@pytest.mark.parametrize(
    ("target", "kinds"), [("cuda", {".cu", ".ptx", ".cubin"}), ("rocm", {".hip", ".s", ".hsaco"})]
)
def test_files_are_kept_and_assertions_compile(target, kinds, monkeypatch, tmp_path):
    monkeypatch.setenv("TESSERA_KEEP_PTX", "1")
    monkeypatch.setenv("TESSERA_KERNEL_ASSERT", "1")
    monkeypatch.setenv("TESSERA_DEBUG_DIR", str(tmp_path))
    tessera.compile(matmul()[0], target=target)
    assert kinds <= {path.suffix for path in tmp_path.glob("*/*")}


def test_a_missing_tool_chain_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    monkeypatch.setattr(rocm, "_OLDEST", 99)
    for target, advice in (("cuda", r"\[cuda\]"), ("rocm", "apt install")):
        with pytest.raises(CompileError, match=advice) as caught:
            tessera.compile(matmul()[0], target=target)
        assert caught.value.code == "E_TOOLCHAIN"


@pytest.mark.parametrize(
    "options", [{"target": "cuda:sm_35"}, {"emulate": True}, {"precision": "fp4"}]
)
def test_bad_gpu_options_are_refused(options):
    with pytest.raises(OptionError):
        tessera.compile(matmul()[0], **options)
