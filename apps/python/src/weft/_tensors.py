"""What the extension asks of tensors and CUDA streams. It imports no framework: whoever has a tensor has done that."""

import sys
from typing import Any

_CUDA_DEVICES = (2, 13)  # DLPack's numbers for GPU memory and for managed memory.
_DEFAULT_STREAM = 0
_DEFAULT_STREAM_IN_DLPACK = 1


def export(tensor: Any, role: str) -> tuple[object, int | None]:
    """A DLPack capsule, and the CUDA stream that may still be working on the memory."""
    torch = sys.modules.get("torch")
    if torch and isinstance(tensor, torch.Tensor):
        if tensor.is_conj() or tensor.is_neg():
            raise BufferError(f"{role} is a lazy view, whose bytes are not its values. Call resolve_conj/resolve_neg.")
        # Unlike __dlpack__, this takes a tensor that has a gradient or is on another GPU than the current one.
        capsule = torch.utils.dlpack.to_dlpack(tensor)
        return capsule, busy_stream(torch.cuda.current_stream(tensor.device)) if tensor.is_cuda else None

    if not hasattr(tensor, "__dlpack__"):
        hint = " Encode it." if isinstance(tensor, str) else ""
        raise TypeError(f"{role} must have the buffer protocol or DLPack, and {type(tensor).__name__} has not.{hint}")
    # The producer makes the stream that it is told wait for its own work.
    is_cuda = tensor.__dlpack_device__()[0] in _CUDA_DEVICES
    stream = _DEFAULT_STREAM_IN_DLPACK if is_cuda else None
    try:
        capsule = tensor.__dlpack__(stream=stream, max_version=(1, 0), copy=False)
    except TypeError:  # It is older than DLPack 1.
        capsule = tensor.__dlpack__(stream=stream)
    return capsule, _DEFAULT_STREAM if is_cuda else None


def on_host(indices: Any) -> object:
    return indices.cpu() if getattr(indices, "is_cuda", False) else indices


def busy_stream(stream: Any) -> int | None:
    """The handle of a CUDA stream, or None if it is known to be idle."""
    torch = sys.modules.get("torch")
    if torch and isinstance(stream, torch.cuda.Stream):
        # Asking also gives this thread a CUDA context, without which the default stream's handle means nothing.
        if stream.query():
            return None
        if stream.cuda_stream == _DEFAULT_STREAM and stream.device.index != torch.cuda.current_device():
            stream.synchronize()  # That handle would name the default stream of the wrong GPU.
            return None
        return int(stream.cuda_stream)
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    handle = getattr(stream, "ptr", stream)
    if isinstance(handle, int) and not isinstance(handle, bool) and handle >= 0:
        return handle
    raise TypeError(f"a CUDA stream is a torch.cuda.Stream, a CuPy one, or its handle, and not {stream!r}")
