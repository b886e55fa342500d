"""What the extension asks of tensors and CUDA streams. It imports no framework: whoever has a tensor has done that.

Nothing here asks CUDA about a stream, which could ruin a graph capture. The extension does that, with care.
"""

import contextlib
import ctypes
import re
import sys
import warnings
from typing import Any, NamedTuple

from .errors import InvalidArgument

_CUDA_DEVICES = (2, 13)  # DLPack's numbers for GPU memory and for managed memory.
_DEFAULT_STREAM = 0
_DEFAULT_STREAM_IN_DLPACK = 1
_NO_STREAM_IN_DLPACK = -1


class CudaArray(NamedTuple):
    """What the CUDA array interface says of an array."""

    address: int
    is_read_only: bool
    item_size: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """Empty for an array that is contiguous in C order."""
    owner: object


def export_torch(tensor: Any, role: str) -> tuple[object, int | None, object] | None:
    """For PyTorch's tensors and storages: a DLPack capsule, the stream that may be working on it, and the storage."""
    torch = sys.modules.get("torch")
    if torch is None:
        return None
    if not isinstance(tensor, torch.Tensor):
        if not torch.is_storage(tensor):
            return None
        storage = tensor.untyped()
        tensor = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    try:
        storage = tensor.untyped_storage()
        # PyTorch would export these, with a pointer that leads nowhere. It warns if a fake one is asked for its own.
        if hasattr(tensor, "fake_mode") or (not storage.data_ptr() and storage.nbytes()):
            raise BufferError("it has no memory of its own")
        if tensor.is_conj() or tensor.is_neg() or tensor.is_nested:
            raise BufferError("its bytes are not its values")
        # Unlike __dlpack__, this takes a tensor that has a gradient or is on another GPU than the current one.
        capsule = torch.utils.dlpack.to_dlpack(tensor)
    except (BufferError, RuntimeError, ValueError) as error:
        raise BufferError(f"{role} {_why_not_plain(torch, tensor, error)}") from None
    # The public torch.cuda.current_stream takes several microseconds to wrap this number in an object.
    stream = torch._C._cuda_getCurrentRawStream(tensor.get_device()) if tensor.is_cuda else None
    if (needed := _end_in_storage(tensor)) > storage.nbytes():
        raise InvalidArgument(f"{role} needs {needed} bytes, and its storage has been resized to {storage.nbytes()}")
    if stream is None and storage.is_shared() and storage.resizable():
        # PyTorch knows shared memory by its deleter, so Weft cannot take it over. It cannot grow, but `resize_(0)`
        # would unmap it. A storage that NumPy has seen refuses that.
        with contextlib.suppress(RuntimeError):  # NumPy is not installed.
            torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).numpy()
    return capsule, stream, storage


def _why_not_plain(torch: Any, tensor: Any, error: Exception) -> str:
    """Says what a tensor is in place of plain bytes, and what to pass."""
    if isinstance(tensor, torch.nn.parameter.UninitializedTensorMixin):
        return "belongs to a lazy module, and has no memory before its first forward pass. Run that first."
    kind, is_subclass = type(tensor).__name__, type(tensor) not in (torch.Tensor, torch.nn.Parameter)
    causes = (
        (hasattr(tensor, "to_local"), f"is a {kind}, which only describes its shards. Pass its to_local()."),
        (hasattr(tensor, "fake_mode"), "is a fake tensor, which has no memory. Call Weft outside of traced code."),
        (tensor.is_meta, "is on the meta device, and has no memory. Give it some, as with to_empty(device=...)."),
        (tensor.is_nested, "is a nested tensor. Pass its values(), or each tensor of its unbind()."),
        (tensor.layout != torch.strided, f"has the layout {tensor.layout}. Pass its to_dense(), or its parts."),
        (tensor.is_quantized, "is quantised. Pass its int_repr(), and its scale and zero point separately."),
        (tensor.is_conj(), "is a lazy view, whose bytes are not its values. Pass its resolve_conj()."),
        (tensor.is_neg(), "is a lazy view, whose bytes are not its values. Pass its resolve_neg()."),
        ("not supported by dlpack" in str(error), f"has items of {tensor.dtype}. Pass its view(torch.uint8)."),
        (is_subclass, f"is a {kind}, a subclass of Tensor without memory of its own. Pass the tensors that it wraps."),
    )
    otherwise = f"has no bytes that can be reached, as inside vmap or grad ({error}). Pass a plain tensor."
    return next((cause for holds, cause in causes if holds), otherwise)


def _end_in_storage(tensor: Any) -> int:
    if not (size := tensor.nbytes):
        return 0
    if not tensor.is_contiguous():
        last = sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
        size = (last + 1) * tensor.itemsize
    return int(tensor.storage_offset() * tensor.itemsize + size)


