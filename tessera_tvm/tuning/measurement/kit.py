"""Checks and times a kit's candidates on this machine, and writes the tuning records."""

import argparse
import contextlib
import json
import tempfile
import time
import zipfile
from pathlib import Path

from tessera_tvm.base import tuning_records
from tessera_tvm.base.errors import TesseraError
from tessera_tvm.base.tuning_records import Fields, Key, TrialResult, TuningRecord, at_sizes
from tessera_tvm.tuning.measurement.measure import Job
from tessera_tvm.tuning.measurement.results import SECONDS, Measurement, finalists, pick_winner
from tessera_tvm.tuning.measurement.worker import Worker

MANIFEST = "candidates.json"  # for each kernel: an empty record, its sizes, and [plan, job] pairs


def _tune_kernel(
    key: Key, sizes: str, candidates: list[tuple[Fields, Job]], worker: Worker, stop: float
) -> TuningRecord:
    jobs = {TrialResult(plan).identity: job for plan, job in candidates}

    def measure(plan: Fields, seconds: float) -> Measurement:
        return worker.run(jobs[TrialResult(plan).identity] | {"seconds": seconds})

    trials = [measure(x, SECONDS).trial(x) for x, _ in candidates if time.monotonic() < stop]
    winner, final_trials = pick_winner([x.plan for x in finalists(trials)], measure)
    record = TuningRecord(key, winner, at_sizes(sizes, (*trials, *final_trials)))
    return TuningRecord(key).merged(record)  # which leaves one trial for each plan


def main(archive: str) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", default="records.json")
    parser.add_argument("--budget", type=float, default=float("inf"), help="in seconds")
    args = parser.parse_args()
    stop, done = time.monotonic() + args.budget, []
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(Worker(Path(folder))) as worker,
    ):
        with zipfile.ZipFile(archive) as bundle:
            bundle.extractall(folder)
        try:
            for encoded, sizes, candidates in json.loads(Path(folder, MANIFEST).read_text()):
                job = candidates[0][1]
                baseline = worker.run(job | {"models": job["models"][:1], "seconds": 0})
                if baseline.lacks_device:
                    raise SystemExit(f"E_TUNE_MEASURE_FAIL: {baseline.error}")
                key = tuning_records.decode(encoded).key
                done.append(record := _tune_kernel(key, sizes, candidates, worker, stop))
                tuning_records.write_export(args.output, done)
                print(key, f"{record.kept.ratio:.3f}" if record.kept else "no gain", flush=True)
            tuning_records.write_export(args.output, done)
        except TesseraError as error:
            raise SystemExit(str(error)) from None
    print(f"On the compiling machine: tessera cache merge {args.output}")
