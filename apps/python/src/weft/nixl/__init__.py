"""NIXL's Python interface on Weft: a program imports `weft.nixl` in place of `nixl`. It needs NumPy."""

from ._api import *  # noqa: F403
from ._bindings import *  # noqa: F403
from ._utils import *  # noqa: F403
from .logging import *  # noqa: F403
