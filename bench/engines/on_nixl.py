"""One program for NIXL and for `weft.nixl`. It polls, since that interface has no call that waits."""

import importlib
import os
from functools import partial
from typing import Any

import numpy as np

from .engine import Engine, Run
from .side import Side
from .work import Job, Kind


class Agent(Engine):
    def __init__(self, side: Side, package: str, parameters: dict[str, str], variables: dict[str, str]) -> None:
        super().__init__(side)
        api = importlib.import_module(package)
        # NIXL's own progress thread would only compete with the polling one for the core.
        config = api.nixl_agent_config(enable_prog_thread=False, backends=[])
        self.agent: Any = api.nixl_agent("initiator" if side.is_initiator else "target", config)
        os.environ.update(variables)
        self.agent.create_backend("UCX", parameters)
        for name in variables:
            del os.environ[name]
        self.registered = self.agent.register_memory([side.source, side.target])
        self.addresses = side.source.data_ptr(), side.target.data_ptr()
        metadata, self.remote_addresses = side.swap((self.agent.get_agent_metadata(), self.addresses))
        self.other = self.agent.add_remote_agent(metadata).decode()
        self.progress = self.agent.get_new_notifs if package == "nixl" else None
        self.lists: dict[tuple[int, bool], list[Any]] = {}

    def close(self) -> None:
        for handles in self.lists.values():
            for handle in handles:
                self.agent.release_dlist_handle(handle)
        self.agent.remove_remote_agent(self.other)
        self.side.swap(None, self.progress)
        self.agent.deregister_memory(self.registered)
        self.agent = self.progress = None

    def transfers(self, job: Job) -> Run:
        if not self.side.is_initiator:
            return partial(self.receive, len(job.notes))
        agent, is_read, page = self.agent, job.row.is_read, job.row.page
        verb = "READ" if is_read else "WRITE"
        mine, theirs = self.addresses[is_read], self.remote_addresses[not is_read]
        sides = job.local_and_remote()
        if job.row.kind is Kind.TENSORS:
            descs = partial(agent.get_xfer_descs, mem_type="DRAM")
            tensors = [
                ([(mine + int(a[0]), t.size, 0)], [(theirs + int(b[0]), t.size, 0)], t.note) for t, a, b in sides
            ]
            handles = (agent.initialize_xfer(verb, descs(a), descs(b), self.other, note) for a, b, note in tensors)
        else:
            if (page, is_read) not in self.lists:
                self.lists[page, is_read] = [
                    self._list("NIXL_INIT_AGENT", mine, page),
                    self._list(self.other, theirs, page),
                ]
            local, remote = self.lists[page, is_read]
            requests = [((a // page).astype(np.int32), (b // page).astype(np.int32), t.note) for t, a, b in sides]
            handles = (agent.make_prepped_xfer(verb, local, a, remote, b, note) for a, b, note in requests)

        def run() -> None:
            for handle in handles:
                state = agent.transfer(handle)
                while state == "PROC":
                    state = agent.check_xfer_state(handle)
                agent.release_xfer_handle(handle)

        return run

    def _list(self, owner: str, address: int, page: int) -> Any:
        return self.agent.prep_xfer_dlist(
            owner, np.array([[address, page, 0, page, len(self.side.source) // page]]), "DRAM"
        )

    def notify(self, note: bytes) -> None:
        self.agent.send_notif(self.other, note)

    def receive(self, count: int) -> list[bytes]:
        received: list[bytes] = []
        take = self.agent.get_new_notifs
        while len(received) < count:
            if new := take():
                received += new[self.other]
        return received
