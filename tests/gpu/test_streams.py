"""Streams, graphs and the user's own captures, under CUDA's interface and under HIP's."""

import ctypes
import dataclasses
import gc
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_void_p

import pytest
import torch
from torch.export import Dim

import tessera_tvm as tessera
from tessera_tvm.errors import LaunchError, TesseraError
from tessera_tvm.runtime.library import Library
from tests.gpu.spy import Spy

X = torch.linspace(-1, 1, 24).reshape(3, 8)


def function(x):
    """It has an intermediate value of a symbolic size."""
    y = (x @ x.t()).softmax(-1)
    return y, y @ x


@pytest.fixture(scope="module")
def artifact():
    options = {"dynamic_shapes": ({0: Dim.DYNAMIC},), "target": "cuda", "emulate": True}
    return tessera.compile(function, (X,), **options)._artifact


@pytest.fixture(params=["CUDA", "HIP"])
def spy(artifact, monkeypatch, request):
    return Spy(artifact, monkeypatch, request.param)


def check(results, x):
    torch.testing.assert_close([y.fetch() for y in results], list(function(x)))


def test_a_graph_has_every_launch(spy):
    for n in range(4):
        torch.testing.assert_close(spy.model(X + n), function(X + n))
    assert (spy.calls["create_graph"], spy.calls["launch_graph"]) == (1, 3)


def test_a_stored_model_whose_runtime_builds_no_graphs(spy, monkeypatch):
    monkeypatch.setattr(Library, "graph_launch", None)
    for n in range(3):
        torch.testing.assert_close(spy.model(X + n), function(X + n))
    assert not spy.calls["create_graph"]


def test_calls_on_two_streams_are_ordered_without_waiting(spy):
    x, streams = spy.tensor(X), [spy.new_stream(), spy.new_stream()]
    for spy.stream in streams * 2:
        results = spy.model(x)
    assert not spy.calls["wait_event"]
    check(results, X)
    spy.stream = streams[0]
    spy.model(x)
    spy.stream = streams[1]
    spy.fail("stream_wait", 0)  # the emulated driver must miss the event
    with pytest.raises(TesseraError, match="no event between them"):
        spy.model(x)


@pytest.mark.parametrize("warm_up", [0, 3])
def test_the_user_captures_calls(spy, warm_up):
    x, longer = spy.tensor(X), spy.tensor(X.repeat(2, 1))
    for _ in range(warm_up):
        spy.model(x)
    with spy.capture() as replay:
        first, second = spy.model(x), spy.model(longer)
    for n in range(2):
        x.store(X * n)
        replay()
        check(first, X * n)
        check(second, X.repeat(2, 1))


def test_replays_and_plain_calls_may_overlap(spy):
    x, streams = spy.tensor(X), [spy.new_stream() for _ in range(3)]
    with spy.capture() as first:
        one = spy.model(x)
    with spy.capture() as second:
        other = spy.model(x)
    first(streams[0])
    second(streams[1])
    spy.stream = streams[2]
    plain = spy.model(x)
    for spy.stream, results in zip(streams, (one, other, plain), strict=True):
        check(results, X)


def test_another_thread_and_the_collector_leave_a_capture_whole(spy):
    other = tessera.CompiledModel(spy.model._artifact)
    other(X)
    with spy.capture(), ThreadPoolExecutor(1) as pool:
        torch.testing.assert_close(pool.submit(spy.model, X).result(), function(X))
        del other
        gc.collect()


@pytest.mark.parametrize(
    ("changes", "options", "words"),
    [
        ({"checks": True}, {}, "guards"),
        ({"replayable": False}, {}, "depend on data"),
        ({}, {"timeout": 9}, "timeout"),
    ],
)
def test_a_model_that_must_wait_is_not_captured(artifact, monkeypatch, changes, options, words):
    code = dataclasses.replace(artifact.device, **changes)
    spy = Spy(dataclasses.replace(artifact, device=code), monkeypatch, **options)
    x = spy.tensor(X)
    with spy.capture(), pytest.raises(LaunchError, match=words):
        spy.model(x)
    check(spy.model(x), X)


def test_hips_last_error_is_left_as_it_was(artifact, monkeypatch):
    spy = Spy(artifact, monkeypatch, "HIP")
    with pytest.raises(TesseraError, match="cannot allocate"):
        spy.model(torch.zeros(1 << 20, 8))
    assert not spy.library.hipPeekAtLastError()
    spy.library.hipMalloc(byref(c_void_p()), ctypes.c_size_t(1 << 60))
    spy.model(X)
    assert spy.library.hipPeekAtLastError() == 2


@pytest.mark.parametrize(
    ("action", "status", "breaks"),
    [
        (lambda cu, stream, event: cu.cuStreamWaitEvent(stream, event, 0), 905, True),
        (lambda cu, stream, event: cu.cuStreamSynchronize(stream), 900, True),
        (lambda cu, stream, event: cu.cuEventSynchronize(event), 900, True),
        (lambda cu, stream, event: cu.cuMemAlloc_v2(byref(c_void_p()), c_void_p(8)), 900, True),
        (lambda cu, stream, event: cu.cuEventRecord(event, None), 906, True),
        (lambda cu, s, event: cu.cuEventRecord(event, s) or cu.cuEventQuery(event), 907, False),
    ],
)
def test_the_emulated_driver_enforces_the_rules_of_capture(
    artifact, monkeypatch, action, status, breaks
):
    spy = Spy(artifact, monkeypatch)
    cu, stream, event = spy.library, c_void_p(spy.new_stream(blocking=True)), c_void_p()
    cu.cuCtxPushCurrent_v2(None)
    assert not cu.cuEventCreate(byref(event), 0) and not cu.cuEventRecord(event, stream)
    assert not cu.cuStreamBeginCapture_v2(stream, 0)
    assert action(cu, stream, event) == status
    assert cu.cuStreamEndCapture(stream, byref(c_void_p())) == (901 if breaks else 0)
