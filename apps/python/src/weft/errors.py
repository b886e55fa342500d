"""Weft's exceptions: one class for each cause. Where Python has an exception for it, the class is that too."""

from typing import ClassVar


class Error(Exception):
    """The base of them all. The message names the operation and the cause."""

    _code: ClassVar[int] = 0  # As in <weft/error.hpp>.
    real_size: int = 0
    """For a message that was too large for its receive, the size of all of it."""
    outcome_unknown: bool = False
    """Whether the operation's note, counter or atomic had been sent, and may take effect in spite of this failure."""


class InvalidArgument(Error, ValueError):
    """The call makes no sense as written."""

    _code = 1


class InvalidSetting(Error, ValueError):
    """A setting, or a line of a settings or hints file, is wrong."""

    _code = 2


class OutOfBounds(Error, IndexError):
    """A slice or page index reaches outside its region or table."""

    _code = 3


class LengthMismatch(Error, ValueError):
    """The two sides of an element differ in length."""

    _code = 4


class Misaligned(Error, ValueError):
    """A counter or atomic word is not 8-byte aligned."""

    _code = 5


class AccessDenied(Error, PermissionError):
    """The key lacks the right, or the local memory is read-only."""

    _code = 6


class MixedMemory(Error, ValueError):
    """One side of a list mixes host and GPU memory, or two GPUs."""

    _code = 7


class InvalidKey(Error, ValueError):
    """The bytes are not a key, or were damaged on the way."""

    _code = 8


class WrongPeer(Error):
    """The key comes from another context, or from before the peer restarted."""

    _code = 9


class StaleKey(Error):
    """The key's region was released."""

    _code = 10


class Revoked(Error):
    """The grant was revoked."""

    _code = 11


class Truncated(Error):
    """The message is larger than the buffer."""

    _code = 12


class Withdrawn(Error):
    """The other side gave up a message that was already matched."""

    _code = 13


class Cancelled(Error):
    """`cancel()` took effect."""

    _code = 14


class TimedOut(Error, TimeoutError):
    """A deadline passed."""

    _code = 15


class Closed(Error, ConnectionError):
    """The endpoint, listener or worker was closed."""

    _code = 16


class PeerLost(Error, ConnectionError):
    """The peer died, or no path reaches it."""

    _code = 17


class ConnectionRefused(Error, ConnectionRefusedError):
    """Nothing listens there, or the listener said no."""

    _code = 18


class Unreachable(Error, ConnectionError):
    """The name does not resolve, there is no route, or the two sides share no lane."""

    _code = 19


class AddressUnavailable(Error, OSError):
    """The address cannot be listened on."""

    _code = 20


class ProtocolError(Error, ConnectionError):
    """The peer sent something that Weft never sends."""

    _code = 21


class LimitExceeded(Error):
    """A stated limit was passed."""

    _code = 22


class OutOfResources(Error):
    """The system has no more memory or descriptors to give."""

    _code = 23


class FallbackForbidden(Error):
    """Only a slower way works, and the settings forbid it."""

    _code = 24


class GpuFailure(Error):
    """CUDA is missing, or a call of it failed, here or at the peer."""

    _code = 27


class OutcomeUnknown(Error):
    """A note or an atomic had been sent, and it takes effect once or not at all."""

    _code = 28


_CLASSES = {kind._code: kind for kind in Error.__subclasses__()}


def _class_for(code: int) -> type[Error]:
    return _CLASSES.get(code, Error)


def _make(code: int, message: str, real_size: int, outcome_unknown: bool) -> Error:
    error = _class_for(code)(message)
    error.real_size = real_size
    error.outcome_unknown = outcome_unknown
    return error
