"""What can go wrong with weights, beyond what can with any transfer."""

from ..errors import Error


class Mismatch(Error, ValueError):
    """The model and what was published differ in names, shapes or dtypes. Nothing was written."""


class VersionGone(Error):
    """The version that was asked for has been replaced, or was never published."""


class PartlyWritten(Error):
    """A pull without staging failed after it had begun to write. Do not run the model until a pull has succeeded."""
