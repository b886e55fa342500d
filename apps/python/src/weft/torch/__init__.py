"""A back end for PyTorch's one-sided transports: `torch.distributed._transport.new_transport("weft")`."""

from . import _framework  # noqa: F401 - It comes first, to name a PyTorch that is missing or too old.
from ._memory import WeftMemory, WeftMemoryView, WeftMutableMemoryView, WeftRemoteBuffer
from ._transport import WeftTransport

__all__ = ["WeftMemory", "WeftMemoryView", "WeftMutableMemoryView", "WeftRemoteBuffer", "WeftTransport"]
