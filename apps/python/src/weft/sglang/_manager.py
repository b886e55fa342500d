"""The KV manager. SGLang's own decides what moves where and when, and its senders and receivers serve unchanged."""

import math
import types
from collections.abc import Sequence
from typing import Any

from .._sglang_plugin import BACKEND
from . import _engine
from ._agent import make_agent
from ._links import Link


class WeftKVManager(_engine.nixl.NixlKVManager):  # type: ignore[misc, name-defined]
    """`weft_agent` is its `weft.nixl` agent."""

    def register_to_bootstrap(self) -> None:
        # SGLang compares the two sides' names, and so keeps a server on Weft from meeting one on NIXL.
        self.transfer_backend = BACKEND
        super().register_to_bootstrap()

    def init_engine(self) -> None:
        self.transfer_backend = BACKEND
        cards = _engine.cards.get_ib_devices_for_gpu(self.kv_args.ib_device, self.kv_args.gpu_id)
        self.weft_agent = make_agent(self.local_ip, cards, _engine.envs.SGLANG_DISAGGREGATION_NIXL_BACKEND_PARAMS.get())
        self.transport = _engine.transport.NixlTransport(agent=self.weft_agent)
        self._links: dict[str, Link] = {}
        self._prepared_peers: set[str] = set()

    def _add_remote_peer(self, peer: Any) -> None:
        if (name := peer.agent_name) not in self._links:
            self._links[name] = Link(
                f"the decode rank at {peer.endpoint}:{peer.dst_port}",
                connect=lambda: self._connect_to_peer(peer),
                is_connected=lambda: self.weft_agent.weft_is_connected(name),
            )

    def _connect_to_peer(self, peer: Any) -> None:
        name = peer.agent_name
        if name in self._prepared_peers:
            self.transport.reload(self._peers[name].remote)
        elif name in self.decode_kv_args_table:  # SGLang would take a second registration for a duplicate.
            self._peers[name] = self._import_peer(peer)
            self._prepare_payload_xfer(peer)
            self._prepare_state_xfer(peer)
        else:
            super()._add_remote_peer(peer)
        if name in self._peers:  # Else SGLang has rejected its layout.
            self._prepared_peers.add(name)

    def _reload_invalidated_peers(self, room_transfer_infos: Any) -> None:
        """The peer's link does it, when a request next needs it."""

    def transfer_worker(self, queue: Any, *arguments: Any, **options: Any) -> None:
        def get() -> Any:
            chunk = queue.get()
            self._fail_unless_connected(chunk.room)
            return chunk

        super().transfer_worker(types.SimpleNamespace(get=get, put=queue.put), *arguments, **options)

    def _fail_unless_connected(self, room: int) -> None:
        """No write of the room is in flight between its chunks, so decode may be told why, and free its pages."""
        if self.request_status.get(room, _engine.nixl.KVPoll.Failed) == _engine.nixl.KVPoll.Failed:
            return
        for name, request in list(self.transfer_infos.get(room, {}).items()):
            if not request.is_dummy and name in self._links and (failure := self._links[name].failure()):
                self.conclude_failure(bootstrap_room=room, failure_reason=failure)
                return

    def _await_handles(self, handles: Sequence[Any], *, failure_seen: bool) -> Any:
        """SGLang polls without a pause, which takes a core from the copy, and the GIL from its scheduler."""
        if not failure_seen:
            for handle in handles:
                if handle.result is None:
                    self.weft_agent.weft_wait(handle.xfer, math.inf)
        return super()._await_handles(handles, failure_seen=failure_seen)
