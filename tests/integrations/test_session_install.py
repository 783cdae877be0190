"""`session.install()`, with and without the real ONNX Runtime."""

import pickle
import subprocess
import sys
import types
import warnings

import numpy as np
import onnxruntime
import pytest
from onnx import parser

from tessera_tvm import errors, session
from tessera_tvm.verify import onnx_reference
from tests.caching.kit import output_of

MODEL = parser.parse_model("""
    <ir_version: 9, opset_import: ["": 18]> net (float[n] x) => (float[n] y) { y = Neg(x) }
""")
DATA, FEED = MODEL.SerializeToString(), {"x": np.ones(2, "f")}
LIBRARY = """
import onnxruntime as ort
from onnxruntime import InferenceSession as Session, SessionOptions

class Subclass(ort.InferenceSession):
    def __init__(self, data):
        super().__init__(data, ort.SessionOptions())
        self.calls = 0

    def run(self, *arguments):
        self.calls += 1
        return super().run(*arguments)

class Explicit(Session):
    def __init__(self, data):
        ort.InferenceSession.__init__(self, data)

def makers(held=Session):
    by_name = lambda data: Session(data, SessionOptions())
    return ort.InferenceSession, by_name, held, Subclass, Explicit
"""


@pytest.fixture(autouse=True)
def shared_cache(records, tmp_path_factory, monkeypatch):
    """Lets the tests share one compile of the model, and undoes any `install`."""
    monkeypatch.setenv("TESSERA_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "install"))
    warnings.filterwarnings("ignore", "sessions made before")  # by other tests
    yield
    session.uninstall()


@pytest.fixture
def library(monkeypatch):
    monkeypatch.setitem(sys.modules, "library", module := types.ModuleType("library"))
    exec(LIBRARY, vars(module))
    return module


def test_a_library_that_is_already_imported_moves_and_moves_back(library):
    before = dict(vars(onnxruntime)), dict(vars(library))
    session.install()
    session.install()
    for make in library.makers():
        made = pickle.loads(pickle.dumps(make(DATA)))
        assert isinstance(made, session.InferenceSession) and not hasattr(made, "_sess")
        assert made.run(None, FEED)[0].tolist() == [-1, -1] and getattr(made, "calls", 1) == 1
    session.uninstall()
    assert (vars(onnxruntime), vars(library)) == before
    assert not any(isinstance(make(DATA), session.InferenceSession) for make in library.makers())


def test_what_cannot_move_is_named(library, tmp_path):
    (tmp_path / "early.onnx").write_bytes(DATA)
    early = onnxruntime.InferenceSession(tmp_path / "early.onnx")
    options = onnxruntime.SessionOptions()
    with pytest.warns(RuntimeWarning, match=r"stay on ONNX Runtime.*early\.onnx"):
        session.install()
    assert early.run(None, FEED)[0].tolist() == [-1, -1]
    with pytest.raises(errors.OptionError, match=r"call install\(\) before making options"):
        onnxruntime.InferenceSession(DATA, options)


def test_options_reach_every_session():
    with pytest.raises(errors.OptionError, match="no precision"):
        session.install(precision="int3")
    assert onnxruntime.InferenceSession is not session.InferenceSession
    session.install(timeout=50)
    with pytest.warns(UserWarning, match="no option 'session_options'"):
        made = onnxruntime.InferenceSession(DATA, session_options=None)
    assert made._runner._request.timeout == 50


def test_verification_keeps_the_real_onnx_runtime():
    session.install()
    runner = onnx_reference.Runner(MODEL)
    assert runner.name == "ONNX Runtime" and runner(FEED)[0].tolist() == [-1, -1]
    assert not isinstance(runner._session, session.InferenceSession)
    assert type(runner._session._sess).__module__.startswith("onnxruntime.capi")


def test_verification_does_not_use_the_stand_in(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    before = {name: x for name, x in sys.modules.items() if name.startswith("onnxruntime")}
    session.install()
    assert sys.modules["onnxruntime"].InferenceSession is session.InferenceSession
    assert onnx_reference.Runner(MODEL).name == "ONNX's reference evaluator"
    session.uninstall()
    assert {name: x for name, x in sys.modules.items() if name.startswith("onnxruntime")} == before


PROGRAM = """
import importlib.machinery, importlib.metadata, importlib.util, multiprocessing, sys

class WithoutOnnxRuntime(importlib.machinery.PathFinder):
    @classmethod
    def find_spec(cls, name, *rest):
        return None if name == "onnxruntime" else super().find_spec(name, *rest)

    @classmethod
    def find_distributions(cls, context):
        return [] if context.name == "onnxruntime" else super().find_distributions(context)

if sys.argv[2] == "absent":
    sys.meta_path[sys.meta_path.index(importlib.machinery.PathFinder)] = WithoutOnnxRuntime

def work(path):
    import onnxruntime
    from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

    assert importlib.util.find_spec("onnxruntime")
    assert importlib.metadata.version("onnxruntime") == onnxruntime.__version__
    made = onnxruntime.InferenceSession(path, onnxruntime.SessionOptions())
    try:
        made.run(None, {})
    except InvalidArgument as error:
        loaded = sorted({"onnx", "torch", "tvm"} & sys.modules.keys())
        return type(made).__module__[:7], made.run(None, {"x": [2]})[0].item(), error.code, loaded

if __name__ == "__main__":
    import tessera_tvm.session

    tessera_tvm.session.install()
    with multiprocessing.get_context(sys.argv[3]).Pool(1) as pool:
        assert pool.apply(work, [sys.argv[1]]) == work(sys.argv[1])
    print(work(sys.argv[1]))
    tessera_tvm.session.uninstall()
    print(importlib.util.find_spec("onnxruntime") is not None)
"""


@pytest.mark.parametrize(
    ("real", "method"),
    [("absent", "spawn"), pytest.param("present", "forkserver", marks=pytest.mark.extended)],
)
def test_a_new_program_and_its_workers(tmp_path, real, method):
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "net.onnx").write_bytes(DATA)
    session.InferenceSession(tmp_path / "net.onnx")
    command = [sys.executable, tmp_path / "program.py", tmp_path / "net.onnx", real, method]
    assert output_of(subprocess.Popen(command, stdout=subprocess.PIPE, text=True)).splitlines() == [
        "('tessera', -2.0, 'E_LAUNCH_INVALID_ARGUMENT', [])",
        str(real == "present"),
    ]


@pytest.mark.extended
def test_onnx_runtimes_quantizer_calibrates_on_tessera(tmp_path):
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        feeds = iter([{"x": np.linspace(-1, 1, 4, dtype="f")[None]}])

        def get_next(self):
            return next(self.feeds, None)

    model = parser.parse_model("""<ir_version: 9, opset_import: ["": 18]>
        net (float[1, 4] x) => (float[1, 1] y) <float[4, 1] w = {1, 2, 3, 4}> { y = MatMul(x, w) }
    """)
    (tmp_path / "net.onnx").write_bytes(model.SerializeToString())
    session.install()
    quantization.quantize_static(tmp_path / "net.onnx", tmp_path / "small.onnx", Reader())
    made = onnxruntime.InferenceSession(tmp_path / "small.onnx")
    np.testing.assert_allclose(made.run(None, {"x": [[0, 0, 0, 0.5]]})[0], [[2]], atol=0.05)
