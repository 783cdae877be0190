"""Reads the global state of PyTorch that can change what a graph is converted to.

A cached file is looked up with this, so it imports neither PyTorch nor SymPy. That is why it reads
two private tables itself, and not through `internals`.
"""

import sys
from collections.abc import Callable


def is_pytorchs(function: Callable[..., object]) -> bool:
    """Whether PyTorch itself defines a function."""
    return str(getattr(function, "__module__", "")).partition(".")[0] == "torch"


def has_user_decompositions() -> bool:
    """Whether other code than PyTorch's says how one of PyTorch's own operators is decomposed."""
    import torch

    table = torch._decomp.decomposition_table
    added = (op for op, function in list(table.items()) if not is_pytorchs(function))
    kernels = (name for name in list(torch.library._impls) if "/CompositeImplicit" in name)
    names = (*map(str, added), *kernels)
    return any(name.startswith(("aten.", "aten/", "prims.", "prims/")) for name in names)


def changed_settings() -> dict[str, str]:
    """Returns the settings that differ from their defaults. None can before torch is imported."""
    if "torch" not in sys.modules:
        return {}
    import torch

    cuda = torch.backends.cuda
    # Each setting's value, and its default.
    settings: dict[str, tuple[object, object]] = {
        "dtype": (torch.get_default_dtype(), torch.float32),
        "device": (torch.get_default_device().type, "cpu"),
        "inference mode": (torch.is_inference_mode_enabled(), False),
        "deterministic": (torch.are_deterministic_algorithms_enabled(), False),
        "mkldnn": (torch.backends.mkldnn.enabled, True),
        "cudnn": (torch.backends.cudnn.enabled, True),
        "narrow attention": (cuda.fp16_bf16_reduction_math_sdp_allowed(), False),
        "user decompositions": (has_user_decompositions(), False),
    }
    for kind in ("flash", "mem_efficient", "math", "cudnn"):
        settings[f"{kind} attention"] = getattr(cuda, f"{kind}_sdp_enabled")(), True
    for device in ("cpu", "cuda"):
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        settings[f"{device} autocast"] = dtype, None
    return {name: str(value) for name, (value, default) in settings.items() if value != default}
