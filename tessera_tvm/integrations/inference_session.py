"""Implements ONNX Runtime's `InferenceSession`, so that its users need only change an import."""

from __future__ import annotations

import functools
import os
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tessera_tvm.base import errors
from tessera_tvm.base.options import check_names, require
from tessera_tvm.caching.onnx_source import OnnxSource
from tessera_tvm.driver.api import compiling, name_of
from tessera_tvm.driver.request import CPU_OPTIONS, Request
from tessera_tvm.frontends.onnx.external_data import FOLDER_ENTRY, DataFolder
from tessera_tvm.integrations.onnx_feeds import Value, invalid_argument
from tessera_tvm.integrations.onnx_interface import Interface, ModelMetadata, NodeArg
from tessera_tvm.integrations.onnx_runner import Runner, plain_call
from tessera_tvm.integrations.onnx_runtime.environment import PROVIDER
from tessera_tvm.integrations.onnx_runtime.exceptions import also, catchable
from tessera_tvm.integrations.onnx_runtime.io_binding import IOBinding
from tessera_tvm.integrations.onnx_runtime.options import (
    RunOptions,
    SessionOptions,
    check_run_options,
    checked_session_options,
    compile_options,
)
from tessera_tvm.integrations.onnx_runtime.profile import Profile
from tessera_tvm.integrations.onnx_runtime.values import OrtValue, unwrapped

ProviderOptions = Mapping[str, object]
Providers = Sequence[str | tuple[str, ProviderOptions]]
Source = str | bytes | os.PathLike[str]

_IGNORED_KEYWORDS = ("enable_fallback", "disabled_optimizers", "read_config_from_model")


class InferenceSession:
    """An ONNX model, compiled for this CPU. `options` are keywords of `tessera_tvm.compile`."""

    _installed: Mapping[str, object] | None = None  # the options of `install`, while it is active

    @catchable
    def __init__(
        self,
        path_or_bytes: Source,
        sess_options: SessionOptions | None = None,
        providers: Providers | None = None,
        provider_options: Sequence[ProviderOptions] | None = None,
        **options: object,
    ) -> None:
        if not isinstance(self, InferenceSession):  # after `install`, it may be ONNX Runtime's
            self.__class__ = _moved(type(self))
        self._sess_options = settings = checked_session_options(sess_options)
        InferenceSession.set_providers(self, providers, provider_options)
        with compiling(name_of(path_or_bytes)):
            request = Request(**_merged_options(settings, options)).validated()
            self._interface = _read(path_or_bytes, settings)
            self._runner = Runner(self._interface, request, settings._weights)
        self._outputs: list[NodeArg] | None = None
        self._profile = Profile(settings.profile_file_prefix) if settings.enable_profiling else None
        # Libraries read these three, although ONNX Runtime keeps them private.
        self._providers = [PROVIDER]
        self._model_bytes = path_or_bytes if isinstance(path_or_bytes, bytes) else None
        self._model_path = None if isinstance(path_or_bytes, bytes) else os.fspath(path_or_bytes)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, object],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """Returns the outputs that are named, or else all of them.

        A tensor is an array, a sequence is a list of arrays, and an absent optional is None.
        """
        return self._compute(output_names, input_feed, run_options)

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        return list(map(OrtValue, self._compute(output_names, input_dict_ort_values, run_options)))

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, object],
        callback: Callable[[list[Any], Any, str], object],
        user_data: object,
        run_options: RunOptions | None = None,
    ) -> None:
        """Runs in a new thread, which calls `callback(outputs, user_data, error or "")`."""
        feed = dict(input_feed) if isinstance(input_feed, Mapping) else input_feed

        def work() -> None:
            try:
                results, problem = self._compute(output_names, feed, run_options), ""
            except Exception as error:  # the caller would otherwise wait for ever
                results, problem = [], str(error) or repr(error)
            callback(results, user_data, problem)

        threading.Thread(target=work).start()

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    @catchable
    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        """Computes the bound outputs from the bound inputs."""
        require(isinstance(iobinding, IOBinding), "iobinding", iobinding, "use io_binding()")
        iobinding._run(functools.partial(self._compute, run_options=run_options))

    @catchable
    def _compute(
        self,
        names: Sequence[str] | None,
        feed: Mapping[str, object],
        run_options: RunOptions | None,
    ) -> list[Value]:
        known = self._runner.outputs
        if unknown := [name for name in names or () if name not in known]:
            problem = f"the model has no output named {unknown[0]!r}"
            hint = f"give None, or a list of some of: {', '.join(known)}"
            raise invalid_argument(problem, "output_names", hint)
        if run_options is not None:
            check_run_options(run_options)
        if isinstance(feed, Mapping):
            feed = {name: unwrapped(value) for name, value in feed.items()}
        results = self._runner.run(feed, self._profile.call if self._profile else plain_call)
        return [results[known.index(name)] for name in names] if names else results

    def get_inputs(self) -> list[NodeArg]:
        return [x.node_arg() for x in self._runner.required.values()]

    def get_outputs(self) -> list[NodeArg]:
        self._outputs = self._outputs or self._interface.outputs()
        return [NodeArg(x.name, x.type, list(x.shape)) for x in self._outputs]

    def get_overridable_initializers(self) -> list[NodeArg]:
        return [x.node_arg() for x in self._runner.overridable.values()]

    def get_modelmeta(self) -> ModelMetadata:
        return self._interface.metadata()

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def get_providers(self) -> list[str]:
        return [PROVIDER]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {PROVIDER: {}}

    def set_providers(
        self,
        providers: Providers | None = None,
        provider_options: Sequence[ProviderOptions] | None = None,
    ) -> None:
        """Warns of any provider but the CPU's and carries on, as ONNX Runtime's CPU build does."""
        entries = [providers] if isinstance(providers, str) else providers or ()
        for name in (x if isinstance(x, str) else x[0] for x in entries):
            if name != PROVIDER:
                warnings.warn(f"there is no {name}, so the model runs on the CPU", stacklevel=2)

    def disable_fallback(self) -> None:
        """Has no effect, since there is only one provider."""

    def enable_fallback(self) -> None:
        """Has no effect, since there is only one provider."""

    @catchable
    def end_profiling(self) -> str:
        """Writes the profile that `enable_profiling` began, and returns its file's name or ""."""
        path = self._profile.save() if self._profile else ""
        self._profile = None
        return path

    def get_profiling_start_time_ns(self) -> int:
        return self._profile.start_time if self._profile else 0


