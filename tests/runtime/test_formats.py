"""The samples of each format version, whole and damaged, in Python and in C++."""

import json
import mmap
import re
import shutil
import struct
import subprocess
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import tessera_tvm as tessera
from tessera_tvm.errors import ArtifactError
from tessera_tvm.runtime import container, cpu_features, host
from tessera_tvm.runtime.artifact import LEVELS, Machine
from tests.runtime.cpp_kit import contents, failure_of, outputs_of, run_example
from tests.system_tools import require

IDS = np.array([2, 0, 1])
EXPECTED = contents([np.array([4, 0, 2], np.float32), np.array([[0, 2]])])
VERSIONS = range(1, container.VERSION + 1)
LOOKUPS = (1, 2, 3)  # the samples that are one model


@pytest.fixture
def copy(samples, tmp_path):
    return lambda version: Path(shutil.copy(samples[version], tmp_path))


def header_of(path):
    """Parses a file's version and header, following docs/artifact.md."""
    data = path.read_bytes()
    magic, version, checksum, offset, size = struct.unpack_from("<8sIIQQ", data)
    assert (magic, checksum, size) == (b"\x89TESSERA", zlib.crc32(data[32:]), len(data))
    return version, json.loads(data[offset:])


@pytest.mark.parametrize("version", LOOKUPS)
def test_a_sample_opens_whole_and_saves_whole(samples, version, tmp_path):
    model = tessera.load(samples[version])
    model.save(tmp_path / "again")
    again = tessera.load(tmp_path / "again")
    assert header_of(samples[version])[0] == header_of(tmp_path / "again")[0] == version
    assert contents(model(IDS)) == contents(again(IDS)) == EXPECTED
    assert (again.targets, again.signature) == (model.targets, model.signature)
    for level in LEVELS:
        assert str(again.inspect(level)) == str(model.inspect(level)) != ""
    with pytest.raises(tessera.errors.RuntimeError, match="index 5 ") as caught:
        model(IDS + 3 * (IDS == 2))
    assert caught.value.where == "node lookup"


@pytest.mark.parametrize("version", VERSIONS)
def test_a_sample_names_no_path(samples, version):
    first = container.read(samples[version])
    texts = [x.ir(level).encode() for x in (first, *first.others) for level in LEVELS]
    for text in (samples[version].read_bytes(), *texts, *getattr(first.device, "binaries", ())):
        assert not re.findall(rb"(?<![\w.])(?:/[a-z]{3,}){2,}", text)


@pytest.mark.parametrize("version", LOOKUPS)
def test_cpp_runs_a_sample_unless_it_is_for_a_gpu(sanitized, copy, version, tmp_path):
    result = run_example(sanitized / "status", copy(version), IDS)
    if version == 2:
        code, message, _ = failure_of(result)
        assert code == "E_ARTIFACT_WRONG_MACHINE" and "GPU cuda:sm_80" in message
    else:
        assert contents(outputs_of(result, tmp_path)) == EXPECTED


def test_the_sample_with_growing_state_opens_whole_and_saves_whole(sanitized, samples, tmp_path):
    tessera.load(samples[4]).save(tmp_path / "again")
    for path in (samples[4], tmp_path / "again"):
        model, memory, ids = tessera.load(path), {"total": np.array(0)}, IDS.copy()
        assert header_of(path)[0] == 4 and model(ids, memory).tolist() == [14, 6, 2, 4]
        assert model(ids[:1], memory).tolist() == [14, 6, 2, 4, 8]
        assert (ids.tolist(), memory["total"]) == ([4, 1, 2], 10)
        with pytest.raises(tessera.errors.LaunchError, match="layout of input 'ids'"):
            model(ids[::2], memory)
        subprocess.run([sanitized / "embedded", "growing", path], check=True)


