"""The calls on which a model is verified: the user's own, and those that are made up."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import TYPE_CHECKING

import numpy as np

from tessera_tvm.base.errors import OptionError
from tessera_tvm.runtime.signature import Signature
from tessera_tvm.runtime.structure import leaves
from tessera_tvm.verify.inputs import Example, GivenInput, given_inputs, make_inputs, sizes_of
from tessera_tvm.verify.sizes import SizeChoices, Sizes, shape_at
from tessera_tvm.verify.values import Caution, Domain, Request, make_values

if TYPE_CHECKING:
    from tessera_tvm.verify.domains import Domains


@dataclass(frozen=True)
class Given:
    """What the user says of one call. The feeds replace the example's inputs."""

    example: Example | None = None
    feeds: Sequence[GivenInput] = ()
    placeholders: Sequence[object] = ()  # the example's tensors whose values are not the user's


@dataclass(frozen=True)
class Sampling:
    """The options that choose the samples."""

    samples: Sequence[Given] = ()  # the user's calls, beside the example
    vary: bool = True  # whether to try other values and sizes too
    seed: int = 0

    @staticmethod
    def of(samples: object = None, vary: object = True, seed: object = 0) -> Sampling:
        if not isinstance(vary, bool):
            raise OptionError(f"vary cannot be {vary!r}", where="vary", hints="give True or False")
        if not isinstance(seed, Integral) or isinstance(seed, bool) or int(seed) < 0:
            hint = "give a whole number from 0 up"
            raise OptionError(f"seed cannot be {seed!r}", where="seed", hints=hint)
        return Sampling(() if samples is None else _check_samples(samples), vary, int(seed))


@dataclass(frozen=True)
class Recipe:
    """Says how to make a sample, in few enough bytes to pass between processes."""

    given: int = 0  # the position of the user's call that it starts from
    caution: Caution | None = None  # None for that call itself, with defaults for what it lacks
    sizes: tuple[tuple[str, int], ...] | None = None  # with these, even given values are varied


@dataclass(frozen=True)
class Sample:
    recipe: Recipe
    arrays: dict[int, np.ndarray]  # the caller's flat inputs, by index
    sizes: Sizes
    example: Example | None = None  # the user's own objects, if they are the whole sample
    made_up: tuple[str, ...] = ()  # the inputs of which the user gave no values

    @property
    def is_given(self) -> bool:
        return self.recipe.sizes is None and not self.made_up

    def __str__(self) -> str:
        if self.is_given:
            origin = f"given sample {self.recipe.given + 1}" if self.recipe.given else "given"
        elif len(self.made_up) == len(self.arrays):
            origin = "made up"
        else:
            origin = f"{', '.join(self.made_up)} made up" if self.made_up else "varied"
        sizes = ", ".join(f"{name}={size}" for name, size in self.sizes.items())
        return f"{origin} ({sizes})" if sizes else origin


def as_example(given: object) -> Example | None:
    """Arguments as a tuple or a dict, from any of the forms that `compile` takes."""
    if given is None or isinstance(given, Mapping):
        return None if given is None else dict(given)
    return tuple(given) if isinstance(given, tuple | list) else (given,)


def _check_samples(samples: object) -> list[Given]:
    hint = "give a list of calls, each a tuple or a dict of arguments: [(x,), (y,)]"
    if not isinstance(samples, list | tuple | Iterator):
        raise OptionError(
            f"samples cannot be a {type(samples).__name__}", where="samples", hints=hint
        )
    calls = list(samples)
    for n, call in enumerate(calls):
        if not isinstance(call, tuple | list | Mapping | Given):
            message = f"sample {n + 1} is a {type(call).__name__}, which is not a call"
            raise OptionError(message, where="samples", hints=hint)
    return [call if isinstance(call, Given) else Given(as_example(call)) for call in calls]


