"""Activations. They run in the epilogues of GEMMs, so they use few instructions and constants."""

import math

from tessera_tvm.schedules.common.functions import library
from tessera_tvm.schedules.common.functions.coefficients import LOG1P
from tessera_tvm.schedules.common.functions.error_function import erfc
from tessera_tvm.schedules.common.functions.exponential import (
    SATURATION,
    bounded_exp,
    quick_exp,
    quick_exp2,
)
from tessera_tvm.schedules.common.functions.real import Real, polynomial, where

# log2 of the normal distribution's upper tail for 0 <= x <= 6. It keeps falling beyond.
_LOG2_TAIL = (-0.999999889, -1.15111046, -0.459164185, -0.052635404, 0.00727499206,
              -0.000306999258, -0.000112513862, 2.3215911e-05, -1.43322523e-06)  # fmt: skip


def gelu(x: Real) -> Real:
    if x.dtype == "float64":
        return x * 0.5 * erfc(x * -math.sqrt(0.5))
    tail = quick_exp2(polynomial(abs(x), _LOG2_TAIL))
    return x * where(x < 0, tail, 1 - tail)


def _gated(x: Real, gate: Real) -> Real:
    """Returns x sigmoid(gate), which is 0 where exp(-gate) overflows."""
    if not library.has_hardware_exp2(x):
        gate = gate.at_least(-(x.format.bias + 1) * math.log(2))
    return x / (quick_exp(gate, -1) + 1)


def silu(x: Real) -> Real:
    return _gated(x, x)


def gelu_tanh(x: Real) -> Real:
    """Uses the identity that (1 + tanh(u)) / 2 is the sigmoid of 2u."""
    slope = 2 * math.sqrt(2 / math.pi)
    return _gated(x, x * polynomial(x * x, (slope, slope * 0.044715)))


def softplus(x: Real) -> Real:
    decay = bounded_exp(-abs(x)).rounded()
    return x.at_least(0) + (decay * decay * LOG1P(decay) + decay)


def mish(x: Real) -> Real:
    """Uses the identity that tanh(softplus(x)) is t / (t + 2), where t = exp(2x) + 2 exp(x)."""
    growth = bounded_exp(x.at_most(SATURATION)).rounded()
    t = growth * growth + (growth + growth)
    return x * (t / (t + 2))
