"""Each dot-product micro-kernel is chosen for its CPU, and gives the exact sums."""

import dataclasses

import numpy as np
import onnx
import pytest
import torch
from torch.nn import functional as F

import tessera_tvm as tessera
from tessera_tvm.base.target import resolve
from tests.schedules.qemu_kit import run_on_arm

INTEGER_GEMMS = """
<ir_version: 10, opset_import: ["": 21]>
gemms (uint8[13,67] a, uint8[1,67] row, uint8[1,5,6,7] image)
    => (int32[13,37] b, int32[1,37] c, int32[1,19,6,7] d) {
    b = MatMulInteger(a, matrix)
    c = MatMulInteger(row, matrix)
    d = ConvInteger<pads=[1,1,1,1]>(image, filters)
}"""


def integer_case(low, high):
    """Returns a model with weights from `low` to `high`, its inputs, and the exact results."""
    torch.manual_seed(0)
    inputs = [torch.randint(256, shape) for shape in ((13, 67), (1, 67), (1, 5, 6, 7))]
    matrix, filters = (torch.randint(low, high + 1, shape) for shape in ((67, 37), (19, 5, 3, 3)))
    inputs[0][0], matrix[:, 0], matrix[:, 1] = 255, low, high  # the sums that could saturate
    model = onnx.parser.parse_model(INTEGER_GEMMS)
    for name, values in (("matrix", matrix), ("filters", filters)):
        stored = onnx.numpy_helper.from_array(values.numpy().astype(np.int8), name)
        model.graph.initializer.append(stored)
    results = inputs[0] @ matrix, inputs[1] @ matrix, F.conv2d(inputs[2], filters, padding=1)
    return model, tuple(x.byte() for x in inputs), [x.int() for x in results]


@pytest.mark.parametrize(
    ("features", "low", "high", "name"),
    [
        (("avx2",), -64, 64, "pmaddubsw"),
        (("avx2",), -65, 64, "pmaddwd"),
        (("avx2",), -128, 127, "pmaddwd"),
        ((), -128, 127, "int16_pairs"),
    ],
)
def test_x86_without_vnni_gives_exact_sums(features, low, high, name):
    model, inputs, expected = integer_case(low, high)
    target = dataclasses.replace(resolve("cpu:x86-64-v3", 2), features=features)
    compiled = tessera.compile(model, target=target)
    assert f"dot={name}," in compiled.inspect("schedule")
    torch.testing.assert_close(list(compiled(*inputs)), expected)


@pytest.mark.parametrize(
    ("cpu", "emulated", "instruction"),
    [
        ("neoverse-v1", "max", "usmmla"),
        ("neoverse-n1", "neoverse-n1", "sdot"),
        pytest.param("aarch64", "cortex-a53", "smull", marks=pytest.mark.extended),
    ],
)
def test_arm_gives_exact_sums(tmp_path, cpu, emulated, instruction):
    model, inputs, expected = integer_case(-128, 127)
    results, assembly = run_on_arm(model, inputs, tmp_path, cpu, emulated)
    assert instruction in assembly
    torch.testing.assert_close(results, expected)


def float_gemms(a, b, image, filters, heads):
    attended = F.scaled_dot_product_attention(*heads.bfloat16())
    return a @ b, a[:2] @ b, F.conv2d(image, filters, padding=1), attended.float()


def float_inputs():
    torch.manual_seed(0)
    shapes = (13, 67), (67, 37), (1, 5, 6, 7), (19, 5, 3, 3), (3, 1, 2, 21, 16)
    return tuple(torch.randn(shape).bfloat16().float() for shape in shapes)


@pytest.mark.extended
def test_arm_multiplies_bfloat16(tmp_path):
    inputs = float_inputs()
    results, assembly = run_on_arm(float_gemms, inputs, tmp_path, "neoverse-v1", precision="bf16")
    assert "\tbfmmla\t" in assembly and "\tbfdot\t" in assembly
    *gemms, attended = float_gemms(*inputs)
    torch.testing.assert_close(results[:3], gemms, rtol=1e-5, atol=2e-5)
    torch.testing.assert_close(results[3], attended, rtol=2e-2, atol=1e-2)


@pytest.mark.parametrize(
    ("cpu", "high", "instruction"),
    [
        ("znver4", 127, "vpdpbusd"),
        ("alderlake", 127, "vpdpbusd"),
        ("skylake-avx512", 127, "vpmaddwd"),
        ("skylake-avx512", 63, "vpmaddubsw"),
        ("nehalem", 63, "pmaddubsw"),
    ],
)
def test_other_x86_cpus_get_their_instructions(cpu, high, instruction):
    program = tessera.import_model(integer_case(-high, high)[0])
    assert f"\t{instruction}\t" in program.lower("target", target=f"cpu:{cpu}")


def test_avx512_multiplies_bfloat16():
    program = tessera.import_model(torch.nn.Linear(67, 70), (torch.randn(13, 67),))
    assert "\tvdpbf16ps\t" in program.lower("target", target="cpu:znver4", precision="bf16")
