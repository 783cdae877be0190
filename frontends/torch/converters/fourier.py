"""Discrete Fourier transforms. A `mode` is the `norm` of `fourier.transform`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tessera_tvm.frontends.ops import fourier
from tessera_tvm.frontends.torch.complex import TAKES_COMPLEX, Complex
from tessera_tvm.frontends.torch.decompose import decomposes
from tessera_tvm.frontends.torch.operators import aten
from tessera_tvm.frontends.torch.table import converts
from tessera_tvm.ir.builder import producer, shape
from tessera_tvm.ir.evaluate import scalar_value
from tessera_tvm.ir.types import Dim, Value

TAKES_COMPLEX.update((aten._fft_c2c.default, aten._fft_r2c.default, aten._fft_c2r.default))


def _is_zeros(x: Value) -> bool:
    call = producer(x, "full")
    return call is not None and scalar_value(call.args[1]) == 0


def _of_real(x: Value, axes: Sequence[int], mode: int, forward: bool, onesided: bool) -> Complex:
    *others, last = axes
    half = Complex(*fourier.half_spectrum(x, -1 if forward else 1, last, mode))
    half = complex_to_complex(half, others, mode, forward)
    if onesided:
        return half
    return Complex(*fourier.whole_spectrum((half.real, half.imag), shape(x)[last], last, others))


@converts(aten._fft_c2c.default)
def complex_to_complex(x: Complex, axes: Sequence[int], mode: int, forward: bool) -> Complex:
    if axes and _is_zeros(x.imag):  # as when `fftn` is given a real tensor
        return _of_real(x.real, sorted(axes), mode, forward, onesided=False)
    for axis in sorted(axes, reverse=True):
        x = Complex(*fourier.transform(x.real, x.imag, -1 if forward else 1, axis, mode))
    return x


@converts(aten._fft_r2c.default)
def real_to_complex(x: Value, axes: Sequence[int], mode: int, onesided: bool) -> Complex:
    return _of_real(x, axes, mode, True, onesided)


@converts(aten._fft_c2r.default)
def complex_to_real(x: Complex, axes: Sequence[int], mode: int, length: Dim) -> Value:
    half = complex_to_complex(x, axes[:-1], mode, False)
    return fourier.real_signal((half.real, half.imag), length, axes[-1], mode)


@decomposes(aten.stft.default)
def short_time_fourier(
    x: Tensor,
    size: int,
    hop: int | None = None,
    window_size: int | None = None,
    window: Tensor | None = None,
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Tensor:
    """Cuts the frames with `unfold`, which is a view. PyTorch's `as_strided` would be a gather."""
    if align_to_window:
        raise NotImplementedError
    frames = x.unfold(-1, size, size // 4 if hop is None else hop)
    if window is None and window_size not in (None, size):
        window = torch.ones(window_size, dtype=x.dtype.to_real())
    if window is not None:
        spare = size - window.shape[0]
        frames = frames * torch.constant_pad_nd(window, (spare // 2, spare - spare // 2))
    halves = not frames.is_complex() if onesided is None else onesided
    transform = torch.fft.rfft if halves else torch.fft.fft
    spectrum = transform(frames, norm="ortho" if normalized else None).mT
    wants_complex = frames.is_complex() if return_complex is None else return_complex
    return spectrum if wants_complex else torch.view_as_real(spectrum)


@decomposes(aten.fft_fftfreq.default)
def fftfreq(n: int, d: float = 1.0, *, dtype: torch.dtype | None = None, **_: object) -> Tensor:
    return _frequencies((torch.arange(n) + n // 2) % n - n // 2, n, d, dtype)


@decomposes(aten.fft_rfftfreq.default)
def rfftfreq(n: int, d: float = 1.0, *, dtype: torch.dtype | None = None, **_: object) -> Tensor:
    return _frequencies(torch.arange(n // 2 + 1), n, d, dtype)


def _frequencies(bins: Tensor, n: int, spacing: float, dtype: torch.dtype | None) -> Tensor:
    return (bins.double() / n / spacing).to(dtype or torch.get_default_dtype())


@decomposes(aten.kaiser_window.default, aten.kaiser_window.periodic, aten.kaiser_window.beta)
def kaiser_window(
    n: int,
    periodic: bool = True,
    beta: float = 12.0,
    *,
    dtype: torch.dtype | None = None,
    **_: object,
) -> Tensor:
    length = torch.full((), n, dtype=torch.float64)
    place = torch.where(length > 1, 2 * torch.arange(n) / (length - (not periodic)) - 1, 0)
    window = torch.i0(beta * (1 - place * place).sqrt()) / torch.i0(torch.full_like(length, beta))
    return window.to(dtype or torch.get_default_dtype())
