"""Reverse-mode differentiation, from a tape to a tape. That one can be differentiated in turn."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

import torch

from tessera_tvm.lang import dtypes, primitives
from tessera_tvm.lang.operators import Definition, Op, typed
from tessera_tvm.lang.tape import Tape, Writer, as_op


@lru_cache(maxsize=4096)
def pullback(op: Op, wanted: tuple[int, ...], given: tuple[int, ...]) -> Op:
    """From the operands and the gradients of the `given` results, to those of the `wanted`."""
    forward, count = op.definition, len(op.operands)

    def gradients(*values: Any, **parameters: Any) -> list[Any]:
        operands, seeds = values[:count], values[count:]
        if forward.gradients:
            found = forward.gradients(*seeds, *operands, **parameters)
            return [found[n] for n in wanted]

        def of_wanted(*varied: Any) -> list[Any]:
            replaced = dict(enumerate(operands)) | dict(zip(wanted, varied, strict=True))
            results = forward.function(*replaced.values(), **parameters)
            return [results[n] for n in given] if isinstance(results, tuple | list) else [results]

        return list(torch.func.vjp(of_wanted, *(operands[n] for n in wanted))[1](list(seeds)))

    operands = op.operands + tuple(op.results[n].gradient for n in given)
    results = tuple(op.operands[n].gradient for n in wanted)
    definition = Definition(gradients, f"gradient of {forward.name}")
    return Op(definition, op.parameters, operands, results, origin=(op, wanted, given))


class _Sweep:
    def __init__(self, writer: Writer, varied: Iterable[int]) -> None:
        self.writer, self.varied = writer, set(varied)
        self.gradients: dict[int, int] = {}

    def emit(self, step: int, definition: Definition, *operands: int, **parameters: Any) -> int:
        """One more operator, at the place of a step."""
        writer = self.writer
        op = typed(definition, tuple(writer.specs[x] for x in operands), *parameters.items())
        return writer.add(op, operands, writer.steps[step][2], writer.places[step])[0]

    def accumulate(self, step: int, values: Iterable[int], gradients: Iterable[int]) -> None:
        for value, gradient in zip(values, gradients, strict=True):
            if value in self.gradients:
                gradient = self.emit(step, primitives.add, self.gradients[value], gradient)
            self.gradients[value] = gradient

    def run(self, steps: range) -> None:
        writer = self.writer
        for step in steps:
            op, operands, _ = writer.steps[step]
            if not op.definition.is_constant and not self.varied.isdisjoint(operands):
                results = writer.results[step]
                self.varied.update(x for x in results if dtypes.is_inexact(writer.specs[x].dtype))
        for step in reversed(steps):
            self._reverse(step)

    def _reverse(self, step: int) -> None:
        writer = self.writer
        (op, operands, hint), results = writer.steps[step], writer.results[step]
        given = tuple(n for n, x in enumerate(results) if x in self.gradients)
        wanted = tuple(n for n, x in enumerate(operands) if x in self.varied)
        if not given or not wanted or op.definition.is_constant:
            return
        seeds = [self.gradients[results[n]] for n in given]
        if op.definition.gradient_passes:
            self.accumulate(step, operands[:1], seeds)
        elif op.definition.transpose:
            definition, parameters = op.definition.transpose(op)
            model = operands[:1] if definition.placement else ()
            if 0 in wanted:
                gradient = self.emit(step, definition, *seeds, *model, **parameters)
                self.accumulate(step, operands[:1], [gradient])
        elif op.tape:  # a checkpoint; the copies keep its second run apart from its first
            count = op.parameters["recomputed"]
            copies = [self.emit(step, primitives.stored, x) for x in operands[:count]]
            start = len(writer.steps) - count
            again = writer.inline(op.tape, [*copies, *operands[count:]], keep_checkpoints=True)
            steps = range(start, len(writer.steps))
            self.accumulate(step, (again[n] for n in given), seeds)
            self.run(steps)
        else:
            found = writer.add(
                pullback(op, wanted, given), (*operands, *seeds), hint, writer.places[step]
            )
            self.accumulate(step, (operands[n] for n in wanted), found)


@lru_cache(maxsize=256)
def reverse(tape: Tape, count: int) -> Op:
    """The tape's first `count` outputs are differentiated, with respect to its others.

    The operator takes the tape's inputs, then a gradient for each of those `count`.
    """
    seeds = tuple(spec.gradient for spec in as_op(tape, "").results[:count])
    writer = Writer(tape.inputs + seeds)
    outputs: Sequence[int] = writer.inline(tape, range(len(tape.inputs)), keep_checkpoints=True)
    sweep, steps = _Sweep(writer, outputs[count:]), range(len(writer.steps))
    sweep.accumulate(-1, outputs[:count], range(len(tape.inputs), len(writer.inputs)))
    sweep.run(steps)

    def gradient(value: int) -> int:
        if value in sweep.gradients:
            return sweep.gradients[value]
        dtype, shape = writer.specs[value].gradient
        return sweep.emit(-1, primitives.full, shape=shape, value=0, dtype=dtype)

    return as_op(writer.finish([gradient(x) for x in outputs[count:]]), "backward")
