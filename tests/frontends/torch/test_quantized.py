"""Quantized PyTorch models, and views of a tensor's bytes."""

import copy

import pytest
import torch
import torch.ao.quantization.fx._decomposed
from torch import nn
from torch.ao import quantization

import tessera_tvm as tessera
from tests.frontends.torch.kit import check, noise
from tests.marks import with_slow

aten, ops = torch.ops.aten, torch.ops.quantized_decomposed
INT8 = -128, 127, torch.int8


def integers(*shape, low=-128, high=128, dtype=torch.int8):
    return torch.randint(low, high, shape, generator=torch.Generator().manual_seed(0)).to(dtype)


def integer_gemms(model):
    lines = str(model.inspect("schedule")).splitlines()
    return sum("int32[" in x and ("packed_matmul(" in x or "packed_conv(" in x) for x in lines)


def test_a_statically_quantized_model_runs_on_the_integer_kernels():
    filters, weight = integers(8, 4, 3, 3), integers(5, 8)

    def dequantized(values):
        scales = torch.linspace(0.002, 0.01, len(values), dtype=torch.float64)
        return ops.dequantize_per_channel(values, scales, torch.zeros(len(values)).long(), 0, *INT8)

    def rounded(x, *grid):
        return ops.dequantize_per_tensor(ops.quantize_per_tensor(x, *grid, *INT8), *grid, *INT8)

    def model(image, rows):
        convolved = torch.conv2d(rounded(image, 0.03, 5), dequantized(filters), padding=1)
        return convolved, nn.functional.linear(rounded(rows, 0.02, -7), dequantized(weight))

    assert integer_gemms(check(model, (noise(2, 4, 6, 6), noise(3, 8)))) == 2


def test_grids_that_are_chosen_as_the_model_runs():
    weight = integers(6, 16)

    def model(x):
        results = []
        for choose in ops.choose_qparams.tensor, ops.choose_qparams_symmetric.tensor:
            grid = choose(x, -128, 127, 1e-7, torch.int8)
            values = ops.quantize_per_tensor.tensor(x, *grid, *INT8)
            results += *grid, values, ops.dequantize_per_tensor.tensor(values, *grid, *INT8)
        grid = ops.choose_qparams_per_token_asymmetric(x, torch.int8)
        tokens = ops.dequantize_per_token(
            ops.quantize_per_token(x, *grid, *INT8), *grid, *INT8, x.dtype
        )
        return *results, tokens @ ops.dequantize_per_tensor(weight, 0.01, 0, *INT8).T

    assert integer_gemms(check(model, (noise(3, 16),), (noise(3, 16).abs() + 1,))) == 1


@pytest.mark.extended
def test_channels_and_groups():
    def model(x, scales, zeros):
        values = ops.quantize_per_channel_group(x, scales, zeros, -8, 7, torch.int8, 4)
        grouped = ops.dequantize_per_channel_group(
            values, scales, zeros, -8, 7, torch.int8, 4, x.dtype
        )
        grid = scales[:, 0], zeros[:, 0].long(), 0
        return (
            values,
            grouped,
            ops.quantize_per_channel(x, *grid, *INT8),
            ops.fake_quant_per_channel(x, *grid, -8, 7),
        )

    check(model, (noise(3, 8), noise(3, 2).abs() + 0.1, integers(3, 2, low=-2, high=3)))


@pytest.mark.parametrize("observes", [False, pytest.param(True, marks=pytest.mark.extended)])
def test_quantization_aware_training_leaves_fused_observers(observes):
    torch.manual_seed(0)
    net = nn.Sequential(quantization.QuantStub(), nn.Linear(6, 5), nn.ReLU())
    net.qconfig = quantization.get_default_qat_qconfig("x86")
    net = quantization.prepare_qat(net.train())
    net(noise(9, 6))
    net.eval().apply(quantization.enable_observer if observes else quantization.disable_observer)
    eager, compiled = copy.deepcopy(net), tessera.compile(net, (noise(4, 6),))
    for scale in (1, 30, 1e-3):
        torch.testing.assert_close(compiled(scale * noise(4, 6)), eager(scale * noise(4, 6)))


