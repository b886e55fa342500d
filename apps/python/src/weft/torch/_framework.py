"""The parts of PyTorch that the back end builds on."""

from typing import Any, NamedTuple

from .._frameworks import Framework

_load = Framework("weft.torch", "PyTorch", "2.15 and 2.16", package="torch").load
_interface = _load("torch.distributed._transport", "Transport")


class _Notification(NamedTuple):
    peer: str
    payload: bytes


Transport: Any = _interface.Transport
Notification: Any = getattr(_interface, "Notification", _Notification)  # PyTorch has it since 2.16.
