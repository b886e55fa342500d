"""Imports the parts of vLLM that the connectors build on, or says what is wrong with the vLLM that is here."""

import importlib
import importlib.util
from typing import Any

_SUITABLE = "weft.vllm is written for vLLM 0.32 to 0.36"
_TRANSFER = "vllm.distributed.kv_transfer.kv_connector"


def _load(module_name: str, *members: str) -> Any:
    if importlib.util.find_spec("vllm") is None:
        raise ModuleNotFoundError(f"{_SUITABLE}, and no vLLM is installed in this Python.", name="vllm")
    try:
        module = importlib.import_module(module_name)
        for member in members:
            getattr(module, member)
    except (ImportError, AttributeError) as error:
        version = getattr(importlib.import_module("vllm"), "__version__", "of unknown version")
        raise ImportError(f"{_SUITABLE}. The vLLM here, {version}, lacks what it builds on: {error}") from error
    return module


envs = _load("vllm.envs", "VLLM_NIXL_SIDE_CHANNEL_HOST")
platforms = _load("vllm.platforms", "current_platform")
factory = _load(f"{_TRANSFER}.factory", "KVConnectorFactory")
connectors = _load(f"{_TRANSFER}.v1.nixl.connector", "NixlPullConnector", "NixlPushConnector")
worker = _load(f"{_TRANSFER}.v1.nixl.base_worker", "NixlWrapper", "nixl_agent_config")