@pytest.mark.parametrize(
    ("least", "most"), [(-1, 3), (-3, 1), (0, 2), (-2, 0), (1, 2), (0, 0), (-1e-5, 3e-5), (0, 1e-6)]
)
@pytest.mark.parametrize("is_symmetric", [False, True])
@pytest.mark.parametrize("limits", [(0, 255), (-128, 127), (0, 127), (-127, 127)])
def test_the_grid_that_an_observer_chooses(least, most, is_symmetric, limits):
    from tessera_tvm.frontends.torch.converters.quantization import observe_and_fake_quantize

    flags = torch.zeros(1).long(), torch.ones(1).long()
    state = torch.tensor(least * 1.0), torch.tensor(most * 1.0), torch.ones(1), torch.zeros(1).int()
    given = noise(20), *flags, *state, 0.01, *limits, -1, False, is_symmetric
    expected = aten._fused_moving_avg_obs_fq_helper_functional(*given)
    torch.testing.assert_close(observe_and_fake_quantize(*given), tuple(expected))


def test_packed_weights_stay_packed():
    narrow, scales, grids = integers(112, 64), noise(112).abs() / 100, noise(2, 112, 2) / 10
    values = integers(112, 64, low=0, high=16, dtype=torch.int32)
    packed = aten._convert_weight_to_int4pack_for_cpu(values, 1)

    def model(x, a):
        eight = aten._weight_int8pack_mm(x, narrow, scales)
        return (
            eight,
            aten._weight_int4pack_mm_for_cpu(x, packed, 32, grids),
            torch._int_mm(a, narrow.T),
        )

    compiled = check(model, (noise(3, 64), integers(20, 64)), rtol=1e-5, atol=2e-5)
    assert str(compiled.inspect("graph")).count("block_matmul(") == 2
    assert integer_gemms(compiled) == 1


@pytest.mark.extended
def test_packing_4_bit_weights_as_the_model_runs():
    values = integers(112, 32, low=0, high=16, dtype=torch.int32)
    check(lambda x: aten._convert_weight_to_int4pack_for_cpu(x, 1), (values,))


class Packed(torch.Tensor):
    """A weight as torchao holds it: a subclass around integers, with a scale for each block."""

    def __new__(cls, values, scales):
        return torch.Tensor._make_wrapper_subclass(cls, values.shape, dtype=scales.dtype)

    def __init__(self, values, scales):
        self.values_, self.scales = values, scales

    def __tensor_flatten__(self):
        return ["values_", "scales"], None

    @classmethod
    def __tensor_unflatten__(cls, inner, *_):
        return cls(inner["values_"], inner["scales"])

    @classmethod
    def __torch_dispatch__(cls, op, _types, args, kwargs=None):
        if op is aten.detach.default:
            return cls(args[0].values_, args[0].scales)
        return op(*(x.dequantized() if isinstance(x, cls) else x for x in args))

    def dequantized(self):
        blocks = self.values_.unflatten(1, (self.scales.shape[1], -1))
        return ((blocks.float() - 1) * self.scales[..., None]).flatten(1)


@pytest.mark.parametrize("blocks", with_slow([4, 1], extended=[1]))
def test_a_weight_that_wraps_integers_runs_on_them(blocks):
    layer, x = nn.Linear(64, 24, bias=False), noise(3, 64)
    weight = Packed(integers(24, 64, low=-8, high=8), noise(24, blocks) / 10)
    layer.weight = nn.Parameter(weight, requires_grad=False)
    compiled = tessera.compile(layer.eval(), (x,))
    torch.testing.assert_close(compiled(x), layer(x))
    assert "bits=4" in str(compiled.inspect("graph"))


def test_views_between_dtypes_of_different_widths():
    def model(x):
        kinds = torch.uint8, torch.int16, torch.bfloat16, torch.int64, torch.float64
        return [x.view(kind) for kind in kinds], x.view(torch.int8)[:, 4:12].view(torch.float32)

    sizes = ({0: torch.export.Dim("rows")},)
    check(model, (noise(3, 4),), (noise(5, 4),), dynamic_shapes=sizes, atol=0, rtol=0)
