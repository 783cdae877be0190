"""The kernels for 8-bit and 4-bit weights, against exact results and against each other."""

import dataclasses

import pytest
import torch
import tvm
from torch.nn import functional as F

import tessera_tvm as tessera
from tessera_tvm.base.target import resolve
from tests.family_kit import assert_plans_match_reference
from tests.marks import with_slow
from tests.schedules.qemu_kit import run_on_arm
from tests.schedules.quantized_kit import Gated, Quantized, dequantized

ANY_ROWS = ({0: torch.export.Dim("rows", min=0)},)
# These cover each height of a tile, and one or several strips, blocks and ranges of panels.
ROWS = 0, 1, 2, 3, 4, 5, 6, 8, 9, 17, 41, 203


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


class Each(torch.nn.ModuleList):
    def forward(self, x):
        return [layer(x) for layer in self]


def both_widths(k, n):
    return Each(Quantized(k, n, bits) for bits in (8, 4))


def target_for(name, threads=2):
    """Returns this machine, or an x86 target without some instructions that this machine runs."""
    if name == "native":
        return resolve("cpu", threads)
    if name == "vectors":
        host = resolve("cpu", threads)
        kept = tuple(x for x in host.features if not x.startswith("amx"))
        return dataclasses.replace(host, features=kept)
    avx2 = resolve("cpu:x86-64-v3", threads)
    changes = {"avx2": {}, "sse": {"vector_bytes": 16}, "portable": {"features": ()}}
    return dataclasses.replace(avx2, **changes[name])


def matmul_kernels(model):
    return str(model.inspect("schedule")).count("packed_quantized_matmul(")


def assert_within_rounding(layers, x, results):
    for layer, result in zip(layers, results, strict=True):
        exact = x.double() @ dequantized(*layer.buffers()).double()
        assert ((result - exact).abs() <= layer.error_bound(x) + 1e-6 * exact.abs()).all()


@pytest.mark.parametrize(
    "name",
    with_slow(["native", "avx2", "vectors", "sse", "portable"], "vectors", "sse", "portable"),
)
def test_a_row_is_right_and_the_same_among_any_others(name):
    layers, x = both_widths(150, 331), torch.randn(max(ROWS), 150)
    x *= torch.logspace(-25, 30, len(x))[torch.randperm(len(x)), None]
    x[::3, 7] *= 5000  # an outlier, as language models have
    x[4] = 0
    model = tessera.compile(layers, (x,), dynamic_shapes=ANY_ROWS, target=target_for(name))
    assert matmul_kernels(model) == 2
    whole = model(x)
    assert_within_rounding(layers, x, whole)
    for rows in ROWS:
        for part, result in zip(model(x[len(x) - rows :]), whole, strict=True):
            assert torch.equal(part, result[len(x) - rows :])

    x[[0, 1, 2], [0, 77, 149]] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    for rows in (1, 2, 3, 20):
        for part, result in zip(model(x[:rows]), whole, strict=True):
            assert not part[:3].isfinite().any()
            assert torch.equal(part[3:], result[3:rows])


@pytest.mark.parametrize("name", with_slow(["native", "avx2"], extended=["native", "avx2"]))
def test_the_largest_sums_do_not_overflow(name):
    layers, k = both_widths(1 << 16, 3), 1 << 16
    layers[0].values[:] = torch.tensor([-128, 127, 0])
    layers[1].values[:] = torch.tensor([0, 15, 15])
    layers[1].steps[:], layers[1].offsets[:] = torch.tensor([17, 17, 0]), -128
    x = torch.ones(7, k) * torch.tensor([1, -1, 1e30, -0.3, 1e-20, 0, 0])[:, None]
    x[5, :480], x[6, :480] = 1, -1  # the most elements that keep all their 16 bits
    model = tessera.compile(layers, (x,), dynamic_shapes=ANY_ROWS, target=target_for(name))
    for rows in (x, x[:2], x[5:]):
        assert_within_rounding(layers, rows, model(rows))


@pytest.mark.slow
def test_a_longer_row_keeps_float32_activations():
    layer, x = Quantized((1 << 16) + 1, 3, 4), torch.randn(2, (1 << 16) + 1)
    model = tessera.compile(layer, (x,))
    assert "quantized_matmul" not in model.inspect("schedule")
    torch.testing.assert_close(model(x), layer(x), rtol=1e-4, atol=1e-4)


class Tied(Quantized):
    def forward(self, indices):
        rows = self.take(indices)
        return rows, super().forward(rows)


@pytest.mark.parametrize("bits", with_slow([4, 8], extended=[8]))
def test_a_tied_table_is_stored_once(bits):
    table, indices = Tied(250, 1001, bits), torch.tensor([[0, 1000, 17], [16, 15, 999]])
    model = tessera.compile(table, (indices,))
    rows, logits = model(indices)
    assert torch.equal(rows, table.take(indices))
    assert_within_rounding([table], rows, [logits])
    assert model._artifact.weights.nbytes < 1.1 * 256 * 1008 * (1 if bits == 8 else 4.5 / 8)


