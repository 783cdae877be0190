"""The ATen converters, one operator family a file. Importing this package registers them all."""

import importlib
import pkgutil

from tessera_tvm.frontends.torch.table import CONVERTERS

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")

BUILT_IN = dict(CONVERTERS)  # the table before any converter of a user's replaces an entry
