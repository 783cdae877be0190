"""Detects whether this process is the kernel of a notebook."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from IPython import InteractiveShell


def notebook_shell() -> InteractiveShell | None:
    """Returns the IPython shell, if it has a front end that shows HTML."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return shell if hasattr(shell, "kernel") else None
