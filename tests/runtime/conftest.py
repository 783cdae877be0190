import platform
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tessera_tvm.compiler.link import find_compiler, link
from tessera_tvm.errors import Location
from tessera_tvm.runtime.artifact import Artifact, Machine, Site, allocate_weights
from tessera_tvm.runtime.model import CompiledModel
from tessera_tvm.runtime.signature import (
    Parameter,
    Signature,
    Symbol,
    SymbolicDim,
    TensorSpec,
    Tree,
)

TRIPLE = f"{platform.machine()}-linux-gnu"


@pytest.fixture(scope="session")
def kernels(tmp_path_factory):
    """kernels.c as an object file, in a folder with a space in its name."""
    output = tmp_path_factory.mktemp("with space") / "kernels.o"
    source = Path(__file__).with_name("kernels.c")
    subprocess.run([*find_compiler(TRIPLE), "-O1", "-fPIC", "-c", source, "-o", output], check=True)
    return output


@pytest.fixture(scope="session")
def artifact(kernels):
    """model(x, mode) gives 3 * x and the positive part of that. kernels.c lists the modes."""
    weights = allocate_weights(4)
    weights.view(np.float32)[0] = 3
    n = SymbolicDim("n")
    signature = Signature(
        inputs=(TensorSpec("x", "float32", (n,)), TensorSpec("mode", "int64", ())),
        outputs=(TensorSpec("y", "float32", (None,)), TensorSpec("kept", "float32", (None,))),
        parameters=(Parameter("x", Tree("tensor", 0)), Parameter("mode", Tree("tensor", 1))),
        result=Tree("tuple", children=(Tree("tensor", 0), Tree("tensor", 1))),
        symbols=(Symbol("n", 0, 1 << 24),),
    )
    sites = (
        Site("scale", (Location("net.py", 3),)),
        Site("keep", (Location("net.py", 7),), "E_ILLEGAL_ADDRESS", "index {value}", "clamp it"),
    )
    machine = Machine("test", TRIPLE, ())
    library = link([kernels], TRIPLE)
    return Artifact("triple", signature, library, weights, (), 8, sites, machine, "{} IR".format)


@pytest.fixture
def model(artifact):
    return CompiledModel(artifact, threads=3)
