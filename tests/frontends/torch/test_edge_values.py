"""The values at which a compiler is most easily wrong, one kind of fault a test."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn, tensor

from tests.frontends.torch.kit import check, noise
from tests.marks import with_slow

NAN, INF = math.nan, math.inf
IMAGE = noise(2, 3, 7, 9)
LOOSE = {"rtol": 1e-4, "atol": 1e-5}


def test_bool_arithmetic():
    def model(a, b):
        return [a + b, a * b, ~a, a.sum(), a.cumsum(1), a.max(1), a > b, a * -100.0, a / 2]

    check(model, (noise(3, 4) > 0, noise(4) > 0))


def test_promotion():
    def model(u, x):
        bytes_ = [u / 255.0, u + 1, -u, u.sum(), u == -1, u + u.to(torch.int8)]
        return [*bytes_, x.half() + x[0], x + x.double()[0], torch.arange(4) * 0.5 + x[:4]]

    check(model, (tensor([0, 1, 127, 128, 255], dtype=torch.uint8), noise(5)))


def test_wide_integers_are_exact_and_wrap():
    def model(a):
        exact = [a // 3, a % 1000003, a.clamp(min=2**53 + 1), a.sort()[0], a.gcd(a.flip(0))]
        return [*exact, -a, a + 1, a * a, a.int() - 7, a.cumsum(0)]

    check(model, (tensor([2**63 - 1, -(2**63) + 1, 2**53 + 1, -7]),))


def test_nan_and_infinity():
    def model(x):
        extremes = [x.relu(), x.min(1), x.argmax(1), x.clamp(-1, 1), torch.fmax(x, x.flip(0))]
        ordered = x.sort(dim=1, descending=True, stable=True)
        return [*extremes, ordered, x.softmax(1), x * 0, x != x, F.max_pool1d(x, 2), x.nansum(1)]

    check(model, (tensor([[NAN, 1, -INF, 0], [2, NAN, INF, -1], [1, 1, 3, -2]]),))


def test_rounding():
    def model(x):
        return [x.round(), x.round(decimals=1), x.long(), x // 0.1, x % -1, x.fmod(2), x.bfloat16()]

    x = tensor([0.5, 1.5, 2.5, -0.5, 0.49999997, 8388609.0, -2.75, 1.0])
    check(model, (x,), rtol=0, atol=0)


def test_empty_and_scalar_tensors():
    def model(e, x):
        reduced = [e.sum(0), e.mean(0), e.prod(), e.all(0), e.T @ e]
        return [*reduced, torch.cat([e, x]), x[5:], x[0, 0].softmax(0), x[0, 0].argmax()]

    check(model, (torch.empty(0, 3), noise(2, 3)))


def test_indexing():
    def model(x, i, j):
        picked = [x[i, :, j], x[i[:, None], j], x[..., j], x[:, x[0] > 0], x[:, -100:100:3]]
        return [*picked, x.index_fill(1, i, 3.0), x.roll(2), torch.bucketize(x[0, 0, 0], i)]

    check(model, (noise(3, 4, 5), tensor([-1, 2]), tensor([1, -3])))


def test_writes_are_seen_through_every_alias():
    def model(x, mask):
        y = x + 1
        row, same = y[0], F.dropout(y, 0.5, training=False)
        same += 1
        y[mask] = x[mask] * 2
        y.t()[1].zero_()
        y.view(-1)[::5] = 7
        return y, row

    x = noise(3, 4)
    check(model, (x, x > 0), (x, x > 9))


def test_padding():
    def model(x):
        modes = [F.pad(x, (1, 2, 3, 0), mode) for mode in ("reflect", "replicate", "circular")]
        return [*modes, F.pad(x, (-1, 2), value=-INF), F.conv2d(x, x[..., :2, :4], padding="same")]

    check(model, (IMAGE,), **LOOSE)


def test_pooling():
    def model(x):
        return [
            F.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True),
            F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
            F.avg_pool2d(x, 2, divisor_override=3),
            F.avg_pool2d((x * 9).long(), 3, 2, 1, count_include_pad=False),
            F.adaptive_avg_pool2d(x, (3, 4)),
        ]

    check(model, (IMAGE,))


def test_resizing():
    def model(x):
        image = (x * 50 + 100).clamp(0, 255).byte()
        return [
            F.interpolate(x, scale_factor=(1.1, 2.05)),
            F.interpolate(x, scale_factor=(1.1, 0.6), mode="bicubic", antialias=True),
            F.interpolate(x, (5, 13), mode="bilinear", antialias=True, align_corners=True),
            F.interpolate(image, (5, 13), mode="bilinear"),
            F.grid_sample(x, x[..., :2], padding_mode="reflection", align_corners=False),
        ]

    check(model, (IMAGE,), **LOOSE)


def test_nearest_modes_break_ties_as_pytorch_does():
    def model(line, image, like):
        size, modes = like.shape[0], ("nearest", "nearest-exact")
        pairs = [(line, size), (image, (5, size))]
        return [F.interpolate(x, sizes, mode=mode) for x, sizes in pairs for mode in modes]

    pairs = [(6, 9), (2, 41), (2, 47), (14, 46), (26, 22), (2, 141), (10, 155), (6, 6), (7, 14)]
    calls = [(noise(1, 2, n), noise(1, 2, 3, n), noise(size)) for n, size in pairs]
    free = torch.export.Dim.DYNAMIC
    check(model, *calls, dynamic_shapes=({2: free}, {3: free}, {0: free}), rtol=0, atol=0)


def test_resizing_spreads_nan_as_pytorch_does():
    def model(x):
        options = [{"mode": "bilinear"}, {"mode": "bicubic"}]
        options += [{"mode": "bilinear", "antialias": True}]
        return [F.interpolate(x, size, **each) for each in options for size in ((7, 27), (3, 4))]

    image = IMAGE.clone()
    image[0, 0, 1, 1] = image[0, 1, -2, -1] = image[1, 2, 3, 4] = NAN
    check(model, (image,), **LOOSE)


def test_a_grid_may_hold_nan_and_infinity():
    def model(x, grid):
        volume, points = x[:, None], torch.cat([grid, grid[..., :1]], -1)[:, None]
        options = [("bilinear", "border"), ("nearest", "reflection"), ("bilinear", "zeros")]
        return [
            *(F.grid_sample(x, grid, *each, False) for each in [*options, ("bicubic", "border")]),
            *(F.grid_sample(volume, points, *each, False) for each in options[::2]),
        ]

    values = tensor([NAN, INF, -INF, 0.3, -1.2])
    check(model, (IMAGE[:1], torch.cartesian_prod(values, values)[None, None]), **LOOSE)


def test_no_argument_is_ignored():
    def model(x):
        return [
            torch.addmm(x[:, :3], x, x.T, beta=0.5, alpha=2),
            x.var(1, correction=2),
            F.softplus(x, 2, 1),
            F.celu(x, 2),
            x.topk(2, 0, largest=False),
            F.scaled_dot_product_attention(x[None], x[None, :2], x[None, :2], None, 0, True),
            torch.fake_quantize_per_tensor_affine(x, 0.1, 1, -8, 7),
        ]

    check(model, (noise(3, 4),), **LOOSE)


def test_small_values_and_long_half_precision_sums():
    def model(x, h):
        return [x.log1p() / x, x.expm1() / x, x.tanh() / x, h.mean(), h.var(), h.cumsum(0)[-1]]

    check(model, (tensor([1e-8, 1e-6]), (noise(4096) + 1).half()))


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float16, 5e-3), (torch.bfloat16, 4e-2), (torch.float64, 1e-12)]
)
def test_models_of_other_precisions(dtype, tolerance):
    torch.manual_seed(0)
    encoder = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model = nn.Sequential(nn.Conv2d(3, 4, (6, 2)), nn.BatchNorm2d(4), nn.Flatten(1, 2), encoder)
    check(model.to(dtype).eval(), (IMAGE.to(dtype),), rtol=tolerance, atol=tolerance)


def test_complex_values_inside_a_model():
    def model(x):
        spectrum = torch.fft.rfft(x, norm="ortho")
        turned = torch.view_as_complex(x.unflatten(1, (-1, 2))) * torch.exp(1j * x[:, ::2])
        frames = torch.stft(x[0], 16, window=torch.hann_window(16), return_complex=True)
        power = torch.fft.irfft(spectrum * spectrum.conj(), norm="ortho")
        return power, torch.view_as_real(turned / (x[:, ::2] + 2j)), frames.abs()

    check(model, (noise(2, 600),), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", with_slow([torch.float32, torch.float64], torch.float64))
def test_complex_functions_at_overflow_and_special_values(dtype):
    def model(x, y):
        results = [x.exp(), x.log(), x.sqrt(), x.sin(), x.cos(), x.sinh(), x.cosh()]
        results += [y / y.roll(7), y.reciprocal(), y / 0j, y**-0.5]
        return list(map(torch.view_as_real, results))

    def plane(*sizes):
        sides = tensor([*sizes, *(-x for x in sizes), NAN], dtype=dtype)
        return torch.view_as_complex(torch.cartesian_prod(sides, sides))

    limits = torch.finfo(dtype)
    edge = math.log(limits.max)
    x = plane(0.0, limits.tiny * 4, 0.5, 2, edge + 0.3, edge * 1.5, limits.max * 0.9, INF)
    check(model, (x, plane(0.0, 0.3, 2, limits.max**0.6, INF)), rtol=1e-5, atol=limits.tiny)


def test_complex_powers_overflow_only_where_their_values_do():
    def model(x):
        return torch.view_as_real(x**-8), torch.view_as_real(x.real.to(x.dtype) ** 5)

    check(model, (tensor([1e10 + 0j, 1e10 + 1e10j, 2 + 1j]),))


def test_special_functions():
    def model(x):
        special, p = torch.special, x.sigmoid()
        bessel = [special.i1e(x * 9), special.modified_bessel_k0(x.abs())]
        gamma = [x.digamma(), x.polygamma(2)]
        return [*bessel, *gamma, special.ndtri(p), special.log_ndtr(x * 9), x.frexp()]

    check(model, (tensor([-6.3, -0.4, 1e-3, 0.7, 2.5, 11.0], dtype=torch.float64),))


def test_gradient_operators():
    def model(x, grad, weight):
        aten, geometry = torch.ops.aten, ([2, 2], [1, 1], [1, 1], False, [0, 0], 1)
        return [
            aten.convolution_backward(grad, x, weight, [2], *geometry, [True] * 3),
            aten.avg_pool2d_backward(x[..., :4, :5], x, [3], [2], [1], True, False, None),
            aten._adaptive_avg_pool2d_backward(x[..., :4, :5], x),
        ]

    check(model, (IMAGE, noise(2, 2, 4, 5), noise(2, 3, 3, 3)), **LOOSE)
