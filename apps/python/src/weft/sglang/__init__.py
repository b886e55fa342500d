"""A plug-in for SGLang's disaggregated mode: its own NIXL back end, with `weft.nixl` in place of NIXL.

sglang serve --model-path MODEL --disaggregation-mode prefill --disaggregation-transfer-backend weft

SGLang finds it through the entry point in `weft._sglang_plugin`, so a program need not import it.
"""

from . import _engine  # noqa: F401 - It comes first, to name a missing SGLang before the NumPy that it brings.
from ._manager import WeftKVManager

__all__ = ["WeftKVManager"]
