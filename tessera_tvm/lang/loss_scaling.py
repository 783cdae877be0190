"""Loss scaling, which keeps float16 gradients within their range."""

import math
from typing import Any

from tessera_tvm.lang import autodiff
from tessera_tvm.lang.errors import option_error
from tessera_tvm.lang.nan_tracing import FINITE, INFINITE, ZERO, error_for, statuses
from tessera_tvm.lang.operands import widen
from tessera_tvm.lang.scope import deferred
from tessera_tvm.lang.tensors import Tensor

_LOWEST, _HIGHEST = 2.0**-14, 2.0**60
_CODE = "E_LOSS_SCALING"


def _attempt(loss: Tensor, wrt: list[Tensor], scale: float) -> tuple[list[Tensor], list[int]]:
    """Returns the gradients that one scale gives, already divided by it, and their statuses."""
    with deferred():
        found = [widen(x) / scale for x in autodiff.gradients(loss, wrt, scale)]
    of_loss, *of_gradients = statuses([loss, *found])
    if of_loss >= INFINITE:
        raise error_for(loss, of_loss, "the loss is not finite: ", "E_NAN_INF", "check its inputs")
    return found, of_gradients


class LossScaler:
    """Takes gradients of `scale` times the loss, and divides them by the scale in float32.

    If `dynamic`, an overflow halves the scale, and a gradient that vanishes raises it. The
    gradients are then computed again, so no step is lost. The scale also doubles after
    `growth_interval` steps without a change.
    """

    def __init__(
        self, scale: float = 2.0**15, dynamic: bool = True, growth_interval: int = 2000
    ) -> None:
        if not (isinstance(scale, int | float) and 0 < scale < math.inf):
            raise option_error(f"a loss scale cannot be {scale!r}", "use a power of two")
        if type(growth_interval) is not int or growth_interval < 1:
            message = f"a scale cannot grow every {growth_interval!r} steps"
            raise option_error(message, "use 1 or more")
        self.scale, self.dynamic, self.growth_interval = float(scale), dynamic, growth_interval
        self._good_steps = 0
        self._ceiling = 0.0  # the largest scale without overflow in the latest search

    def backward(self, loss: Tensor, wrt: object) -> Any:
        """Works as `graph.backward`. Raises `E_LOSS_SCALING`, or `E_NAN_INF` for a bad loss."""
        tensors, nesting = autodiff.flatten_wrt(wrt)
        scale = self.scale
        found, states = _attempt(loss, tensors, scale)
        while (worst := max(states)) >= INFINITE:
            if not self.dynamic or scale <= _LOWEST:
                hint = "compute that operator in fp32" if self.dynamic else "use dynamic=True"
                problem = f"gradients overflow at a scale of {scale:g}: "
                raise error_for(found[states.index(worst)], worst, problem, _CODE, hint)
            found, states = _attempt(loss, tensors, scale := scale / 2)

        vanished, trial = {n for n, x in enumerate(states) if x == ZERO}, scale
        if vanished and self._ceiling > scale:  # one probe rules out gradients that are truly zero
            probed = _attempt(loss, tensors, self._ceiling)[1]
            vanished = set() if all(probed[n] == ZERO for n in vanished) else vanished
        while vanished and trial < _HIGHEST:  # the largest scale that helps keeps the most digits
            larger, larger_states = _attempt(loss, tensors, trial := trial * 16)
            if max(larger_states) >= INFINITE:
                break
            self._ceiling = trial
            if recovered := [n for n in vanished if larger_states[n] == FINITE]:
                if not self.dynamic:
                    problem = f"a gradient underflows at a scale of {scale:g}: "
                    raise error_for(found[min(recovered)], ZERO, problem, _CODE, "use dynamic=True")
                found, scale = larger, trial

        self._good_steps = self._good_steps + 1 if scale == self.scale else 0
        if self.dynamic and self._good_steps >= self.growth_interval:
            scale, self._good_steps = min(2 * scale, _HIGHEST), 0
        self.scale = scale
        return nesting.unflatten(found)
