"""The function attribute that holds a kernel's plan, from Schedule IR on."""

from typing import Any

from tvm import ir

PLAN = "tessera.plan"


def plan_fields(kernel: ir.BaseFunc) -> dict[str, Any]:
    """Returns the fields of a kernel's plan as Python values. "family" names its kernel family."""
    fields = kernel.attrs[PLAN].items()
    return {str(key): getattr(value, "value", value) for key, value in fields}
