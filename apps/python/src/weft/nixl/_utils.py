"""The raw buffers of `nixl._utils`, which NIXL's examples and tests are written with."""

import ctypes

__all__ = ["ba_buf", "free_passthru", "malloc_passthru", "verify_transfer"]

_ALIGNMENT = 4096
_libc = ctypes.CDLL(None)
_libc.aligned_alloc.restype = ctypes.c_void_p


def malloc_passthru(size: int) -> int:
    return int(_libc.aligned_alloc(ctypes.c_size_t(_ALIGNMENT), ctypes.c_size_t(size)) or 0)


def free_passthru(address: int) -> None:
    _libc.free(ctypes.c_void_p(address))


def ba_buf(address: int, size: int) -> None:
    """Fills the bytes with 0xba."""
    ctypes.memset(address, 0xBA, size)


def verify_transfer(first: int, second: int, size: int) -> None:
    if ctypes.string_at(first, size) != ctypes.string_at(second, size):
        raise AssertionError(f"the {size} bytes at {first:#x} differ from those at {second:#x}")
