"""Writes the profile that `SessionOptions.enable_profiling` asks for, in ONNX Runtime's format."""

import json
import os
import threading
import time
from collections.abc import Mapping

import numpy as np

from tessera_tvm.base.files import write_text
from tessera_tvm.integrations.onnx_runtime.environment import PROVIDER
from tessera_tvm.runtime.model import CompiledModel
from tessera_tvm.runtime.recording import Recorder

_MAX_EVENTS = 1_000_000  # later calls are not recorded


class Profile:
    """A Chrome trace with an event for each call, and one for each kernel in it."""

    def __init__(self, prefix: str) -> None:
        self._prefix, self._lock = prefix, threading.Lock()
        self._began, self.start_time = time.perf_counter_ns(), time.time_ns()
        self._events: list[dict[str, object]] = []

    def __reduce__(self) -> tuple[object, ...]:
        return Profile, (self._prefix,)

    def call(self, model: CompiledModel, arrays: Mapping[str, np.ndarray]) -> object:
        """Calls a model and records it. Calls take turns, so that their times stay apart."""
        with self._lock, Recorder(model._artifact) as recorder:
            start = time.perf_counter_ns()
            results = model(**arrays)
            self._add("Session", "model_run", start, time.perf_counter_ns() - start)
            for stats in recorder.totals():
                times = zip(stats.artifact.sites, stats.nanoseconds.tolist(), strict=True)
                for site, length in (pair for pair in times if pair[1]):
                    node = site.locations[0].node if site.locations else site.kernel
                    about = {"op_name": site.kernel, "provider": PROVIDER}
                    self._add("Node", f"{node}_kernel_time", start, length, **about)
                    start += length
        return results

    def save(self) -> str:
        """Writes the trace, and returns the name of its file."""
        path = f"{self._prefix}_{time.strftime('%Y-%m-%d_%H-%M-%S')}_{self.start_time % 10**9}.json"
        with self._lock:
            write_text(path, json.dumps(self._events))
        return path

    def _add(self, category: str, name: str, start: int, length: int, **args: str) -> None:
        if len(self._events) < _MAX_EVENTS:
            times = {"ts": (start - self._began) // 1000, "dur": length // 1000}
            thread = {"pid": os.getpid(), "tid": threading.get_native_id()}
            event = {"cat": category, "name": name, "ph": "X", "args": args}
            self._events.append({**event, **times, **thread})
