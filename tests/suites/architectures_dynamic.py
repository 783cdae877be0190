"""The architectures with a symbolic batch and length of text or audio, called at two sizes."""

from functools import partial

from tests.suites import architectures

# These are not run, and the manual counts them as failures. SEW-D's guards take TVM over five
# minutes to lower. The others have a gated delta rule, whose Python loop takes as long to trace.
_TOO_SLOW = """
sew-d minicpm_ocr minicpmv4_6 minicpmv4_7 olmo_hybrid qwen3_5 qwen3_5_moe qwen3_5_moe_text
qwen3_5_text qwen3_next qwen4 qwen4_exp_text qwen4_moe_text qwen4_text
"""

cases = partial(architectures.cases, is_dynamic=True)


def groups():
    return [x for x in architectures.groups() if x not in _TOO_SLOW.split()]
