import fcntl
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tessera_tvm
from tessera_tvm.codegen.link import find_compiler, link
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
from tests.runtime.cpp_kit import SANITIZE
from tests.system_tools import require

TRIPLE = f"{platform.machine()}-linux-gnu"
HERE, PACKAGE = Path(__file__).parent, Path(tessera_tvm.__file__).parent


@pytest.fixture(scope="session")
def kernels(tmp_path_factory):
    """Compiles kernels.c to an object file, in a folder with a space in its name."""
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


@pytest.fixture(scope="session")
def samples():
    """Maps each format version to its stored sample, which samples/make.py wrote."""
    return {int(path.stem[-1]): path for path in HERE.glob("samples/version?.tessera")}


@pytest.fixture(scope="session")
def bare_python(tmp_path_factory):
    """Returns a command that runs Python with only NumPy and Tessera, and no C compiler."""
    folder = tmp_path_factory.mktemp("bare")
    for package in (PACKAGE, *Path(np.__file__).parents[1].glob("numpy*")):
        (folder / package.name).symlink_to(package)
    return ["env", "-i", "PATH=", f"PYTHONPATH={folder}", sys.executable, "-S"]


@pytest.fixture(scope="session")
def programs(tmp_path_factory):
    """Builds the C++ example as `status` and `throwing`, and embedded.cpp, in one folder."""
    require("cmake and headers")
    return build_once(tmp_path_factory, "c++ build", build_programs)


@pytest.fixture(scope="session")
def sanitized(tmp_path_factory):
    """Builds `status` and `embedded` under ASan and UBSan, and returns their folder.

    Tests of memory use, affinity and QEMU need the plain programs.
    """
    require("cmake and headers", "sanitizers")
    return build_once(tmp_path_factory, "sanitized build", build_sanitized)


def build_once(tmp_path_factory, name, build):
    root = tmp_path_factory.getbasetemp()
    folder = (root.parent if "PYTEST_XDIST_WORKER" in os.environ else root) / name
    folder.mkdir(exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # one worker builds for all
        if not (folder / "embedded").exists():
            build(folder)
    return folder


def build_sanitized(folder):
    include = PACKAGE / "include"
    command = ["c++", "-std=c++17", *SANITIZE, "-I", include]
    # As one source file, the library compiles its headers only once.
    sources = "".join(f'#include "{x.name}"\n' for x in sorted(include.glob("*.cpp")))
    (folder / "library.cpp").write_text(sources)
    subprocess.run([*command, "-c", "library.cpp"], cwd=folder, check=True)
    example = HERE.parents[1] / "examples/cpp/main.cpp"
    for name, source in (("status", example), ("embedded", HERE / "embedded.cpp")):
        libraries = ["library.o", "-lz", "-ldl", "-pthread"]
        subprocess.run([*command, source, *libraries, "-o", name], cwd=folder, check=True)


def build_programs(folder):
    include, warnings = PACKAGE / "include", ["-Wall", "-Wextra", "-Wpedantic", "-Werror"]
    configure = ["cmake", "-S", HERE.parents[1] / "examples/cpp", "-B", folder]
    configure += [f"-DTessera_DIR={include}", f"-DCMAKE_CXX_FLAGS={' '.join(warnings)}"]
    configure.append("-DCMAKE_UNITY_BUILD=ON")  # which compiles the headers only once
    for name, throws in (("status", "OFF"), ("throwing", "ON")):
        subprocess.run([*configure, f"-DTESSERA_EXCEPTIONS={throws}"], check=True)
        subprocess.run(["cmake", "--build", folder, "--parallel", "2"], check=True)
        shutil.move(folder / "run_model", folder / name)
    flags = ["-std=c++17", "-fno-exceptions", *warnings, "-I", include, "-o", folder / "embedded"]
    libraries = [folder / "libtessera.a", "-lz", "-ldl", "-pthread"]
    subprocess.run(["c++", *flags, HERE / "embedded.cpp", *libraries], check=True)
