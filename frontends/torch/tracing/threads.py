"""Lets other threads go on running their models while one thread traces."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

from tessera_tvm.frontends.torch import internals
from tessera_tvm.frontends.torch.tracing.lock import TRACING_LOCK


@contextmanager
def tracing_alone() -> Iterator[None]:
    """Holds the tracing lock, and keeps other threads' calls out of the trace."""
    with TRACING_LOCK, ExitStack() as stack:
        stack.enter_context(internals.patch_modules_in_one_thread())
        # When it sees a trace, transformers collects hidden states in a global, which the calls of
        # any other thread would add to. Only Dynamo needs that.
        capturing = sys.modules.get("transformers.utils.output_capturing")
        if hasattr(capturing, "is_torchdynamo_compiling"):
            stack.enter_context(patch.object(capturing, "is_torchdynamo_compiling", bool))
        yield