def plain_types() -> tuple[type | None, ...]:
    """PyTorch's two classes of tensors whose methods can be believed, and the class of their storages."""
    torch = sys.modules.get("torch")
    return (torch.Tensor, torch.nn.Parameter, torch.UntypedStorage) if torch else (None, None, None)


def storage_of(owner: Any) -> object:
    """For the owner of an array that came from `Tensor.numpy`: its storage. Otherwise None."""
    torch = sys.modules.get("torch")
    return owner.untyped_storage() if torch and isinstance(owner, torch.Tensor) else None


def has_tensors(storage: Any) -> bool:
    """Whether anything but its Python object holds a storage."""
    return bool(sys.modules["torch"]._C._storage_Use_Count(storage._cdata) > 1)


def data_pointer_offset() -> int:
    """Where PyTorch's C++ storage has its data, deleter, context, device and size, a word each. 0 if nowhere."""
    size, word = 4321, ctypes.sizeof(ctypes.c_size_t)
    sample = sys.modules["torch"].UntypedStorage(size, device="cpu")
    words, data = (ctypes.c_size_t * 8).from_address(sample._cdata), sample.data_ptr()
    for at in range(1, 4):
        if words[at : at + 5 : 2] == [data, data, size]:
            return at * word
    warnings.warn("Weft does not know this PyTorch's storages. Do not resize one that Weft is using.", stacklevel=2)
    return 0


def gpu_to_order_on(array: Any) -> int | None:
    """The GPU whose default stream `export` would have the array's producer use, if any."""
    if not hasattr(array, "__dlpack__") or _is_cupy(array):
        return None
    kind, number = array.__dlpack_device__()
    return int(number) if kind in _CUDA_DEVICES else None


def export(array: Any, role: str, is_cuda: bool) -> tuple[object, int | None]:
    """For any other array: a DLPack capsule or a `CudaArray`, and the stream that may be working on it."""
    if _is_cupy(array):  # Its current stream may be one that is being captured, which no other stream may wait for.
        stream = sys.modules["cupy"].cuda.get_current_stream(array.device.id)
        return _capsule_of(array, _NO_STREAM_IN_DLPACK), stream.ptr
    if is_cuda:  # The producer makes the stream that it is told wait for its own work.
        return _capsule_of(array, _DEFAULT_STREAM_IN_DLPACK), _DEFAULT_STREAM
    if hasattr(array, "__dlpack__"):
        return _capsule_of(array, None), None
    if (interface := getattr(array, "__cuda_array_interface__", None)) is not None:
        # Before version 3 it names no stream, and the default one is meant.
        return _cuda_array_of(array, interface, role), interface.get("stream", _DEFAULT_STREAM)
    raise TypeError(
        f"{role} must have the buffer protocol, DLPack or the CUDA array interface, and {type(array).__name__} has not."
        + (" Encode it." if isinstance(array, str) else "")
    )


def _is_cupy(array: Any) -> bool:
    cupy = sys.modules.get("cupy")
    return cupy is not None and isinstance(array, cupy.ndarray)


def _capsule_of(array: Any, stream: int | None) -> object:
    try:
        return array.__dlpack__(stream=stream, max_version=(1, 0), copy=False)
    except TypeError:  # It is older than DLPack 1.
        return array.__dlpack__(stream=stream)


def _cuda_array_of(array: Any, interface: dict[str, Any], role: str) -> CudaArray:
    try:
        (address, is_read_only), item_type = interface["data"], interface["typestr"]
        shape, strides = tuple(map(int, interface["shape"])), tuple(map(int, interface.get("strides") or ()))
    except (KeyError, TypeError, ValueError) as error:
        raise TypeError(f"{role} has a malformed __cuda_array_interface__: {error!r}") from error
    item = re.match(r"[<>|=]([biufcmMSV])([1-9]\d*)", item_type)
    if item is None or interface.get("mask") is not None:
        raise TypeError(f"{role} has a mask, or items of the type {item_type!r}, which are not plain bytes")
    if min(shape, default=0) < 0 or len(strides) not in (0, len(shape)):
        raise TypeError(f"{role} has a malformed __cuda_array_interface__: the shape {shape} and strides {strides}")
    return CudaArray(int(address or 0), bool(is_read_only), int(item[2]), shape, strides, array)


def describe_stream(stream: Any, gpu: int) -> tuple[int, int]:
    """The handle of a CUDA stream, and its GPU, which is `gpu` unless the stream knows better."""
    torch = sys.modules.get("torch")
    if torch and isinstance(stream, torch.cuda.Stream):
        return stream.cuda_stream, stream.device_index
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1]), gpu
    handle = getattr(stream, "ptr", stream)
    if isinstance(handle, int) and not isinstance(handle, bool) and handle >= 0:
        return handle, gpu
    raise TypeError(f"a CUDA stream is a torch.cuda.Stream, a CuPy one, or its handle, and not {stream!r}")
