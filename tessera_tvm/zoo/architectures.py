"""Real architectures with seeded weights, for trying Tessera without a download."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

Example = tuple[nn.Module, tuple[Tensor, ...]]


def resnet18() -> Example:
    """Returns ResNet-18 and one 224 x 224 image."""
    torch.manual_seed(0)
    layers: list[nn.Module] = [_convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    for inputs, width in ((64, 64), (64, 128), (128, 256), (256, 512)):
        layers += [ResidualBlock(inputs, width), ResidualBlock(width, width)]
    layers += [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)]
    return nn.Sequential(*layers).eval(), (torch.randn(1, 3, 224, 224),)


def bert() -> Example:
    """Returns a BERT encoder of MiniLM-L6's size and 128 tokens, the last 16 of them padding."""
    torch.manual_seed(0)
    ids, mask = torch.randint(30522, (1, 128)), (torch.arange(128) < 112).long()[None]
    return Bert(words=30522, width=384, heads=12, num_layers=6).eval(), (ids, mask)


def _convolution(inputs: int, outputs: int, size: int, stride: int) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    nn.init.kaiming_normal_(convolution.weight)
    norm = nn.BatchNorm2d(outputs)
    # A new batch norm is the identity, which would hide a fault in folding it.
    nn.init.uniform_(norm.weight, 0.5, 1.0)
    nn.init.normal_(norm.bias, std=0.1)
    nn.init.normal_(norm.get_buffer("running_mean"), std=0.1)
    nn.init.uniform_(norm.get_buffer("running_var"), 0.5, 1.5)
    return nn.Sequential(convolution, norm)


class ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.first = _convolution(inputs, outputs, 3, stride)
        self.second = _convolution(outputs, outputs, 3, 1)
        self.shortcut = _convolution(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.second(F.relu(self.first(x))) + self.shortcut(x))


class EncoderLayer(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.projections = nn.ModuleList(nn.Linear(width, width) for _ in "qkv")
        self.output = nn.Linear(width, width)
        self.attention_norm = nn.LayerNorm(width)
        self.feed_forward = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.feed_forward_norm = nn.LayerNorm(width)

    def forward(self, x: Tensor, visible: Tensor) -> Tensor:
        q, k, v = (p(x).unflatten(-1, (self.heads, -1)).transpose(1, 2) for p in self.projections)
        attended = F.scaled_dot_product_attention(q, k, v, visible).transpose(1, 2).flatten(2)
        x = self.attention_norm(x + self.output(attended))
        return self.feed_forward_norm(x + self.feed_forward(x))


class Bert(nn.Module):
    def __init__(self, words: int, width: int, heads: int, num_layers: int) -> None:
        super().__init__()
        self.words = nn.Embedding(words, width)
        self.positions = nn.Parameter(torch.randn(512, width))
        self.norm = nn.LayerNorm(width)
        self.layers = nn.ModuleList(EncoderLayer(width, heads) for _ in range(num_layers))

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        x = self.norm(self.words(input_ids) + self.positions[: input_ids.shape[1]])
        visible = attention_mask[:, None, None, :] != 0
        for layer in self.layers:
            x = layer(x, visible)
        return x
