"""The watchdog, the log, and the TESSERA_ variables."""

import logging
import os
import pickle
import signal
import threading
import time

import numpy as np
import onnx
import pytest
from tvm.relax import op as R

import tessera_tvm as tessera
from tessera_tvm.base.logging import LOG
from tests.relax_kit import module_of, noise, run

X = noise(40, 30)
LOOP = """<ir_version: 10, opset_import: ["": 18]>
g (int64 n, float[2] x) => (float[2] y) {
  y = Loop(n, , x) <body = b (int64 i, bool c, float[2] s) => (bool d, float[2] t) {
    d = Identity(c)
    t = Neg(s)
  }>
}"""
PAIR = np.float32([1, 2])


def two_steps(x):
    return R.sum(R.exp(x), 1)


@pytest.fixture
def dumped(tmp_path, monkeypatch):
    monkeypatch.setenv("TESSERA_DEBUG_DIR", str(tmp_path))
    return lambda pattern: sorted(tmp_path.glob(f"*/{pattern}"))


def test_the_watchdog_ends_a_runaway_call(tmp_path):
    model = tessera.compile(onnx.parser.parse_model(LOOP), timeout=0.2)
    model.save(tmp_path / "loop.tessera")
    for limited in (model, tessera.load(tmp_path / "loop.tessera", timeout=0.2)):
        with pytest.raises(TimeoutError, match=r"E_TIMEOUT.*0\.2 s") as caught:
            limited(1 << 60, PAIR)
        assert caught.value.location.node
        limited._frame()._arguments.timeout_ns = 60 * 10**9  # a busy machine may stall for 0.2 s
        np.testing.assert_array_equal(limited(3, PAIR), -PAIR)


def test_ctrl_c_ends_a_runaway_call():
    model = tessera.compile(onnx.parser.parse_model(LOOP), timeout=60)
    model(1, PAIR)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    clock = time.pthread_getcpuclockid(threading.get_ident())

    def interrupt(started):
        while time.clock_gettime(clock) < started + 0.2:  # CPU time, so the call is surely running
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt, args=[time.clock_gettime(clock)], daemon=True).start()
    try:
        with pytest.raises(KeyboardInterrupt) as caught:
            model(1 << 60, PAIR)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert caught.value.code == "E_TIMEOUT"
    np.testing.assert_array_equal(model(3, PAIR), -PAIR)


def test_each_log_level_adds_detail(caplog):
    seen = {}
    for level in ("WARNING", "info", "DEBUG", "TRACE"):
        caplog.clear()
        tessera.logging.set_level(level)
        run(two_steps, X)
        seen[level] = [text in caplog.text for text in ("compiled <", "fuse took", "fuse: fuse at")]
    LOG.setLevel(logging.NOTSET)
    assert [sum(found) for found in seen.values()] == [0, 1, 2, 3]
    with pytest.raises(tessera.errors.OptionError, match="E_INVALID_OPTION"):
        tessera.logging.set_level("LOUD")


def test_ir_and_objects_are_dumped(dumped, monkeypatch):
    monkeypatch.setenv("TESSERA_DEBUG_IR", "1")
    monkeypatch.setenv("TESSERA_KEEP_PTX", "1")
    run(two_steps, X)
    assert "exp_sum" in dumped("*-fuse.txt")[0].read_text() and dumped("*-target.txt")
    assert dumped("*.o")[0].read_bytes().startswith(b"\x7fELF")


def test_fusion_can_be_switched_off(monkeypatch):
    monkeypatch.setenv("TESSERA_DISABLE_FUSION", "1")
    assert len(tessera.compile(module_of(two_steps, X))._artifact.sites) == 2


def test_kernel_assertions_pass_sound_kernels(monkeypatch):
    def model(x):
        return R.nn.softmax(R.matmul(R.permute_dims(x), R.tril(x)))

    expected = run(model, X)
    monkeypatch.setenv("TESSERA_KERNEL_ASSERT", "1")
    checked = tessera.compile(module_of(model, X))
    assert "tessera_bound" in checked.inspect("target")
    np.testing.assert_array_equal(checked(X), expected)


def test_a_failed_call_dumps_its_state(dumped, monkeypatch):
    monkeypatch.setenv("TESSERA_DUMP_STATE", "1")
    with pytest.raises(tessera.errors.RuntimeError, match="tessera triage"):
        run(lambda x, i: R.take(x, i, 0), X, np.array([41]))
    monkeypatch.delenv("TESSERA_DUMP_STATE")
    assert "index 41" in tessera.triage(dumped("dump.json")[0].parent).message


@pytest.mark.parametrize(
    "name", [name for name in tessera.errors.__all__ if name.endswith("Error")]
)
def test_errors_pickle(name):
    error = getattr(tessera.errors, name)("it broke", where="here", hints=["mend it"])
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), copy.as_dict()) == (type(error), str(error), error.as_dict())
    assert error.code in tessera.errors.CODES
