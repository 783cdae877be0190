"""Intel AMX. Its code is generated on any machine, and run there natively or in software."""

import pytest
import torch

import tessera_tvm as tessera
from tessera_tvm.base.target import resolve
from tests.marks import with_slow
from tests.schedules.amx_kit import emulated_amx
from tests.schedules.quantized_kit import Gated, Quantized

HOST = resolve("cpu", 2)
TARGET = HOST if HOST.has_amx else resolve("cpu:sapphirerapids", 2)
ROWS = ({0: torch.export.Dim("rows", min=0)},)


def compiled(layer, k, target=TARGET, **options):
    return tessera.compile(
        layer, (torch.ones(5, k),), dynamic_shapes=ROWS, target=target, **options
    )


def uses_amx(model):
    return "amx-tile" in model._artifact.machine.features


def runs_here(model, instruction, x):
    """Checks that a model uses an instruction, and that it is refused on a machine without AMX."""
    code = str(model.inspect("target"))
    assert uses_amx(model) and all(x in code for x in (instruction, "ldtilecfg", "tilerelease"))
    if not HOST.has_amx:
        with pytest.raises(tessera.errors.ArtifactError, match="compiled for"):
            model(x)
    return HOST.has_amx


@pytest.mark.parametrize("bits", with_slow([8, 4], 4, extended=[8]))
def test_quantized_weights_give_the_bits_of_the_vector_kernel(bits):
    torch.manual_seed(bits)
    layer, x = Quantized(200, 300, bits), torch.randn(300, 200) * torch.randn(300, 1).exp()
    model = compiled(layer, 200)
    if runs_here(model, "tdpbsud", x):
        check_rows(model, layer, x)


def check_rows(model, layer, x):
    single_rows = torch.cat([model(row) for row in x.split(1)])
    assert ((single_rows - layer(x)).abs() <= layer.error_bound(x)).all()
    for rows in (*range(36), 127, 129, 300):
        assert torch.equal(model(x[:rows]), single_rows[:rows])


@pytest.mark.parametrize("bits", with_slow([8, 4], 8, extended=[4]))
def test_in_software(bits):
    torch.manual_seed(bits)
    layer, x = Quantized(200, 300, bits), torch.randn(300, 200) * torch.randn(300, 1).exp()
    with emulated_amx() as target:
        model = compiled(layer, 200, target)
    assert "amx=True" in model.inspect("schedule")
    check_rows(model, layer, x)


@pytest.mark.slow
@pytest.mark.parametrize("bits", [8, 4])
def test_a_gated_unit_in_software_stays_in_bounds(bits, monkeypatch):
    monkeypatch.setenv("TESSERA_KERNEL_ASSERT", "1")
    unit, x = Gated(torch.nn.functional.silu, (bits, bits)), torch.randn(41, 70)
    with emulated_amx() as target:
        model = compiled(unit, 70, target)
    assert "amx=True" in model.inspect("schedule") and "gate='silu'" in model.inspect("schedule")
    for rows in (1, 7, 9, 41):
        torch.testing.assert_close(model(x[:rows]), unit(x[:rows]), rtol=1e-3, atol=1e-3)
