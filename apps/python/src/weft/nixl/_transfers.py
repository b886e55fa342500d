"""The handles of prepared lists and of transfers. The extension makes a transfer's, and does its work."""

import dataclasses
import struct
from typing import Any, TypeAlias

import numpy as np

from weft._native import _PreparedList, _Transfer

from ._backend import RemoteAgent
from ._descriptors import Integers

nixl_xfer_handle: TypeAlias = _Transfer


@dataclasses.dataclass(frozen=True)
class nixlXferTelemetry:
    """Times are in microseconds, and `startTime` is on the monotonic clock."""

    startTime: int = 0
    postDuration: int = 0
    xferDuration: int = 0
    totalBytes: int = 0
    descCount: int = 0


class nixl_prepped_dlist_handle:
    def __init__(self, prepared: _PreparedList, remote: RemoteAgent | None) -> None:
        self._prepared: _PreparedList | None = prepared
        self._remote = remote

    def __repr__(self) -> str:
        return f"nixl_prepped_dlist_handle({id(self):#x}, released={self._prepared is None})"

    def release(self) -> None:
        self._prepared = self._remote = None


def index_array(indices: Any) -> Integers:
    """For the extension, which itself reads only plain rows of 32-bit or 64-bit integers."""
    if not isinstance(indices, np.ndarray):
        try:
            return np.frombuffer(struct.pack(f"{len(indices)}q", *indices), np.int64)
        except (TypeError, struct.error) as error:
            raise RuntimeError(f"indices must be a sequence of integers: {error}") from None
    if indices.ndim != 1:
        raise ValueError("indices numpy array must be 1D")
    return np.ascontiguousarray(indices, np.int64)
