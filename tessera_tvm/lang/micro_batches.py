"""Which examples of a batch a pipeline's stage is working on."""

from __future__ import annotations

from typing import NamedTuple

from tessera_tvm.base.errors import TesseraError
from tessera_tvm.lang.scope import Place, mistake
from tessera_tvm.lang.tensors import Tensor


class MicroBatch(NamedTuple):
    number: int
    among: int
    batch: int  # the examples in all of them

    @property
    def _span(self) -> slice:
        return slice(*(self.batch * n // self.among for n in (self.number, self.number + 1)))

    @property
    def size(self) -> int:
        return self._span.stop - self._span.start

    def of(self, x: Tensor) -> Tensor:
        """Examples are dealt in turn if they divide evenly, so a sharded batch stays in place."""
        if self.batch % self.among:
            return x[self._span]
        return x.reshape(self.size, self.among, *x.shape[1:])[:, self.number]


def repeated_numbers(place: Place) -> TesseraError:
    return mistake(
        f"every micro-batch of the pipeline would draw the same numbers at {place.location()}",
        "draw them outside the pipeline, and give them to it as an input",
        "E_GRAPH_INVALID",
    )
