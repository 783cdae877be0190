"""Copies and pickles of compiled models."""

import copy
import dataclasses
import pickle
import subprocess

import numpy as np
import pytest

import tessera_tvm as tessera
from tessera_tvm.runtime import host
from tessera_tvm.runtime.signature import Parameter, Symbol, TensorSpec, Tree
from tessera_tvm.runtime.structure import ClassName

X = np.arange(1, 5, dtype=np.float32)


def through_pickle(value):
    return pickle.loads(pickle.dumps(value))


each_way = pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, through_pickle])


@pytest.fixture
def tripling(artifact):
    """Each call triples its state, and returns that in a class that has no importable name."""

    @dataclasses.dataclass
    class Result:
        y: np.ndarray

    signature = dataclasses.replace(
        artifact.signature,
        inputs=(TensorSpec("x", "float32", (4,)), artifact.signature.inputs[1]),
        symbols=(Symbol("n", 4, 4),),
        state=((0, "x"),),
        updates=((0, 0),),
        parameters=(Parameter("mode", Tree("tensor", 1)),),
        result=Tree("object", ClassName.of(Result), (Tree("tensor", 0),), ("y",)),
    )
    changed = dataclasses.replace(artifact, signature=signature, state=(X,))
    return tessera.CompiledModel(changed, threads=3, timeout=50)


@each_way
def test_a_copy_goes_on_from_the_present_state_alone(tripling, duplicate):
    first = tripling(0)
    other = duplicate(tripling)
    assert [other(0).y[0], other(0).y[0], tripling(0).y[0]] == [9, 27, 9]
    assert type(other(0)) is type(first)
    assert other.threads == 3


@each_way
def test_a_copy_keeps_the_timeout(samples, duplicate):
    with pytest.raises(tessera.errors.TimeoutError):
        duplicate(tessera.load(samples[1], timeout=1e-9))(np.array([1]))


@each_way
@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_copy_holds_all_that_the_model_does(samples, tmp_path, duplicate, version):
    model = tessera.load(samples[version], mmap=True)
    model.save(tmp_path / "model")
    duplicate(model).save(tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == (tmp_path / "model").read_bytes()
    assert duplicate(model)(np.array([2, 1]))[0].tolist() == [4, 2]


def test_the_variant_is_chosen_where_it_is_unpickled(samples, monkeypatch):
    data = pickle.dumps(tessera.load(samples[3]))
    monkeypatch.setattr(host, "_cpu_flags", frozenset)
    assert pickle.loads(data).targets[0] == "cpu:x86-64"


def test_a_spawned_process_needs_only_numpy(tripling, bare_python):
    script = """
import multiprocessing, pickle, sys
with multiprocessing.get_context("spawn").Pool(1) as pool:
    print(pool.apply(pickle.load(sys.stdin.buffer), (0,)).y)
"""
    tripling(0)
    printed = subprocess.check_output([*bare_python, "-c", script], input=pickle.dumps(tripling))
    assert printed.decode().strip() == str(9 * X)
