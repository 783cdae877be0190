"""Tests the cache of pages against a plain array for each sequence."""

import copy
import pickle

import numpy as np
import pytest

from tessera_tvm.base.errors import TesseraError
from tessera_tvm.generation.paged_cache import PagedCache, page_shape

SHAPE = page_shape([(2, 6, 4), (1, 4, 4)])
WIDTH = 28


def entries(count, seed=0):
    return np.random.default_rng(seed).standard_normal((count, WIDTH), np.float32)


def filled(count):
    cache = PagedCache(SHAPE, "float32")
    cache.append([sequence := cache.add()], [count], entries(count))
    return cache, sequence


def test_random_use_matches_separate_arrays():
    random, cache, expected = np.random.default_rng(0), PagedCache(SHAPE, "float32"), {}
    for step in range(400):
        if len(expected) < 2:
            expected[cache.add()] = entries(0)
        sequences = list(expected)
        one, action = sequences[random.integers(len(sequences))], random.integers(8)
        if action == 0:
            expected[cache.fork(one)] = expected[one]
        elif action == 1:
            cache.free(one)
            del expected[one]
        elif action == 2:
            cache.truncate(one, length := random.integers(one.length + 1))
            expected[one] = expected[one][:length]
        elif action == 3:
            parents = random.integers(len(sequences), size=random.integers(1, 6))
            contents = [expected[sequences[n]] for n in parents]
            expected = dict(zip(cache.reorder(sequences, parents), contents, strict=True))
        elif action == 4:
            cache, expected = pickle.loads(pickle.dumps((cache, expected)))
        else:
            counts = random.choice([0, 1, 1, 5, 40], len(sequences)).tolist()
            cache.append(sequences, counts, new := entries(sum(counts), step))
            for sequence, part in zip(sequences, np.split(new, np.cumsum(counts)), strict=False):
                expected[sequence] = np.concatenate([expected[sequence], part])
        for sequence, contents in expected.items():
            np.testing.assert_array_equal(cache.read(sequence), contents)
        assert cache.pages_in_use == len({page for x in expected for page in x.pages})


def test_beams_share_all_but_their_last_page():
    cache, prompt = filled(100)
    beams = cache.reorder([prompt], [0] * 4)
    assert cache.pages_in_use == 7
    cache.append(beams, [1] * 4, entries(4))
    assert cache.pages_in_use == 6 + 4


def test_the_index_arrays_of_a_step():
    cache, long = filled(17)
    sequences = [cache.add(), long]
    assert cache.table(sequences, [3, 1]).tolist() == [[3, 0, 0, 0], [1, 17, *long.pages]]
    assert cache.positions(sequences, [3, 1]).tolist() == [0, 1, 2, 17]


def test_a_copy_is_independent_and_holds_no_forgotten_token():
    cache, sequence = filled(40)
    cache.truncate(sequence, 20)
    saved = pickle.dumps(cache)
    assert entries(40)[19, :2].tobytes() in saved
    assert not any(row[:2].tobytes() in saved for row in entries(40)[20:])
    other, twin = copy.deepcopy((cache, sequence))
    other.truncate(twin, 3)
    other.append([twin], [5], entries(5, seed=1))
    np.testing.assert_array_equal(cache.read(sequence), entries(40)[:20])


MISTAKES = {
    "too few entries": lambda cache, x: cache.append([x], [2], entries(1)),
    "a negative count": lambda cache, x: cache.append([x, cache.add()], [2, -1], entries(1)),
    "a repeated sequence": lambda cache, x: cache.append([x, x], [1, 1], entries(2)),
    "a foreign sequence": lambda cache, x: cache.append([x, filled(1)[1]], [1, 1], entries(2)),
    "a missing count": lambda cache, x: cache.table([x], []),
    "a longer truncation": lambda cache, x: cache.truncate(x, 21),
    "a missing parent": lambda cache, x: cache.reorder([x], [0, 1]),
    "no memory": lambda cache, x: cache.reserve(1 << 60),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_refused_and_changes_nothing(name):
    cache, sequence = filled(20)
    with pytest.raises(TesseraError):
        MISTAKES[name](cache, sequence)
    np.testing.assert_array_equal(cache.read(sequence), entries(20))
    assert cache.pages_in_use == 2
