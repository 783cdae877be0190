"""Sets up Tessera's log, which is the standard `logging` logger called "tessera_tvm"."""

import logging
import warnings

from tessera_tvm.base import config
from tessera_tvm.base.errors import OptionError

TRACE = 5
LOG = logging.getLogger("tessera_tvm")
ONNX_LOG = LOG.getChild("onnx")  # for what ONNX Runtime would warn of too

_STANDARD_LEVELS = ("FATAL", "ERROR", "WARNING", "INFO", "DEBUG")
_LEVELS = {name: getattr(logging, name) for name in _STANDARD_LEVELS} | {"TRACE": TRACE}


def set_level(level: str) -> None:
    """Sets the log's level to "FATAL", "ERROR", "WARNING", "INFO", "DEBUG" or "TRACE".

    Messages go to standard error, unless the program has set up logging of its own.
    """
    if str(level).upper() not in _LEVELS:
        raise OptionError(f"there is no log level {level!r}", hints=f"use {', '.join(_LEVELS)}")
    LOG.setLevel(_LEVELS[level.upper()])
    if not LOG.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("tessera: %(message)s"))
        LOG.addHandler(handler)


if _named := config.variable("TESSERA_LOG_LEVEL"):
    try:
        set_level(_named)
    except OptionError as error:  # a typo in the environment must not break the import
        warnings.warn(f"TESSERA_LOG_LEVEL: {error.message}", stacklevel=1)

for _given, _meant in config.misspelt_variables().items():
    warnings.warn(f"{_given} has no effect; did you mean {_meant}?", stacklevel=1)
