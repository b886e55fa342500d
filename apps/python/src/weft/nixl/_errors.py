"""NIXL's exceptions, and which of them stands for each of Weft's."""

import contextlib
from collections.abc import Iterator
from typing import ClassVar

import weft


class NixlError(Exception):
    """The base of them all. A message starts with NIXL's status, which is all that NIXL says, and adds the cause."""

    status: ClassVar[str] = "NIXL_ERR_UNKNOWN"

    def __str__(self) -> str:
        return f"{self.status}: {super().__str__()}"


class nixlNotPostedError(NixlError):
    status = "NIXL_ERR_NOT_POSTED"


class nixlInvalidParamError(NixlError):
    status = "NIXL_ERR_INVALID_PARAM"


class nixlBackendError(NixlError):
    status = "NIXL_ERR_BACKEND"


class nixlNotFoundError(NixlError):
    status = "NIXL_ERR_NOT_FOUND"


class nixlMismatchError(NixlError):
    status = "NIXL_ERR_MISMATCH"


class nixlNotAllowedError(NixlError):
    status = "NIXL_ERR_NOT_ALLOWED"


class nixlRepostActiveError(NixlError):
    status = "NIXL_ERR_REPOST_ACTIVE"


class nixlUnknownError(NixlError):
    status = "NIXL_ERR_UNKNOWN"


class nixlNotSupportedError(NixlError):
    status = "NIXL_ERR_NOT_SUPPORTED"


class nixlRemoteDisconnectError(NixlError):
    status = "NIXL_ERR_REMOTE_DISCONNECT"


class nixlCancelledError(NixlError):
    status = "NIXL_ERR_CANCELED"


class nixlNoTelemetryError(NixlError):
    status = "NIXL_ERR_NO_TELEMETRY"


@contextlib.contextmanager
def reported_as(kind: type[NixlError]) -> Iterator[None]:
    """Raises `kind` in place of any error of Weft's, which becomes its cause."""
    try:
        yield
    except weft.Error as error:
        raise kind(error) from error
