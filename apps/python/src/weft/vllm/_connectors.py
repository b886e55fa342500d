"""The connectors, which let vLLM's NIXL worker make its agent of `weft.nixl`."""

import contextlib
import socket
from collections.abc import Iterator, Mapping
from typing import Any

from weft import nixl

from . import _engine
from ._cache import move_to_shared_memory

# vLLM asks once in a step whether a transfer is done, and a step on the CPU takes far longer than a transfer. So to
# wait this long from the post saves the request a step, and leaves the core to the copy. A GPU's engine never waits.
_CPU_PATIENCE_S = 0.02


def _listening_address() -> str:
    """Peers reach the workers where they reach vLLM's side channel, which by default is on this host alone."""
    try:
        with socket.create_server((_engine.envs.VLLM_NIXL_SIDE_CHANNEL_HOST, 0)) as trial:
            return f"{trial.getsockname()[0]}:0"
    except OSError:  # The side channel is on another node of this engine, or has an IPv6 address.
        return "[::]:0" if ":" in _engine.envs.VLLM_NIXL_SIDE_CHANNEL_HOST else "0.0.0.0:0"


def _is_on_cpu() -> bool:
    return bool(_engine.platforms.current_platform.is_cpu())


def _agent_class(extra_config: Mapping[str, Any]) -> type[nixl.nixl_agent]:
    patience_s = _CPU_PATIENCE_S if _is_on_cpu() else 0.0
    own = {name: str(value) for name, value in extra_config.items() if name.startswith("weft_")}

    class Agent(nixl.nixl_agent):
        def create_backend(self, backend: str, initParams: Mapping[str, str] = {}) -> None:
            super().create_backend(backend, {"weft_listen": _listening_address(), **initParams, **own})

        def check_xfer_state(self, handle: nixl.nixl_xfer_handle) -> str:
            self.weft_wait(handle, patience_s)
            return super().check_xfer_state(handle)

    return Agent


@contextlib.contextmanager
def _weft_in_place_of_nixl(extra_config: Mapping[str, Any]) -> Iterator[None]:
    """vLLM's worker takes these from its module as it is made. Afterwards they are NIXL's again, for other users."""
    names = vars(_engine.worker)
    stand_ins = {
        "NixlWrapper": _agent_class(extra_config),
        "nixl_agent_config": nixl.nixl_agent_config,
        "nixl_thread_sync_t": nixl.nixl_thread_sync_t,
        "check_nixl_version": lambda minimum: None,  # The version of a NIXL that is not used does not matter.
    }
    originals = {name: names[name] for name in stand_ins if name in names}
    names.update({name: stand_ins[name] for name in originals})
    try:
        yield
    finally:
        names.update(originals)


class _OnWeft:
    """Comes before one of vLLM's NIXL connectors among a class's bases."""

    connector_worker: Any

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        with _weft_in_place_of_nixl(vllm_config.kv_transfer_config.kv_connector_extra_config):
            super().__init__(vllm_config, role, kv_cache_config)  # type: ignore[call-arg]

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        # An engine that is to be restored from a checkpoint has no agent yet.
        if _is_on_cpu() and hasattr(self.connector_worker, "nixl_wrapper"):
            move_to_shared_memory(kv_caches.values(), self.connector_worker.nixl_wrapper.weft_allocate)
        super().register_kv_caches(kv_caches)  # type: ignore[misc]


class WeftConnector(_OnWeft, _engine.connectors.NixlPullConnector):  # type: ignore[misc]
    """Decode reads the cache from prefill."""

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        config = vllm_config.kv_transfer_config
        if config.get_from_extra_config("transfer_mode", "pull") != "pull":
            raise ValueError('This connector pulls. To push, give "kv_connector" as "NixlPushConnector".')
        # Only under NIXL's name does vLLM align the cache's layout for a transfer between such engines.
        if config.kv_connector == "WeftConnector" and vllm_config.parallel_config.decode_context_parallel_size > 1:
            raise ValueError('With decode context parallelism, give "kv_connector" as "NixlConnector".')
        super().__init__(vllm_config, role, kv_cache_config)


class WeftPushConnector(_OnWeft, _engine.connectors.NixlPushConnector):  # type: ignore[misc]
    """Prefill writes the cache to decode."""


# Newer workers know a lost peer by this name, long after they were made, and use it in `isinstance` alone.
if hasattr(_engine.worker, "nixlRemoteDisconnectError"):
    _engine.worker.nixlRemoteDisconnectError = (
        nixl.nixlRemoteDisconnectError,
        _engine.worker.nixlRemoteDisconnectError or (),
    )

# vLLM's MultiConnector finds the class for a connector's statistics by that class's name.
for _connector in (WeftConnector, WeftPushConnector):
    with contextlib.suppress(ValueError):  # The program has registered it already.
        _engine.factory.KVConnectorFactory.register_connector(_connector.__name__, __package__, _connector.__name__)
