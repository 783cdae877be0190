import re

import pytest
from tvm.relax import const
from tvm.relax import op as R

import tessera_tvm as tessera
from tessera_tvm.runtime.host import architecture, is_native
from tests.relax_kit import module_of, noise

X = noise(48, 64)


def layer():
    return module_of(lambda x: R.nn.gelu(R.matmul(x, const(noise(64, 192)))), X)


@pytest.mark.parametrize(
    ("target", "multiply_add", "accumulators"),
    [
        ("cpu:x86-64-v4", r"vfmadd231ps\s.*(%zmm\d+)$", 24),
        ("cpu:x86-64-v3", r"vfmadd231ps\s.*(%ymm\d+)$", 12),
        ("cpu:aarch64", r"fmla\s+(v\d+)\.4s", 24),
    ],
)
def test_the_tile_fills_the_targets_registers(target, multiply_add, accumulators):
    text = str(tessera.import_model(layer()).lower("target", target=target))
    assert len(set(re.findall(multiply_add, text, re.MULTILINE))) >= accumulators


def test_a_model_for_another_architecture_is_saved_and_refuses_to_run(tmp_path):
    other = "cpu:x86-64-v3" if is_native("aarch64-linux-gnu") else "cpu:aarch64"
    tessera.compile(layer(), target=other).save(tmp_path / "other.tessera")
    model = tessera.load(tmp_path / "other.tessera")
    with pytest.raises(
        tessera.errors.ArtifactError, match=architecture(model._artifact.machine.triple)
    ):
        model(X)
