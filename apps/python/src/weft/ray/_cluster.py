"""This process's place in a Ray cluster: the secret that the cluster's processes share, and the node's address."""

import os
import secrets
import threading

from .._native import Context
from ._ray import ray, store

# isort: split
from ._exchange import Exchange  # It imports PyTorch, whose absence `_ray` explains.

_CREDENTIALS = ("WEFT_SECRET", "WEFT_SECRET_FILE", "WEFT_CERTIFICATE_FILE")

_lock = threading.Lock()
_joined: tuple[str, Exchange] | None = None


def context() -> Context:
    """The context that this process's transfers use. It connects to those of the cluster's other processes."""
    return exchange().worker.context


def exchange() -> Exchange:
    """Made at the first use, and again for a driver that has gone on to another cluster."""
    global _joined  # noqa: PLW0603
    if not ray.is_initialized():
        raise RuntimeError("weft.ray needs a cluster. Call ray.init() first.")
    node = ray.get_runtime_context().get_node_id()
    with _lock:
        if _joined is None or _joined[0] != node:
            _joined = node, Exchange(_make_context(), ray.util.get_node_ip_address())
        return _joined[1]


def exchange_if_any() -> Exchange | None:
    return _joined[1] if _joined else None


def _make_context() -> Context:
    as_set = Context()
    given = {name for name, setting in as_set.settings().items() if setting.source != "default"}
    if given.intersection(_CREDENTIALS):
        return as_set
    # Whoever can read Ray's own store can run any task, so the secret lets in just those whom Ray does.
    store._internal_kv_put(b"secret", secrets.token_hex(32), overwrite=False, namespace=b"weft")
    settings = {"secret": store._internal_kv_get(b"secret", namespace=b"weft").decode()}
    # Where Ray does not encrypt, the secret and the keys cross the network in clear, and encryption would hide nothing.
    if "WEFT_NETWORK" not in given and os.environ.get("RAY_USE_TLS", "0").lower() not in ("1", "true"):
        settings["network"] = "trusted"
    return Context(**settings)
