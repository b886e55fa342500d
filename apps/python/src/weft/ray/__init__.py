"""Ray's tensor transport "weft". Importing this registers it. docs/ray.md has the manual."""

from ._cluster import worker
from ._transport import WeftTransport

__all__ = ["WeftTransport", "worker"]