@pytest.mark.parametrize(
    "options",
    [
        {"disabled_passes": ["quantized_matmul_kernel"]},
        pytest.param({"opt_level": 0}, marks=pytest.mark.slow),
    ],
)
def test_some_options_keep_float32_activations(options):
    table, indices = Tied(70, 37, 4), torch.tensor([0, 36, 17])
    model = tessera.compile(table, (indices,), **options)
    assert "packed_quantized_matmul" not in model.inspect("schedule")
    torch.testing.assert_close(model(indices), table(indices), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(
    ("activation", "bits", "name"),
    [
        (F.silu, 8, "native"),
        pytest.param(F.gelu, 4, "avx2", marks=pytest.mark.extended),
        pytest.param(torch.sigmoid, 4, "native", marks=pytest.mark.slow),
        pytest.param(torch.nn.GELU("tanh"), 8, "sse", marks=pytest.mark.slow),
    ],
)
def test_a_gated_unit_is_one_kernel(activation, bits, name):
    unit, x = Gated(activation, (bits, bits)), torch.randn(41, 70)
    program = tessera.import_model(unit, (x,), dynamic_shapes=ANY_ROWS)
    fused = tessera.compile(program, target=target_for(name))
    apart = tessera.compile(
        program, target=target_for(name), disabled_passes=["fuse_quantized_gate"]
    )
    assert (matmul_kernels(fused), matmul_kernels(apart)) == (1, 2)
    for rows in (1, 2, 5, 41):
        torch.testing.assert_close(fused(x[:rows]), apart(x[:rows]), rtol=1e-6, atol=1e-6)
    torch.testing.assert_close(fused(x), unit(x), rtol=1e-3, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("change", [{"bits": (8, 4)}, {"n": 200}, {"leaks": True}])
def test_other_gated_units_stay_apart(change):
    unit, x = Gated(F.silu, **change), torch.randn(3, 70)
    model = tessera.compile(unit, (x,))
    assert matmul_kernels(model) == 2
    torch.testing.assert_close(model(x), unit(x), rtol=1e-3, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(("bits", "rows"), [(8, 37), (4, 37), (4, 2)])
def test_every_plan_matches_the_reference(bits, rows):
    layer, x = Quantized(150, 331, bits), torch.randn(rows, 150)
    assert_plans_match_reference("quantized_matmul", layer, x, tolerance=5e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "shape", [(1, 16, 1), (1, 64, 16), (3, 1, 5), (5, 129, 4000), (2, 9, 64, 48)]
)
def test_static_shapes_stay_in_bounds(shape, monkeypatch):
    monkeypatch.setenv("TESSERA_KERNEL_ASSERT", "1")
    layers, x = both_widths(*shape[-2:]), torch.randn(shape[:-1])
    assert_within_rounding(layers, x, tessera.compile(layers, (x,), threads=7)(x))


@pytest.mark.slow
def test_threads_do_not_change_the_bits():
    layers, x = both_widths(200, 1000), torch.randn(50, 200)
    one, many = (tessera.compile(layers, (x,), threads=n)(x) for n in (1, 13))
    assert all(map(torch.equal, one, many))


@pytest.mark.slow
def test_avx_vnni_without_avx512():
    if "avxvnni" not in resolve("cpu", 1).features:
        pytest.skip("this CPU has no AVX-VNNI")
    target = {"kind": "llvm", "mcpu": "x86-64-v3", "mattr": ["+avxvnni"]}
    layers, x = both_widths(150, 331), torch.randn(41, 150)
    model = tessera.compile(layers, (x,), dynamic_shapes=ANY_ROWS, target=tvm.target.Target(target))
    assert "dot=vpdpbusd, lanes=8" in model.inspect("schedule")
    for rows in (1, 2, 3, 41):
        assert_within_rounding(layers, x[:rows], model(x[:rows]))


class FewAndMany(Each):
    def forward(self, x):
        return [result for rows in (x[:1], x[:2], x) for result in Each.forward(self, rows)]


@pytest.mark.parametrize(
    ("cpu", "emulated", "instruction"),
    [
        pytest.param("neoverse-n1", "neoverse-n1", "sdot", marks=pytest.mark.slow),
        pytest.param("aarch64", "cortex-a53", "smull", marks=pytest.mark.slow),
    ],
)
def test_arm(tmp_path, cpu, emulated, instruction):
    layers, x = FewAndMany(both_widths(150, 75)), torch.randn(11, 150)
    results, assembly = run_on_arm(layers, (x,), tmp_path, cpu, emulated)
    assert instruction in assembly
    for number, rows in enumerate((1, 2, 11)):
        assert_within_rounding(layers, x[:rows], results[2 * number : 2 * number + 2])
