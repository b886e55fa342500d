"""Who takes part, with which settings, and in which rows."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from .engine import Engine
from .limits import BareSocket, Copies
from .on_gloo import Gloo
from .on_mooncake import Mooncake
from .on_nixl import Agent
from .on_weft import TRANSPORTS, Awaiting, Blocking
from .side import Side
from .work import Kind, Row

LINKS = ("local", "tcp")
INTERFACES = ("blocking", "inline", "asyncio", "weft.nixl")
PEERS = ("NIXL", "Mooncake", "Gloo")
LIMIT = "limit"

_UCX_TCP = {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo"}
_LARGE_SEGMENTS = {"UCX_TCP_TX_SEG_SIZE": "1M", "UCX_TCP_RX_SEG_SIZE": "1M"}
# The handling of errors, and UCX's variables. Without `cma`, UCX copies twice but uses both cores.
_NIXL_SETTINGS = [
    ("local", "none", {"UCX_TLS": "shm,self"}),
    ("local", "none", {"UCX_TLS": "posix,self"}),
    ("tcp", "none", _UCX_TCP),
    ("tcp", "none", _UCX_TCP | _LARGE_SEGMENTS),
    ("tcp", "peer", _UCX_TCP | _LARGE_SEGMENTS),
]


@dataclass(frozen=True)
class Contestant:
    """Of those with one name, the best counts in each row."""

    name: str
    link: str
    open: Callable[[Side], Engine]
    runs: Callable[[Row], bool] = lambda _row: True
    settings: str = ""

    def __str__(self) -> str:
        return f"{self.link} {self.name} {self.settings}".strip()

    def counts_on(self, link: str) -> bool:
        """Within a host, a peer may use tcp if that is its fastest way."""
        return link == self.link or (self.name in PEERS and link == "local")

    def takes_part(self, row: Row, cases: list[tuple[str, Row]]) -> bool:
        return self.runs(row) and any(self.counts_on(link) and each == row for link, each in cases)


def all_contestants(gather: Path) -> list[Contestant]:
    chosen = []
    for link in LINKS:
        parameters = {"weft_listen": "127.0.0.1:0", "weft_transports": TRANSPORTS[link], "weft_network": "trusted"}
        chosen += [
            Contestant("blocking", link, partial(Blocking, link=link)),
            Contestant("inline", link, partial(Blocking, link=link, is_inline=True)),
            Contestant("asyncio", link, partial(Awaiting, link=link)),
            Contestant("weft.nixl", link, partial(Agent, package="weft.nixl", parameters=parameters, variables={})),
        ]
    for link, mode, variables in _NIXL_SETTINGS:
        agent = partial(Agent, package="nixl", parameters={"ucx_error_handling_mode": mode}, variables=variables)
        words = [f"ucx_error_handling_mode={mode}", *map("=".join, variables.items())]
        chosen.append(Contestant("NIXL", link, agent, settings=" ".join(words)))
    return [
        *chosen,
        Contestant("Mooncake", "tcp", Mooncake, lambda row: row.kind in (Kind.PAGES, Kind.TENSORS)),
        Contestant("Gloo", "tcp", Gloo),
        Contestant(LIMIT, "local", partial(Copies, library=gather), lambda row: row.is_bulk),
        Contestant(LIMIT, "tcp", BareSocket, lambda row: row.kind is not Kind.STREAM),
    ]
