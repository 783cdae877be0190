"""Fourier transforms: the `fft` family, its lowering, and the matmuls that stand in for it."""

import pytest
import torch
from torch import fft
from torch.export import Dim
from torch.utils import _pytree as pytree

import tessera_tvm as tessera
from tests.family_kit import assert_plans_match_reference

EPSILONS = 4  # the error allowed in the norm of a result; eager PyTorch has up to 2.5


def noise(*shape, dtype=torch.complex64):
    return torch.randn(*shape, dtype=dtype, generator=torch.Generator().manual_seed(sum(shape)))


def assert_accurate(compiled, model, *inputs):
    precise = model(*(x.to(torch.complex128 if x.is_complex() else torch.float64) for x in inputs))
    pairs = zip(pytree.tree_leaves(compiled(*inputs)), pytree.tree_leaves(precise), strict=True)
    for number, (found, wanted) in enumerate(pairs):
        assert found.shape == wanted.shape, number
        bound = EPSILONS * torch.finfo(found.dtype).eps * wanted.norm()
        assert (found - wanted).norm() <= bound, (number, found.shape)


def check(model, *inputs, **options):
    compiled = tessera.compile(model, inputs, **options)
    assert_accurate(compiled, model, *inputs)
    return compiled


def kernels(compiled):
    return str(compiled.inspect("schedule")).count("batched_fft(")


def every_kind(z, axis=-1):
    length = z.shape[axis]
    return fft.ifft(z, dim=axis), fft.rfft(z.real, dim=axis), fft.irfft(z, length, axis, "ortho")


def test_every_kind_of_radix_and_layout():
    def model(smooth, prime, looped):
        return fft.fft(smooth), fft.irfft(prime, 202, 1), fft.rfft(looped, norm="forward")

    compiled = check(model, noise(11, 120), noise(2, 102, 9), noise(3, 119, dtype=torch.float64))
    assert kernels(compiled) == 3


def test_an_stft_reads_its_frames_in_place_and_istft_inverts_it():
    def model(x, window):
        spectrum = torch.stft(x, 40, 16, 36, window, center=False, return_complex=True)
        return spectrum.abs(), torch.istft(spectrum, 40, 16, 36, window)

    compiled = check(model, noise(2, 640, dtype=torch.float32), torch.hamming_window(36))
    assert "sliding_windows" in compiled.inspect("schedule")


def test_a_long_transform_is_split_and_its_bits_do_not_depend_on_threads():
    x = noise(1 << 14)
    one, many = (check(lambda x: fft.fft(x), x, threads=threads) for threads in (1, 3))
    assert kernels(one) == 2
    assert "concat" not in one.inspect("schedule")  # the kernel interleaves the parts itself
    assert torch.equal(one(x), many(x))


def test_lines_stay_apart_and_real_bins_are_real():
    x = noise(9, 12, dtype=torch.float32)
    x[1, 3], x[4, 0], x[8] = torch.nan, torch.inf, -1
    found = tessera.compile(lambda x: fft.rfft(x), (x,))(x)
    finite = x.isfinite().all(1)
    torch.testing.assert_close(found[finite], fft.rfft(x)[finite])
    assert not found[~finite].isfinite().any()
    assert found[4, 0] == torch.inf
    assert not found.imag[:, (0, -1)].view(torch.int32).any()


@pytest.mark.extended
def test_a_symbolic_length_chooses_its_algorithm_at_run_time():
    def model(x):
        spectrum = fft.rfft(x)
        return spectrum, fft.irfft(spectrum, x.shape[1])

    sizes = ({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},)
    compiled = tessera.compile(model, (noise(3, 20, dtype=torch.float32),), dynamic_shapes=sizes)
    for shape in [(2, 4), (9, 15), (200, 960), (3, 77), (8, 101), (2, 202), (2, 100_003)]:
        assert_accurate(compiled, model, noise(*shape, dtype=torch.float32))


@pytest.mark.extended
def test_a_real_tensor_is_transformed_by_halves():
    compiled = check(lambda x: fft.ifft2(x), noise(2, 9, 10, dtype=torch.float32))
    assert "r2c" in compiled.inspect("graph")


@pytest.mark.extended
def test_a_gpu_multiplies_by_small_matrices():
    compiled = check(lambda z: fft.irfft(z), noise(2, 41), target="cuda", emulate=True)
    assert not kernels(compiled)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"opt_level": 0},
        {"disabled_passes": ["fft_kernel"]},
        {"target": "cuda", "emulate": True},
    ],
)
@pytest.mark.parametrize(
    ("shape", "axis"),
    [((3, 1), 1), ((2, 6, 3), 1), ((67, 17), 0), ((1155,), 0), ((2, 2062), 1), ((4096, 2), 0)],
)
def test_lengths_and_axes(shape, axis, options):
    check(lambda z: every_kind(z, axis), noise(*shape), **options)


@pytest.mark.slow
def test_every_plan_matches_the_reference():
    assert_plans_match_reference("fft", lambda x: fft.rfft(x).abs(), torch.randn(19, 60))
