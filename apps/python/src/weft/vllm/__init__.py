"""KV connectors for vLLM: its own NIXL connectors, with `weft.nixl` in place of NIXL.

vllm serve MODEL --kv-transfer-config \
    '{"kv_connector": "NixlConnector", "kv_connector_module_path": "weft.vllm", "kv_role": "kv_producer"}'
"""

from . import _engine  # noqa: F401 - It comes first, to name a missing vLLM before the NumPy or PyTorch that it brings.
from ._connectors import WeftConnector, WeftPushConnector

# vLLM adjusts some of its own settings to a connector's name, so it must find these under NIXL's names too.
NixlConnector = NixlPullConnector = WeftConnector
NixlPushConnector = WeftPushConnector

__all__ = ["NixlConnector", "NixlPullConnector", "NixlPushConnector", "WeftConnector", "WeftPushConnector"]
