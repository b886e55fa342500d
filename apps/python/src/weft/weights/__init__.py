"""Weight sync: a trainer publishes versions of a `state_dict`, and running models pull them, across any sharding."""

from ._errors import Mismatch, PartlyWritten, VersionGone
from ._node import Handle
from ._parts import Part, fused, split
from ._publisher import Publisher
from ._reader import Reader

__all__ = ["Handle", "Mismatch", "Part", "PartlyWritten", "Publisher", "Reader", "VersionGone", "fused", "split"]
