"""Loss scaling, which keeps float16 gradients within their range."""

from __future__ import annotations

import math
from typing import Any

from tessera_tvm.base.errors import NumericsError
from tessera_tvm.lang import autodiff, nan_tracing
from tessera_tvm.lang.nan_tracing import FINITE, INFINITE, ZERO
from tessera_tvm.lang.operands import widened
from tessera_tvm.lang.scope import scoped, wrong_option
from tessera_tvm.lang.tensors import Tensor

_LOWEST, _HIGHEST = 2.0**-14, 2.0**60


class LossScaler:
    """Takes gradients of `scale` times the loss, and divides them by it in float32.

    If `dynamic`, an overflow halves the scale and a gradient that vanishes raises it, and the
    gradients are computed again, so no step is lost. It also doubles after `growth_interval` steps.
    """

    def __init__(
        self, scale: float = 2.0**15, dynamic: bool = True, growth_interval: int = 2000
    ) -> None:
        if not (isinstance(scale, int | float) and 0 < scale < math.inf):
            raise wrong_option(f"a loss scale cannot be {scale!r}", "use a power of two")
        if type(growth_interval) is not int or growth_interval < 1:
            raise wrong_option(
                f"a scale cannot grow every {growth_interval!r} steps", "use 1 or more"
            )
        self.scale, self.dynamic, self.growth_interval = float(scale), dynamic, growth_interval
        self._good_steps = 0
        self._ceiling = 0.0  # the largest scale without overflow, in the latest search

    def backward(self, loss: Tensor, wrt: Any) -> Any:
        """As `graph.backward`. Raises `E_LOSS_SCALING`, or `E_NAN_INF` if the loss is at fault."""
        tensors, nesting = autodiff.varied_tensors(wrt)

        def attempt(scale: float) -> tuple[list[Tensor], list[int]]:
            with scoped(is_nested=True):
                scaled = autodiff.gradients(loss, tensors, scale)
                found = [widened(x) / scale for x in scaled]
            del scaled
            of_loss, *states = nan_tracing.states([loss, *found])
            if of_loss >= INFINITE:
                raise _failure(
                    loss, of_loss, "the loss is not finite", "E_NAN_INF", "check its inputs"
                )
            return found, states

        scale = self.scale
        found, states = attempt(scale)
        while (worst := max(states)) >= INFINITE:
            if not self.dynamic or scale <= _LOWEST:
                hint = "compute that operator in fp32" if self.dynamic else "use dynamic=True"
                problem = f"gradients overflow at a scale of {scale:g}"
                raise _failure(found[states.index(worst)], worst, problem, "E_LOSS_SCALING", hint)
            found, states = attempt(scale := scale / 2)

        lost, trial = {n for n, x in enumerate(states) if x == ZERO}, scale
        if lost and self._ceiling > scale:  # one look, for gradients that are always zero
            probed = attempt(self._ceiling)[1]
            lost = set() if all(probed[n] == ZERO for n in lost) else lost
        while lost and trial < _HIGHEST:  # up to the largest scale that helps, for the most digits
            larger, now = attempt(trial := trial * 16)
            if max(now) >= INFINITE:
                break
            self._ceiling = trial
            if back := [n for n in lost if now[n] == FINITE]:
                if not self.dynamic:
                    problem, hint = (
                        f"a gradient underflows at a scale of {scale:g}",
                        "use dynamic=True",
                    )
                    raise _failure(found[min(back)], ZERO, problem, "E_LOSS_SCALING", hint)
                found, states, scale = larger, now, trial

        self._good_steps = self._good_steps + 1 if scale == self.scale else 0
        if self.dynamic and self._good_steps >= self.growth_interval:
            scale, self._good_steps = min(2 * scale, _HIGHEST), 0
        self.scale = scale
        return nesting.unflatten(found)


def _failure(tensor: Tensor, state: int, problem: str, code: str, hint: str) -> NumericsError:
    message, where = nan_tracing.origin(tensor, state)
    return NumericsError(f"{problem}: {message}", code=code, where=where, hints=hint, phase="run")
