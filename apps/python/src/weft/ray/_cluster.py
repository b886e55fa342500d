"""This process's place in a Ray cluster: where it listens, and whom it lets in."""

import os
import secrets
import threading

from .._native import Context, Worker
from ._ray import ray

# isort: split
from ._exchange import Exchange  # It imports PyTorch, whose absence `_ray` explains.

_CREDENTIALS = ("WEFT_SECRET", "WEFT_SECRET_FILE", "WEFT_CERTIFICATE_FILE")

_lock = threading.Lock()
exchanges: dict[str, Exchange] = {}
"""By the node's address. Only a driver that has gone on to another cluster has more than one."""


def worker() -> Worker:
    """The worker that moves this process's tensors, as for `weft.prometheus_text`."""
    return exchange().worker


def exchange() -> Exchange:
    host = ray.util.get_node_ip_address() if ray.is_initialized() else "127.0.0.1"
    with _lock:
        if host not in exchanges:
            exchanges[host] = _make_exchange(host)
        return exchanges[host]


def _make_exchange(host: str) -> Exchange:
    as_set = Context()
    given = {name for name, setting in as_set.settings().items() if setting.source != "default"}
    if given.intersection(_CREDENTIALS):
        return Exchange(as_set, host)
    settings = {"secret": f"random:{secrets.token_hex(32)}"}
    # Where Ray does not encrypt, the secret and the keys cross the network in clear, and encryption would hide nothing.
    if "WEFT_NETWORK" not in given and os.environ.get("RAY_USE_TLS", "0").lower() not in ("1", "true"):
        settings["network"] = "trusted"
    return Exchange(Context(**settings), host, settings["secret"])
