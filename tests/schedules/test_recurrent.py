import dataclasses

import pytest
import torch
from torch import nn

import tessera_tvm as tessera
from tessera_tvm.base.target import resolve
from tests.family_kit import assert_plans_match_reference
from tests.frontends.onnx import kit as onnx_kit
from tests.frontends.torch.kit import noise

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


class Layers(nn.ModuleList):
    def forward(self, x):
        return [layer(x) for layer in self]


def uneven_layers():
    """Returns layers whose sizes leave a part of a panel, and a part of a vector."""
    torch.manual_seed(0)
    lstm = nn.LSTM(6, 37, proj_size=19, bidirectional=True, batch_first=True)
    return Layers([lstm, nn.GRU(6, 24), nn.RNN(6, 35, nonlinearity="relu", bias=False)])


def assert_matches_eager(compiled, model, x):
    with torch.no_grad():
        torch.testing.assert_close(compiled(x), model(x), equal_nan=True, check_stride=False)


@pytest.mark.extended
def test_each_kind_on_each_target(target):
    model, x = uneven_layers(), noise(7, 9, 6)
    x[3, 2, 1] = torch.nan
    assert_matches_eager(tessera.compile(model, (x,), target=target), model, x)


def test_split_steps_give_the_same_bits_for_any_batch():
    model, free = nn.GRU(3, 200), torch.export.Dim.DYNAMIC
    program = tessera.import_model(model, (noise(4, 5, 3),), dynamic_shapes=({0: free, 1: free},))
    alone, shared = (tessera.compile(program, threads=n) for n in (1, 4))
    assert "parts=1" in alone.inspect("schedule") and "parts=4" in shared.inspect("schedule")
    for steps, batch in ((1, 1), (4, 2), (3, 3), (2, 5), (5, 13)):
        x = noise(steps, batch, 3)
        assert_matches_eager(shared, model, x)
        torch.testing.assert_close(shared(x), alone(x), rtol=0, atol=0)


def test_one_sequence_has_work_for_many_cores():
    target = dataclasses.replace(resolve("cpu", 32), cores=32)
    model = tessera.compile(nn.LSTM(2, 512), (noise(3, 1, 2),), target=target, threads=32)
    assert "parts=32" in model.inspect("schedule")


@pytest.mark.parametrize("options", [{"opt_level": 0}, {"target": "cuda", "emulate": True}])
@pytest.mark.slow
def test_other_ways_to_compile(options):
    model, x = uneven_layers().double(), noise(3, 2, 6).double()
    assert_matches_eager(tessera.compile(model, (x,), **options), model, x)


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_plans_match_the_plain_one(device):
    assert_plans_match_reference("recurrent", nn.LSTM(3, 40), noise(3, 7, 3), target=device)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        'activations=["Sigmoid","Softplus","Elu"], activation_alpha=[0.7], input_forget=1',
        'activations=["Sigmoid","ScaledTanh","Affine"], activation_alpha=[0.7,0.4],'
        'activation_beta=[1.3,0.2], direction="reverse"',
        'activations=["Sigmoid","ThresholdedRelu","Relu"], activation_alpha=[0.1]',
    ],
)
def test_onnx_activations(options):
    weights = {"w": onnx_kit.noise(1, 76, 3), "r": onnx_kit.noise(1, 76, 19) / 4}
    feed = {"x": onnx_kit.noise(4, 2, 3)}
    onnx_kit.check(f"y, h, c = LSTM<hidden_size=19, {options}>(x, w, r)", feed, **weights)
