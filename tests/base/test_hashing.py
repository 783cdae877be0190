"""Tests that digests follow an array's contents, and nothing else."""

import ml_dtypes
import numpy as np
import pytest

from tessera_tvm.base.hashing import array_digest, digest

VALUES = np.arange(24, dtype="float32").reshape(4, 6)


def test_a_buffer_has_the_digest_of_its_bytes():
    assert digest(VALUES.data) == digest(VALUES.tobytes()) != digest(b"")


@pytest.mark.parametrize("view", [VALUES.T, VALUES[:, 0], VALUES[::-1], VALUES[0, 0, ...]])
def test_the_order_in_memory_makes_no_difference(view):
    assert array_digest(view) == array_digest(view.copy())


def test_values_shapes_and_dtypes_make_a_difference():
    dtypes = ["int32", ">f4", ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]
    arrays = [VALUES, VALUES + 1, VALUES.ravel(), VALUES[:0], *map(VALUES.view, dtypes)]
    arrays += [np.array(["a"], object), np.array(["b"], object), np.array(["a"])]
    assert len(set(map(array_digest, arrays))) == len(arrays)
