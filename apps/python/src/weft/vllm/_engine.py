"""The parts of vLLM that the connectors build on."""

from .._frameworks import Framework

_load = Framework("weft.vllm", "vLLM", "0.32 to 0.36", package="vllm").load
_TRANSFER = "vllm.distributed.kv_transfer.kv_connector"

envs = _load("vllm.envs", "VLLM_NIXL_SIDE_CHANNEL_HOST")
platforms = _load("vllm.platforms", "current_platform")
factory = _load(f"{_TRANSFER}.factory", "KVConnectorFactory")
connectors = _load(f"{_TRANSFER}.v1.nixl.connector", "NixlPullConnector", "NixlPushConnector")
worker = _load(f"{_TRANSFER}.v1.nixl.base_worker", "NixlWrapper", "nixl_agent_config")
