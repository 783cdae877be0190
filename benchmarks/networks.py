"""Small networks of the kinds that `transformers` lacks, with seeded weights and inputs."""

import itertools

import torch
from torch import Tensor, nn
from torch.nn import functional as F

Example = tuple[nn.Module, tuple[Tensor, ...]]


class Recurrent(nn.Module):
    """Labels each frame of a sequence, as a speech or handwriting recognizer does."""

    def __init__(self, layers: nn.RNNBase, labels: int) -> None:
        super().__init__()
        self.layers = layers
        self.output = nn.Linear(layers.hidden_size * (1 + layers.bidirectional), labels)

    def forward(self, frames: Tensor) -> Tensor:
        return F.log_softmax(self.output(self.layers(frames)[0]), -1)


def lstm() -> Example:
    return Recurrent(nn.LSTM(80, 320, 2, bidirectional=True), 64), (torch.randn(120, 2, 80),)


def gru() -> Example:
    return Recurrent(nn.GRU(128, 256, 2), 32), (torch.randn(60, 16, 128),)


class _Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.body = nn.Sequential()
        for width in (inputs, outputs):
            convolution = nn.Conv2d(width, outputs, 3, padding=1)
            self.body.extend([nn.GroupNorm(16, width), nn.SiLU(), convolution])
        self.shortcut = nn.Conv2d(inputs, outputs, 1) if inputs != outputs else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.body(x) + self.shortcut(x)


class UNet(nn.Module):
    """A denoiser, as in a diffusion model: group norms, and transposed convolutions going up."""

    def __init__(self, widths: tuple[int, ...] = (32, 64, 128)) -> None:
        super().__init__()
        steps = list(itertools.pairwise(widths))
        self.stem = nn.Conv2d(3, widths[0], 3, padding=1, padding_mode="reflect")
        self.encoders = nn.ModuleList(_Residual(a, a) for a, _ in steps)
        self.downs = nn.ModuleList(nn.Conv2d(a, b, 3, 2, 1) for a, b in steps)
        self.middle = _Residual(widths[-1], widths[-1])
        self.ups = nn.ModuleList(nn.ConvTranspose2d(b, a, 4, 2, 1) for a, b in steps[::-1])
        self.decoders = nn.ModuleList(_Residual(2 * a, a) for a, _ in steps[::-1])
        self.output = nn.Conv2d(widths[0], 3, 3, padding=1)

    def forward(self, image: Tensor) -> Tensor:
        x, skips = self.stem(image), []
        for encode, down in zip(self.encoders, self.downs, strict=True):
            skips.append(encode(x))
            x = down(skips[-1])
        x = self.middle(x)
        for up, decode in zip(self.ups, self.decoders, strict=True):
            x = decode(torch.cat([up(x), skips.pop()], 1))
        return self.output(x)


def unet() -> Example:
    return UNet(), (torch.randn(1, 3, 128, 128),)


class Detector(nn.Module):
    """A grouped-convolution backbone and a feature pyramid, which gives its best 100 scores."""

    def __init__(self, widths: tuple[int, ...] = (32, 64, 128, 256), classes: int = 20) -> None:
        super().__init__()

        def stage(inputs: int, outputs: int) -> nn.Module:
            grouped = nn.Conv2d(outputs, outputs, 3, 2, 1, groups=outputs // 8)
            return nn.Sequential(nn.Conv2d(inputs, outputs, 1), nn.SiLU(), grouped, nn.SiLU())

        self.stem = nn.Sequential(
            nn.Conv2d(3, widths[0], 3, 2, 1), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
        )
        self.stages = nn.ModuleList(map(stage, widths, widths[1:]))
        self.laterals = nn.ModuleList(nn.Conv2d(width, 64, 1) for width in widths[1:])
        self.head = nn.Sequential(
            nn.Conv2d(64, 64, 3, padding=1), nn.ReLU(), nn.Conv2d(64, classes, 1)
        )

    def forward(self, image: Tensor) -> Tensor:
        x, levels = self.stem(image), []
        for stage, lateral in zip(self.stages, self.laterals, strict=True):
            x = stage(x)
            levels.append(lateral(x))
        for number in reversed(range(len(levels) - 1)):
            levels[number] = levels[number] + F.interpolate(levels[number + 1], scale_factor=2)
        scores = torch.cat([self.head(level).flatten(1) for level in levels], 1)
        return scores.sigmoid().topk(100).values


def detector() -> Example:
    return Detector(), (torch.randn(1, 3, 512, 512),)


class Recommender(nn.Module):
    """Pools several bags of ids, and scores them with a factorization machine and an MLP."""

    def __init__(self, fields: int = 6, width: int = 48) -> None:
        super().__init__()
        self.bags = nn.ModuleList(nn.EmbeddingBag(80_000, width) for _ in range(fields))
        self.mlp = nn.Sequential(nn.Linear(fields * width, 128), nn.ReLU(), nn.Linear(128, 1))

    def forward(self, ids: Tensor) -> Tensor:
        pooled = torch.stack([bag(x) for bag, x in zip(self.bags, ids, strict=True)], 1)
        pairs = (pooled.sum(1).square() - pooled.square().sum(1)).sum(1, keepdim=True)
        return self.mlp(pooled.flatten(1)) + pairs / 2


def recommender() -> Example:
    return Recommender(), (torch.randint(80_000, (6, 1024, 12)),)


class GraphNetwork(nn.Module):
    """GraphSAGE: each layer combines a node with the mean of its neighbours."""

    def __init__(self, width: int = 96, layers: int = 2) -> None:
        super().__init__()
        self.own = nn.ModuleList(nn.Linear(width, width) for _ in range(layers))
        self.neighbours = nn.ModuleList(nn.Linear(width, width, False) for _ in range(layers))

    def forward(self, x: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
        degree = x.new_zeros(x.shape[0]).scatter_add(0, targets, torch.ones_like(targets).float())
        places = targets[:, None].expand(-1, x.shape[1])
        for own, neighbours in zip(self.own, self.neighbours, strict=True):
            total = torch.zeros_like(x).scatter_add(0, places, x[sources])
            x = F.relu(own(x) + neighbours(total / degree.clamp(min=1)[:, None]))
        return x


def graph_network() -> Example:
    return GraphNetwork(), (torch.randn(8000, 96), *torch.randint(8000, (2, 60_000)))


class Decoder(nn.Module):
    """PyTorch's own transformer, which decodes a second sequence from a first."""

    def __init__(self) -> None:
        super().__init__()
        self.transformer = nn.Transformer(384, 6, 2, 2, 1536, batch_first=True)

    def forward(self, source: Tensor, target: Tensor) -> Tensor:
        causal = nn.Transformer.generate_square_subsequent_mask(target.shape[1])
        return self.transformer(source, target, tgt_mask=causal, tgt_is_causal=True)


def transformer() -> Example:
    return Decoder(), (torch.randn(2, 96, 384), torch.randn(2, 64, 384))
