"""The parts of Ray and PyTorch that the transport builds on."""

from .._frameworks import Framework

_load = Framework("weft.ray", "Ray", "2.60 or newer", package="ray").load

registry = _load("ray.experimental.rdt.util", "register_tensor_transport")
interface = _load("ray.experimental.rdt.tensor_transport_manager", "TensorTransportManager", "FetchRequest")
exceptions = _load("ray.exceptions", "RayDirectTransportError")
constants = _load("ray._private.ray_constants", "RDT_FETCH_FAIL_TIMEOUT_SECONDS")
ray = _load("ray", "is_initialized")
torch = Framework("weft.ray", "PyTorch", "2.1 or newer", package="torch").load("torch", "UntypedStorage")
