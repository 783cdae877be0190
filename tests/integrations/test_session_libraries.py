"""Whole libraries under `session.install()`, against the same libraries on ONNX Runtime."""

import importlib.util
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

# By the name of a function in libraries.py, and of the module that it needs: what to install.
PACKAGES = {
    "fastembed": "fastembed",
    "optimum": "'sentence-transformers[onnx]'",
    "piper": "piper-tts",
    "rapidocr": "rapidocr",
    "silero_vad": "silero-vad",
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PACKAGES)
def test_a_library_gives_the_same_results(name, tmp_path):
    if not importlib.util.find_spec(name):
        pytest.skip(f"needs: pip install {PACKAGES[name]}")

    def results(side):
        script = Path(__file__).with_name("libraries.py")
        subprocess.run([sys.executable, script, name, side, tmp_path / side], check=True)
        return pickle.loads((tmp_path / side).read_bytes())

    ours = results("tessera")
    for key, expected in results("real").items():
        if np.asarray(expected).dtype.kind == "f":
            np.testing.assert_allclose(ours[key], expected, rtol=0, atol=1e-4, err_msg=key)
        else:
            np.testing.assert_array_equal(ours[key], expected, key)
