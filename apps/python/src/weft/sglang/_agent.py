"""Makes a rank's agent from SGLang's settings."""

import json
import os
import uuid

from weft import nixl


def _parameters_in(text: str) -> dict[str, str]:
    try:
        parameters = json.loads(text)
    except ValueError:
        parameters = None
    if not isinstance(parameters, dict) or not all(isinstance(value, str) for value in parameters.values()):
        raise ValueError("SGLANG_DISAGGREGATION_NIXL_BACKEND_PARAMS must be a JSON object whose values are strings")
    return parameters


def make_agent(host: str, cards: str | None, parameters: str) -> nixl.nixl_agent:
    """It listens on `host`, where peers reach this rank's control socket too. `parameters` is the user's JSON."""
    defaults = {"weft_listen": f"[{host}]:0" if ":" in host else f"{host}:0"}
    if cards and not os.environ.get("WEFT_NET_DEVICES"):  # As SGLang lets UCX_NET_DEVICES win.
        defaults["weft_net_devices"] = cards
    agent = nixl.nixl_agent(str(uuid.uuid4()), nixl.nixl_agent_config(backends=[]))
    agent.create_backend("UCX", defaults | _parameters_in(parameters))
    # SGLang gives that name to the cache on any device, the CPU included.
    agent._engine((), nixl.nixlBackendError).takes_host_memory_as_vram = True
    return agent
