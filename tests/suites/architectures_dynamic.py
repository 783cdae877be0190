"""The architectures with a symbolic batch and length of text or audio, called at two sizes."""

from functools import partial

from tests.suites import architectures

groups, cases = architectures.groups, partial(architectures.cases, is_dynamic=True)