@functools.cache
def _moved(cls: type) -> type[InferenceSession]:
    """Returns a subclass of `cls` in which Tessera's methods hide ONNX Runtime's.

    `cls` is ONNX Runtime's session class, or a library's subclass of that.
    """

    def reduce(session: InferenceSession) -> tuple[object, ...]:
        return _uninitialized, (cls,), session.__getstate__()

    real = next(x for x in cls.__mro__ if x.__module__.startswith("onnxruntime.capi"))
    bases = (InferenceSession, real) if cls is real else (cls, InferenceSession, real)
    return type(cls.__name__, bases, {"__module__": __name__, "__reduce__": reduce})


def _uninitialized(cls: type) -> InferenceSession:
    return object.__new__(_moved(cls))


def _merged_options(settings: SessionOptions, given: Mapping[str, object]) -> dict[str, Any]:
    """Returns the options of `compile`. A session's own settings win over those of `install`."""
    options = {name: value for name, value in given.items() if name not in _IGNORED_KEYWORDS}
    if (installed := InferenceSession._installed) is None:
        check_names(options, CPU_OPTIONS)
        return compile_options(settings, options)
    for name in [name for name in options if name not in CPU_OPTIONS]:
        # ONNX Runtime ignores any keyword, and a library's call cannot be corrected by its user.
        warnings.warn(f"InferenceSession has no option {name!r}, so it has no effect", stacklevel=4)
        del options[name]
    defaults = {**installed, "threads": None} if settings.intra_op_num_threads else installed
    return compile_options(settings, {**defaults, **options})


def _read(source: Source, settings: SessionOptions) -> Interface:
    if not isinstance(source, bytes | str | os.PathLike):
        message, hint = f"cannot load a {type(source).__name__}", "pass a path, or a file's bytes"
        raise errors.ExportError(message, where="path_or_bytes", hints=hint)
    named = settings._entries.get(FOLDER_ENTRY)
    folder = DataFolder(Path(named).absolute()) if named else None
    try:
        if isinstance(source, bytes):
            return Interface(OnnxSource(source, folder=folder), settings._sizes)
        return Interface(OnnxSource.read(Path(source), folder), settings._sizes)
    except errors.ExportError as error:
        exists = isinstance(source, bytes) or os.path.exists(source)
        also(error, "InvalidProtobuf" if exists else "NoSuchFile", "Fail")
        raise
