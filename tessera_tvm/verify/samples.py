"""Makes the samples that a model is verified on: the user's own calls, and variations of them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from tessera_tvm.base.errors import OptionError
from tessera_tvm.base.options import check_flag, check_number
from tessera_tvm.runtime.signature import Signature
from tessera_tvm.runtime.structure import leaves
from tessera_tvm.verify.inputs import (
    Example,
    GivenInput,
    as_example,
    made_up_inputs,
    make_inputs,
    sizes_of,
)
from tessera_tvm.verify.sizes import SizeChoices, Sizes, shape_at
from tessera_tvm.verify.values import InputInfo, Restriction, ValueRange, varied_array


@dataclass(frozen=True)
class GivenCall:
    """One call that the user describes. `inputs` take the place of the example's."""

    example: Example | None = None
    inputs: Sequence[GivenInput] = ()
    placeholders: Sequence[object] = ()  # the example's tensors whose values were made up

    @property
    def is_empty(self) -> bool:
        return self.example is None and not self.inputs


@dataclass(frozen=True)
class Sampling:
    """The user's options that choose the samples."""

    samples: Sequence[GivenCall] = ()  # the user's calls, in addition to the example
    vary: bool = True  # whether to try other values and sizes too
    seed: int = 0

    @staticmethod
    def checked(samples: object = None, vary: object = True, seed: int = 0) -> Sampling:
        check_number("seed", seed, 0, whole=True)
        calls = () if samples is None else check_samples(samples)
        return Sampling(calls, check_flag("vary", vary), int(seed))


def check_samples(samples: object) -> list[GivenCall]:
    hint = "give a list of calls, each a tuple or a dict of arguments: [(x,), (y,)]"
    if not isinstance(samples, list | tuple | Iterator):
        message = f"samples cannot be a {type(samples).__name__}"
        raise OptionError(message, where="samples", hints=hint)
    calls = list(samples)
    for n, call in enumerate(calls):
        if not isinstance(call, tuple | list | Mapping | GivenCall):
            message = f"sample {n + 1} is a {type(call).__name__}, which is not a call"
            raise OptionError(message, where="samples", hints=hint)
    return [call if isinstance(call, GivenCall) else GivenCall(as_example(call)) for call in calls]


@dataclass(frozen=True)
class SampleSpec:
    """Identifies a sample in a few bytes, so that another process can make the same one."""

    call: int = 0  # the position of the user's call that the sample starts from
    restriction: Restriction | None = None  # None is that call itself, with defaults for any gaps
    sizes: tuple[tuple[str, int], ...] | None = None  # if set, the user's values are varied too


@dataclass(frozen=True)
class Sample:
    spec: SampleSpec
    arrays: dict[int, np.ndarray]  # the flat inputs that a caller passes, by index
    sizes: Sizes
    example: Example | None = None  # the user's own objects, if they are the whole sample
    made_up: tuple[str, ...] = ()  # the inputs for which the user gave no values

    @property
    def is_given(self) -> bool:
        return self.spec.sizes is None and not self.made_up

    def named_arrays(self, signature: Signature) -> dict[str, np.ndarray]:
        return {signature.inputs[n].name: array for n, array in self.arrays.items()}

    def __str__(self) -> str:
        if self.is_given:
            origin = f"given sample {self.spec.call + 1}" if self.spec.call else "given"
        elif len(self.made_up) == len(self.arrays):
            origin = "made up"
        else:
            origin = f"{', '.join(self.made_up)} made up" if self.made_up else "varied"
        sizes = ", ".join(f"{name}={size}" for name, size in self.sizes.items())
        return f"{origin} ({sizes})" if sizes else origin


@dataclass
class Sampler:
    """Proposes samples, and makes each one from its spec with the same values in every process."""

    signature: Signature
    calls: Sequence[GivenCall]
    seed: int
    ranges_at: Callable[[Sizes], Mapping[int, ValueRange]]  # the valid values of each input

    def __post_init__(self) -> None:
        self._given_sample = cache(self._make_given_sample)

    def completions(self, position: int) -> Iterator[SampleSpec]:
        """Yields other ways to make up the inputs that one of the user's calls lacks."""
        yield from (SampleSpec(position, restriction) for restriction in Restriction)
        if self.calls[position].is_empty:
            choices = SizeChoices(self.signature, self._given_sample(position).sizes)
            yield from _specs(choices.substitutes(), [Restriction.NONE, Restriction.PLAIN])

    def new_values(self, sizes: Sizes) -> Iterator[SampleSpec]:
        """Yields other values at the same sizes, from the least restricted to the most."""
        return _specs([sizes], list(Restriction)[:-1])

    def new_sizes(self, sizes: Sizes, accepted: Restriction) -> Iterator[Iterator[SampleSpec]]:
        """Yields each size variation's candidates, at least as restricted as `accepted`."""
        restrictions = sorted({accepted, max(accepted, Restriction.UNPADDED), Restriction.PLAIN})
        return (_specs(x, restrictions) for x in SizeChoices(self.signature, sizes).variations())

    def sample(self, spec: SampleSpec) -> Sample:
        base = self._given_sample(spec.call)
        if spec.restriction is None:
            return base
        inputs, sizes = self.signature.inputs, dict(spec.sizes or base.sizes)
        trees = (x for parameter in self.signature.parameters for x in leaves(parameter.tree))
        numbers = {x.value for x in trees if x.kind == "number"}
        random = np.random.default_rng([self.seed, spec.restriction, *sizes.values()])
        ranges, arrays = self.ranges_at(sizes), dict(base.arrays)
        index_shapes = {shape_at(inputs[n], sizes) for n, x in ranges.items() if not x.is_size}
        for n, array in base.arrays.items():
            name, shape = inputs[n].name, shape_at(inputs[n], sizes)
            example = None if name in base.made_up else array
            if example is None or (spec.sizes is not None and n not in numbers):
                matches_indices = len(shape) > 1 and shape in index_shapes
                info = InputInfo(name, shape, array.dtype, ranges.get(n), example, matches_indices)
                arrays[n] = varied_array(info, spec.restriction, random)
        return Sample(spec, arrays, sizes, None, base.made_up)

    def _make_given_sample(self, position: int) -> Sample:
        signature, call = self.signature, self.calls[position]
        arrays = make_inputs(signature, call.inputs, call.example, self.seed)
        made_up = made_up_inputs(signature, call.inputs, call.example, call.placeholders)
        sizes = sizes_of(signature, [(n, array.shape) for n, array in arrays.items()])
        example = None if call.inputs or made_up else call.example
        return Sample(SampleSpec(position), arrays, sizes, example, made_up)


def _specs(choices: Sequence[Sizes], restrictions: Sequence[Restriction]) -> Iterator[SampleSpec]:
    return (SampleSpec(0, x, tuple(sizes.items())) for sizes in choices for x in restrictions)
