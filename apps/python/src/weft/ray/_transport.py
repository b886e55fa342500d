"""What Ray calls. The transport is one-sided: a sender offers its tensors, and each receiver reads them."""

import os
import weakref
from dataclasses import dataclass, field
from typing import Any

from ._cluster import exchange, exchanges
from ._exchange import Fetch, Offer
from ._ray import constants, exceptions, interface, ray, registry, torch

NAME = "WEFT"
# If Ray gave up first, its error would name no cause, and Weft's would be left for the next call with that object.
_LONGEST_WAIT = 0.9 * constants.RDT_FETCH_FAIL_TIMEOUT_SECONDS


@dataclass(eq=False)
class Description(interface.TensorTransportMetadata):  # type: ignore[misc]
    """Ray takes this from the sender to each receiver. Unpickling it registers the transport there."""

    offer: Offer | None = None
    failure: str = ""


@dataclass
class Transfer(interface.CommunicatorMetadata):  # type: ignore[misc]
    """Ray may call one off late, when the receiver has restarted and fetches the same object again."""

    name: bytes = field(default_factory=lambda: os.urandom(8))


@dataclass(eq=False)
class Request(interface.FetchRequest):  # type: ignore[misc]
    fetch: Fetch | None
    transfer: Transfer


class WeftTransport(interface.TensorTransportManager):  # type: ignore[misc]
    def __init__(self) -> None:
        self._awaited: dict[Fetch, Transfer] = {}
        self._may_restart: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()

    def tensor_transport_backend(self) -> str:
        return NAME

    @staticmethod
    def is_one_sided() -> bool:
        return True

    @staticmethod
    def can_abort_transport() -> bool:
        return True

    def actor_has_tensor_transport(self, actor: Any) -> bool:
        """Ray asks before each call. It registers transports in an actor only once, and a restart loses that."""
        if (may_restart := self._may_restart.get(actor)) is None:
            may_restart = self._may_restart[actor] = _may_restart(actor)
        if may_restart:
            # This group's thread is idle while the actor runs methods and receives.
            aside = actor.__ray_call__.options(concurrency_group="_ray_system_error", max_task_retries=-1)
            ray.wait([aside.remote(_be_imported)], timeout=_LONGEST_WAIT)
        return True  # The call itself will tell of a dead actor.

    def get_communicator_metadata(self, src_actor: Any, dst_actor: Any, backend: str | None = None) -> Transfer:
        return Transfer()

    def extract_tensor_transport_metadata(self, obj_id: str, rdt_object: list[Any]) -> Description:
        if not rdt_object:
            return Description([])
        try:
            offer = exchange().offer(obj_id, rdt_object)
        except Exception as error:  # Ray has stored the tensors, and frees them only if it gets a description.
            return Description([], failure=f"their sender could not offer them: {type(error).__name__}: {error}")
        return Description(list(map(offer.layouts.__getitem__, offer.kinds)), "cuda" if offer.gpus else "cpu", offer)

    def garbage_collect(self, obj_id: str, tensor_transport_meta: Description, tensors: list[Any]) -> None:
        for each in list(exchanges.values()):
            each.withdraw(obj_id)

    def send_multiple_tensors(
        self, tensors: list[Any], tensor_transport_metadata: Any, communicator_metadata: Any
    ) -> None:
        raise NotImplementedError("weft.ray is one-sided, so only a receiver moves tensors")

    def recv_multiple_tensors(
        self,
        obj_id: str,
        tensor_transport_metadata: Description,
        communicator_metadata: Any,
        target_buffers: list[Any] | None = None,
    ) -> list[Any]:
        request = self.fetch_multiple_tensors(obj_id, tensor_transport_metadata, communicator_metadata, target_buffers)
        return self.wait_fetch_complete(request)

    def fetch_multiple_tensors(
        self,
        obj_id: str,
        tensor_transport_metadata: Description,
        communicator_metadata: Any,
        target_buffers: list[Any] | None = None,
    ) -> Request:
        if failure := tensor_transport_metadata.failure:
            raise _failed(obj_id, failure)
        offer = tensor_transport_metadata.offer
        try:
            fetch = exchange().fetch(offer, target_buffers) if offer else None
        except Exception as error:
            raise _failed(obj_id, _cause(error)) from error
        return Request(obj_id, [], fetch, communicator_metadata)

    def wait_fetch_complete(self, fetch_request: Request, timeout: float = -1) -> list[Any]:
        if (fetch := fetch_request.fetch) is None:
            return []
        self._awaited[fetch] = fetch_request.transfer
        try:
            return fetch.wait(timeout if timeout >= 0 else _LONGEST_WAIT)
        except Exception as error:
            if isinstance(error, TimeoutError) and timeout >= 0:  # Ray makes its own kind of that.
                raise
            raise _failed(fetch_request.obj_id, _cause(error)) from error
        finally:
            del self._awaited[fetch]

    def abort_transport(self, obj_id: str, communicator_metadata: Any) -> None:
        for fetch, transfer in self._awaited.copy().items():
            if transfer == communicator_metadata:
                fetch.cancel()


def _be_imported(actor: object) -> None:
    """Unpickling this imports the module, which is all that it is for."""


def _may_restart(actor: Any) -> bool:
    """A handle does not tell. To take an actor for one that may only costs time."""
    try:
        state = ray._private.state
        return bool(state.gcs_pb2.ActorTableData.FromString(state.state.get_actor_info(actor._actor_id)).max_restarts)
    except Exception:
        return True


def _cause(error: Exception) -> str:
    hint = " The actor that made them may have died." if isinstance(error, ConnectionError) else ""
    return f"{type(error).__name__}: {str(error).rstrip('.')}.{hint}"


def _failed(obj_id: str, cause: str) -> Exception:
    failure: Exception = exceptions.RayDirectTransportError(f"Weft could not fetch the tensors of {obj_id}: {cause}")
    return failure


registry.register_tensor_transport(NAME, ["cpu", "cuda"], WeftTransport, torch.Tensor)
