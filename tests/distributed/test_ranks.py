import json
from pathlib import Path

import pytest

from tests.distributed.kit import python, torchrun
from tests.marks import with_slow
from tests.system_tools import require

HERE = Path(__file__).parent
JOBS = {
    2: "collectives in_place attention_block transformer data_parallel pipeline only_its_shard"
    " compiled_step emulated_gpu mistakes unlike_ranks half_sums imported",
    4: "ordered_sums attention_block transformer data_parallel pipeline_with_data"
    " pipeline_with_tensors random_numbers any_layout partial_copies",
}


@pytest.mark.parametrize("count", with_slow(JOBS, 4))
@pytest.mark.extended
def test_ranks_match_one_process(count):
    require("c++")  # for the emulated GPU
    names = JOBS[count].split()
    output = torchrun(count, HERE / "programs.py", *names, TESSERA_DIST_DEBUG="1")
    for name in names:
        assert all(f"{name} passed on rank {rank}" in output for rank in range(count)), name
    assert f"tessera: rank {count - 1}: all_reduce among ranks" in output


@pytest.mark.slow
def test_a_plain_process_runs_the_same_programs():
    names = "collectives", "attention_block", "data_parallel", "pipeline"
    assert python(HERE / "programs.py", *names).count("passed on rank 0") == len(names)


@pytest.mark.slow
def test_every_survivor_names_the_fault():
    expected = {
        "killed": ("E_TIMEOUT_COMM", "rank 3 exited or died"),
        "host killed": ("E_TIMEOUT_COMM", "rank 0 exited or died"),
        "stalled": ("E_TIMEOUT_COMM", "rank 2 did not reach all_reduce"),
        "host frozen": ("E_TIMEOUT_COMM", "rank 0 did not reach all_reduce"),
        "shapes": ("E_DESYNC", "float32[4]", "rank 3: all_reduce of float32[5]"),
        "bad batch": ("E_DESYNC", "out of step, since rank 1 failed with E_ILLEGAL_ADDRESS"),
        "bad compiled batch": ("E_DESYNC", "rank 1 failed with E_ILLEGAL_ADDRESS"),
        "order": ("E_DESYNC", "ranks 0-3 waited for each other"),
        "meshes": ("E_TOPOLOGY", "{'a': 1, 'b': 2}", "{'a': 2, 'b': 1}"),
        "too large": ("E_COMM_INIT", "rank 2 did not join"),
        "unequal": ("E_COMM_INIT", "WORLD_SIZE is 2 on rank 0, but 3 on rank 1"),
    }
    endings = json.loads(python(HERE / "faults.py", timeout=300).splitlines()[-1])
    for name, (code, *phrases) in expected.items():
        for ending in endings[name]:
            assert ending and ending[0] == code and "faults.py" in ending[2], (name, ending)
            assert all(phrase in ending[1] for phrase in phrases), (name, ending)
