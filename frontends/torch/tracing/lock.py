"""The lock that a thread holds while it traces, since tracing patches PyTorch for all threads."""

import os
import threading

TRACING_LOCK = threading.RLock()
# A child must not inherit PyTorch half patched by another thread's export.
os.register_at_fork(
    before=TRACING_LOCK.acquire,
    after_in_parent=TRACING_LOCK.release,
    after_in_child=TRACING_LOCK.release,
)
