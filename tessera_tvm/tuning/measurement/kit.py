"""Check and time the kit's candidates on this machine, and write the tuning records."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import json
import tempfile
import time
import zipfile
from pathlib import Path
from typing import Any

from tessera_tvm.base import tuning_records
from tessera_tvm.base.errors import TesseraError
from tessera_tvm.base.tuning_records import TrialResult, TuningRecord
from tessera_tvm.tuning.measurement import judging
from tessera_tvm.tuning.measurement.worker import Worker

MANIFEST = "candidates.json"  # for each kernel: an empty record, its sizes, and [plan, job] pairs


def _judge(
    record: TuningRecord, sizes: str, candidates: list[Any], worker: Worker, stop: float
) -> TuningRecord:
    jobs = {TrialResult(plan).identity: job for plan, job in candidates}
    in_time = (pair for pair in candidates if time.monotonic() < stop)
    trials = [judging.trial_of(plan, worker.run(job)) for plan, job in in_time]
    winner, again = judging.final(
        judging.finalists(trials),
        lambda trial: worker.run(jobs[trial.identity] | {"seconds": judging.SECONDS_AGAIN}),
    )
    return record.merged(
        dataclasses.replace(
            record, kept=winner, trials=tuning_records.at_sizes(sizes, (*trials, *again))
        )
    )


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
                alone = worker.run(job | {"models": job["models"][:1], "seconds": 0})
                if alone.get("code") in ("E_DRIVER", "E_ARTIFACT_WRONG_MACHINE"):
                    raise SystemExit(f"E_TUNE_MEASURE_FAIL: {alone['error']}")
                done.append(
                    record := _judge(
                        tuning_records.decode(encoded), sizes, candidates, worker, stop
                    )
                )
                tuning_records.export(args.output, done)
                print(
                    record.key, f"{record.kept.ratio:.3f}" if record.kept else "no gain", flush=True
                )
            tuning_records.export(args.output, done)
        except TesseraError as error:
            raise SystemExit(str(error)) from None
    print(f"On the compiling machine: tessera cache merge {args.output}")