def damage(path):
    """Damages the file in one way after another, and yields words that each error must have."""
    good = path.read_bytes()
    header = int.from_bytes(good[16:24], "little")
    # The checksum finds any change of one byte after the prefix, so a spread stands for those.
    places = [*range(32, header, 2003), *range(header, len(good), 101), len(good) - 1]
    flips = [(place, 1 << place % 8) for place in places]
    flips += [(place, 1 << bit) for place in range(32) for bit in range(8)]
    flips += [(place, mask) for place in (8, 16) for mask in range(1, 256)]
    with open(path, "r+b", buffering=0) as file:

        def put(place, value):
            file.seek(place)
            file.write(bytes([value]))

        for place, mask in flips:
            put(place, good[place] ^ mask)
            words = "not a Tessera" if place < 8 else "version" if place < 12 else "damaged"
            yield "checksum" if place >= 32 else words
            put(place, good[place])
        put(8, container.VERSION + 1)
        yield f"has format version {container.VERSION + 1}"
        put(8, good[8])
        put(len(good), 0)
        yield "too long"
        for size in (len(good) - 1, header, *range(header, 40, -9973), *range(40, -1, -1)):
            file.truncate(size)
            yield "truncated" if size else "empty"


@pytest.mark.parametrize("version", VERSIONS)
def test_a_damaged_or_newer_file_is_refused_by_name(sanitized, copy, version):
    path = copy(version)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sanitized / "embedded", "watch", path], **pipes) as cpp:
        for words in damage(path):
            with pytest.raises(ArtifactError) as caught:
                tessera.load(path)
            print(file=cpp.stdin, flush=True)
            python = caught.value.code, caught.value.message, caught.value.where
            for code, message, where in (python, cpp.stdout.readline()[:-1].split("\t")):
                assert (code, where) == ("E_ARTIFACT_INVALID", str(path))
                assert words in message.removeprefix(str(path)) != message
    assert cpp.returncode == 0


def write_with_header(path, good, header):
    """Writes the file `good` with another header, under a correct size and checksum."""
    magic, version, _, offset, _ = struct.unpack_from("<8sIIQQ", good)
    body = good[32:offset] + header.encode()
    prefix = struct.pack("<8sIIQQ", magic, version, zlib.crc32(body), offset, 32 + len(body))
    path.write_bytes(prefix + body)


def test_cpp_survives_a_header_that_is_wrong_under_a_right_checksum(sanitized, copy):
    """The header is parsed before the checksum is known, so any header must be safe to parse."""
    good, header = (path := copy(4)).read_bytes(), header_of(path)[1]
    kept = {key: header[key] for key in header if key not in ("ir", "kernels")}
    text = json.dumps(kept | {"library": [0, 0], "sites": header["sites"][:1]})
    wrong = ("-1", "1e300", str(1 << 63), str((1 << 63) - 1), "null")
    numbers = re.finditer(r"(?<=[\[ ])\d+(?=[,\]])", text)
    refused = [text[: x.start()] + value + text[x.end() :] for x in numbers for value in wrong]
    offset = header["weights"][0]
    unreadable = [
        text[:-1] + f', "deep": {"[" * 200_000}{"]" * 200_000}}}',
        text.replace(f'"weights": [{offset}', f'"weights": [{offset - 1}'),
        re.sub(r'("SymbolicDim": \["\w+"), 1', r"\1, 0", text),
        text.replace('["tensor", 0,', '["constant", 0,'),  # which leaves an input without a value
    ]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sanitized / "embedded", "watch", path], **pipes) as cpp:
        for changed in (*refused, *unreadable):
            write_with_header(path, good, changed)
            print(file=cpp.stdin, flush=True)
            code, message, _ = cpp.stdout.readline().split("\t")
            assert code == "E_ARTIFACT_INVALID"  # at the latest, since the library is empty
            assert changed not in unreadable or "header cannot be read" in message
    assert cpp.returncode == 0


def test_one_variant_stays_in_memory_and_outlives_its_file(programs, samples, tmp_path):
    size, first = 32 << 20, container.read(samples[3])
    main, *others = (
        replace(x, weights=np.append(x.weights, np.full(size, n, np.uint8)), others=())
        for n, x in enumerate((first, *first.others))
    )
    container.write(replace(main, others=tuple(others)), path := tmp_path / "m", durable=False)

    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    before, model = resident(), tessera.load(path)
    assert contents(model(IDS)) == EXPECTED
    assert resident() - before < 2 * size
    assert int(subprocess.check_output([programs / "embedded", "overwritten", path])) < 2 * size


