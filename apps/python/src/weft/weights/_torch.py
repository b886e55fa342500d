"""The parts of PyTorch that weight sync builds on."""

from typing import Any, TypeAlias

from .._frameworks import Framework

torch = Framework("weft.weights", "PyTorch", "2.5 or newer", package="torch").load("torch", "_foreach_copy_")

Tensor: TypeAlias = Any
