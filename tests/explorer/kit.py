"""Small models with nested modules. One has a weight whose digits are easy to find."""

import numpy as np
import onnx
import torch
from tvm import relax

SECRET = 0.7316425
WIDE = 192  # every target's panels divide it, so no weight is padded


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = torch.nn.Linear(32, WIDE), torch.nn.Linear(WIDE, 32)
        self.norm = torch.nn.LayerNorm(32)
        torch.nn.init.constant_(self.up.bias, SECRET)

    def forward(self, x):
        hidden = torch.nn.functional.gelu(self.up(x))
        return self.norm(x + self.down(hidden))


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = torch.nn.ModuleList(Block() for _ in range(4))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return torch.softmax(x, -1)


def example():
    torch.manual_seed(0)
    return Net().eval(), (torch.randn(8, 32),)


class Unit(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv2d(8, 8, 3, padding=1, bias=False)
        self.bn = torch.nn.BatchNorm2d(8)

    def forward(self, x):
        return self.bn(self.conv(x)).relu()


class Residual(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return x + self.inner(x)


class ConvNet(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.stages = torch.nn.Sequential(*(Residual(Residual(Unit())) for _ in range(3)))

    def forward(self, x):
        x = self.stages(x)
        return torch.softmax(x.flatten(1), -1)


def conv_example():
    torch.manual_seed(0)
    return ConvNet().eval(), (torch.randn(1, 8, 6, 6),)


def conv_onnx():
    """Returns `ConvNet` as ONNX, with the node names that PyTorch's exporter gives."""
    nodes, x, random = [], "x", np.random.default_rng(0)
    shapes = {}

    def node(kind, scope, *inputs, **attributes):
        name = f"{scope}/{kind}"
        nodes.append(onnx.helper.make_node(kind, inputs, [name], name, **attributes))
        return name

    for n in range(3):
        outer = f"/stages/stages.{n}"
        unit = f"{outer}/inner/inner"
        statistics = [f"bn{n}_{name}" for name in ("scale", "shift", "mean", "variance")]
        shapes |= {f"conv{n}": (8, 8, 3, 3)} | dict.fromkeys(statistics, (8,))
        y = node("Conv", f"{unit}/conv", x, f"conv{n}", pads=[1] * 4)
        y = node("Relu", unit, node("BatchNormalization", f"{unit}/bn", y, *statistics))
        x = node("Add", outer, x, node("Add", f"{outer}/inner", x, y))
    y = node("Softmax", "", node("Flatten", "", x))
    weights = [
        onnx.numpy_helper.from_array(random.uniform(0.5, 1, shape).astype("float32"), name)
        for name, shape in shapes.items()
    ]
    ends = (
        [onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)]
        for name, shape in (("x", (1, 8, 6, 6)), (y, (1, 288)))
    )
    graph = onnx.helper.make_graph(nodes, "ConvNet", *ends, weights)
    return onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 18)])


@relax.transform.function_pass(opt_level=0, name="Broken")
def broken_pass(function, module, context):
    raise ValueError("no such pattern")