@pytest.mark.parametrize(
    ("start", "words"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:1f\nsize 9\n", "Git LFS"),
        (b"\n<!DOCTYPE html>\n<title>Sign in</title>", "HTML page"),
        (b'\x80\x02\0\0\0\0\0\0{"w":{"dtype":"F32"', "safetensors"),
        (b"\x14\0\0\0ORTM\0\0", ".ort"),
        (b"GGUF\3\0\0\0", "GGUF"),
        (b"PK\3\4", "torch.save"),
    ],
)
def test_another_kind_of_file_is_named_alike(sanitized, tmp_path, start, words):
    (path := tmp_path / "m").write_bytes(start)
    with pytest.raises(ArtifactError, match=words) as caught:
        tessera.load(path)
    python = caught.value.code, caught.value.message, caught.value.where
    assert failure_of(run_example(sanitized / "status", path)) == python


def test_a_header_offset_is_not_taken_for_white_space(artifact, tmp_path):
    container.write(replace(artifact, weights=np.full(8, ord(" "), np.uint8)), tmp_path / "m")
    data = bytearray((tmp_path / "m").read_bytes())
    data[16] -= 1
    (tmp_path / "m").write_bytes(data)
    with pytest.raises(ArtifactError, match="header"):
        tessera.load(tmp_path / "m")


def test_a_file_is_saved_the_same_whichever_variant_runs(samples, tmp_path, monkeypatch):
    tessera.load(samples[3]).save(tmp_path / "here")
    monkeypatch.setattr(host, "_cpu_flags", frozenset)
    model = tessera.load(samples[3])
    assert model.targets == ("cpu:x86-64", "cpu:aarch64", "cpu:x86-64-v3")
    model.save(tmp_path / "there")
    assert (tmp_path / "there").read_bytes() == (tmp_path / "here").read_bytes()
    variants = header_of(tmp_path / "there")[1]["variants"]
    assert len({tuple(x["library"]) for x in variants}) == 3
    assert len({tuple(x["weights"]) for x in variants}) == 1


def test_an_old_cpu_gets_old_code_or_an_error(programs, bare_python, copy, tmp_path):
    """QEMU stops a program at an instruction that its CPU lacks."""
    require("qemu")
    qemu = [shutil.which("qemu-x86_64"), "-cpu", "Nehalem"]
    path, new = copy(3), tmp_path / "new"
    first = container.read(path)
    variants = [x for x in (first, *first.others) if x.machine.name != "x86-64"]
    container.write(replace(variants[0], others=(replace(variants[1], others=()),)), new)

    result = run_example(programs / "status", path, IDS, launcher=qemu)
    assert result.stdout.startswith("cpu:x86-64\n")
    assert contents(outputs_of(result, tmp_path)) == EXPECTED
    code, message, _ = failure_of(run_example(programs / "status", new, IDS, launcher=qemu))
    assert code == "E_ARTIFACT_WRONG_MACHINE" and re.search("aarch64.*lacks.*avx2", message)

    script = """
import sys, numpy, tessera_tvm
for model in map(tessera_tvm.load, sys.argv[1:]):
    print(model.targets[0], model(numpy.array([2, 0, 1]))[0])
"""
    command = [*bare_python[:-2], *qemu, *bare_python[-2:], "-c", script, path, new]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.stdout == "cpu:x86-64 [4. 0. 2.]\n"
    assert re.search("E_ARTIFACT_WRONG_MACHINE.*aarch64.*lacks.*avx2", result.stderr)


def test_python_and_cpp_find_the_same_instruction_sets(programs, artifact, tmp_path):
    machine = Machine(
        "all", artifact.machine.triple, (*cpu_features.INSTRUCTION_SETS, "unheard-of")
    )
    container.write(replace(artifact, machine=machine), tmp_path / "m")
    _, message, _ = failure_of(run_example(programs / "status", tmp_path / "m"))
    assert message.endswith(host.incompatibility(machine)) and message.endswith("unheard-of")
