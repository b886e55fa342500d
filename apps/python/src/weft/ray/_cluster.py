"""This process's place in a Ray cluster: where it listens, and whom it lets in."""

import os
import threading

from .._native import Worker
from .._secret import context_with_secret
from ._ray import ray

# isort: split
from ._exchange import Exchange  # It imports PyTorch, whose absence `_ray` explains.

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
    # Where Ray does not encrypt, the secret and the keys cross the network in clear, and encryption would hide nothing.
    ray_encrypts = os.environ.get("RAY_USE_TLS", "0").lower() in ("1", "true")
    context, secret = context_with_secret({}, network=None if ray_encrypts else "trusted")
    return Exchange(context, host, secret)
