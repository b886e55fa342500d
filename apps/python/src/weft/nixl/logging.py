"""`nixl.logging`, through which NIXL's examples print."""

import functools
import logging
import os
import sys

__all__ = ["get_logger"]

_LEVELS = logging.getLevelNamesMapping() | {"TRACE": logging.DEBUG}


@functools.cache
def _parent() -> logging.Logger:
    handler = logging.StreamHandler(sys.stdout)
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(filename)s:%(lineno)d %(message)s"))
    logger = logging.getLogger("weft.nixl.programs")
    logger.addHandler(handler)
    logger.setLevel(_LEVELS.get(os.environ.get("NIXL_LOG_LEVEL", "").upper(), logging.INFO))
    logger.propagate = False
    return logger


def get_logger(name: str) -> logging.Logger:
    """A logger that prints to standard output, from the level in `NIXL_LOG_LEVEL` up."""
    return _parent().getChild(name)