class Sampler:
    """Makes samples from recipes, the same in every process."""

    def __init__(
        self,
        signature: Signature,
        given: Sequence[Given],
        seed: int,
        domains: Callable[[], Domains | None],
    ) -> None:
        self.given, self._signature, self._seed = given, signature, seed
        self._find_domains = domains
        self._domains_at: dict[tuple[int, ...], dict[int, Domain]] = {}
        self._bases: dict[int, Sample] = {}

    def completions(self, given: int) -> Iterator[Recipe]:
        """A call of the user's, then other ways to make up the inputs that it lacks."""
        yield Recipe(given)
        call, base = self.given[given], self.sample(Recipe(given))
        if base.made_up:
            yield from (Recipe(given, caution) for caution in Caution)
        if base.made_up and call.example is None and not call.feeds:
            cautions = Caution.NONE, Caution.PLAIN
            yield from _recipes(SizeChoices(self._signature, base.sizes).substitutes(), cautions)

    def new_values(self, sizes: Sizes) -> Iterator[Recipe]:
        """Other values at the same sizes, from the boldest to the most cautious."""
        return _recipes([sizes], list(Caution)[:-1])

    def new_sizes(self, sizes: Sizes, caution: Caution) -> Iterator[Iterator[Recipe]]:
        """The choices for each other sample. `caution` is what the reference has accepted."""
        cautions = sorted({caution, max(caution, Caution.UNPADDED), Caution.PLAIN})
        return (_recipes(x, cautions) for x in SizeChoices(self._signature, sizes).trials())

    def sample(self, recipe: Recipe) -> Sample:
        if recipe.given not in self._bases:
            self._bases[recipe.given] = self._base(recipe.given)
        base = self._bases[recipe.given]
        if recipe.caution is None:
            return base
        specs, sizes = self._signature.inputs, dict(recipe.sizes or base.sizes)
        trees = (x for parameter in self._signature.parameters for x in leaves(parameter.tree))
        numbers = {x.value for x in trees if x.kind == "number"}
        random = np.random.default_rng([self._seed, recipe.caution, *sizes.values()])
        domains, arrays = self._domains(sizes), dict(base.arrays)
        ids = {shape_at(specs[n], sizes) for n, domain in domains.items() if not domain.is_size}
        for n, array in base.arrays.items():
            is_given, shape = specs[n].name not in base.made_up, shape_at(specs[n], sizes)
            if not is_given or (recipe.sizes is not None and n not in numbers):
                known = domains.get(n), array if is_given else None, len(shape) > 1 and shape in ids
                request = Request(specs[n].name, shape, array.dtype, *known)
                arrays[n] = make_values(request, recipe.caution, random)
        return Sample(recipe, arrays, sizes, None, base.made_up)

    def _base(self, position: int) -> Sample:
        signature, call = self._signature, self.given[position]
        arrays = make_inputs(signature, call.feeds, call.example, self._seed)
        given = given_inputs(signature, call.feeds, call.example, call.placeholders)
        made_up = tuple(signature.inputs[n].name for n in arrays if n not in given)
        sizes = sizes_of(signature, [(n, array.shape) for n, array in arrays.items()])
        example = None if call.feeds or made_up else call.example
        return Sample(Recipe(position), arrays, sizes, example, made_up)

    @cached_property
    def _analysis(self) -> Domains | None:
        return self._find_domains()

    def _domains(self, sizes: Sizes) -> dict[int, Domain]:
        key = tuple(sizes.values())
        if key not in self._domains_at:
            self._domains_at[key] = {}
            if self._analysis:
                with contextlib.suppress(ValueError, RuntimeError):  # Relax refuses these sizes
                    self._domains_at[key] = self._analysis.at(sizes)
        return self._domains_at[key]


def _recipes(choices: Sequence[Sizes], cautions: Sequence[Caution]) -> Iterator[Recipe]:
    return (Recipe(0, caution, tuple(sizes.items())) for sizes in choices for caution in cautions)
