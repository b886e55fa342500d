"""What moves a pair's cache, and on which settings: Weft, or NIXL."""

import dataclasses
from typing import Any

# Prefill frees the blocks of a request that decode never fetched after this long. Decode renews it every sixth of it.
_LEASE_S = 6
_UCX_TRANSPORTS = {"shm": "sm,self,tcp", "tcp": "tcp,self"}


@dataclasses.dataclass(frozen=True)
class NixlSettings:
    threads: int
    error_handling: str
    has_progress_thread: bool


NIXL_SETTINGS = {
    "default": NixlSettings(4, "peer", True),  # As vLLM sets it up.
    "tuned": NixlSettings(0, "none", True),
    "patched": NixlSettings(0, "none", False),  # No option of any vLLM turns the progress thread off.
}


@dataclasses.dataclass(frozen=True)
class Setup:
    name: str
    lane: str
    connector: dict[str, Any]
    variables: dict[str, str]
    nixl: NixlSettings | None = None

    @property
    def needs_patch(self) -> bool:
        return self.nixl is not None and not self.nixl.has_progress_thread


def _connector(**extra: object) -> dict[str, Any]:
    return {
        "kv_connector": "NixlConnector",
        "kv_load_failure_policy": "recompute",
        "kv_connector_extra_config": {"kv_lease_duration": _LEASE_S, **extra},
    }


def on_weft(lane: str) -> Setup:
    return Setup("weft", lane, _connector() | {"kv_connector_module_path": "weft.vllm"}, {"WEFT_TRANSPORTS": lane})


def on_nixl(lane: str, name: str) -> Setup:
    settings = NIXL_SETTINGS[name]
    connector = _connector(num_threads=settings.threads)
    return Setup(f"nixl-{name}", lane, connector, {"UCX_TLS": _UCX_TRANSPORTS[lane]}, settings)
