"""Sorts ONNX Runtime's config entries into the harmless, the honoured and the refused."""

import warnings
from collections.abc import Mapping

from tessera_tvm.base.errors import OptionError
from tessera_tvm.frontends.onnx.external_data import FOLDER_ENTRY

NO_INTEGER_KERNELS = "session.disable_quant_qdq"

# Entries that start like this tune ONNX Runtime's own threads, memory, kernels and rewrites.
_HARMLESS = (
    "disable_synchronize_execution_providers",
    "gpu_graph_id",
    "memory.",
    "mlas.",
    "optimization.constant_folding_",
    "optimization.disable_",
    "optimization.minimal_build_",
    "session.allow_released_opsets_only",
    "session.disable_aot_function_inlining",
    "session.disable_double_qdq_remover",
    "session.disable_prepacking",
    "session.disable_qdq_constant_folding",
    "session.dynamic_block_base",
    "session.external_data_loader.",
    "session.force_spinning_stop",
    "session.graph_optimizations_loop_level",
    "session.inter_op",
    "session.intra_op.",
    "session.intra_op_thread_affinities",
    "session.prepack.",
    "session.qdqisint8allowed",
    "session.use_device_allocator_",
    "session.use_env_allocators",
    "session.use_ort_model_bytes_",
    "session.x64quantprecision",  # it avoids an overflow that Tessera's kernels do not have
)
_CHANGES_RESULTS = "would change the results in a way that Tessera does not reproduce"
# Each entry is refused for the given reason, unless it has one of the listed values.
_LIMITED = {
    "ep.context_enable": ("asks for a file that is not written", "0"),
    "optimization.enable_cast_chain_elimination": (_CHANGES_RESULTS, "0"),
    "optimization.enable_gelu_approximation": (_CHANGES_RESULTS, "0"),
    "session.disable_cpu_ep_fallback": ("forbids the CPU, where a session runs", "0"),
    "session.enable_quant_qdq_cleanup": (_CHANGES_RESULTS, "0"),
    "session.load_model_format": ("names a format that Tessera does not read", "ONNX", ""),
    "session.optimized_model_filepath": ("asks for a file that is not written", ""),
    "session.qdq_matmulnbits_accuracy_level": (_CHANGES_RESULTS, "0", "1"),
    "session.set_denormal_as_zero": (_CHANGES_RESULTS, "0"),
    "session.strict_shape_type_inference": ("asks for checks that Tessera does not make", "0"),
}


def check(entries: Mapping[str, str]) -> None:
    """Refuses the entries that cannot be honoured, and warns of those that are not known."""
    for key, value in entries.items():
        if key in _LIMITED:
            reason, *allowed = _LIMITED[key]
            if value not in allowed:
                message = f"the config entry {key}={value!r} {reason}"
                raise OptionError(message, where=key, hints="leave it out")
        elif key not in (FOLDER_ENTRY, NO_INTEGER_KERNELS) and not key.startswith(_HARMLESS):
            warnings.warn(f"the config entry {key} is unknown, and has no effect", stacklevel=5)
