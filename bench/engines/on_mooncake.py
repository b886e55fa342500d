"""Mooncake's transfer engine, over tcp. Its users send their notes by other means, so it is spared them."""

import functools
import importlib
import os
from typing import Any

from .engine import Engine, Run, humble_thread
from .side import Side
from .work import Job

_SETTINGS = {
    "MC_FORCE_TCP": "1",
    "MC_TCP_BIND_ADDRESS": "127.0.0.1",
    "MC_TCP_ENABLE_CONNECTION_POOL": "1",
    "MC_TCP_SLICE_SIZE": str(4 << 20),
    "MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER": "65535",
    "MC_LOG_LEVEL": "ERROR",
}


@functools.cache
def _start(side: Side) -> Any:
    """Once for all rounds, since it is slow to stop. Its threads sleep while it has no work."""
    os.environ.update(_SETTINGS | dict(os.environ))
    engine = importlib.import_module("mooncake.engine").TransferEngine()
    _check(engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", ""))
    for pool in (side.source, side.target):
        _check(engine.register_memory(pool.data_ptr(), pool.nbytes))
    return engine


def _check(status: int) -> None:
    if status != 0:
        raise RuntimeError(f"Mooncake has failed with the status {status}")


class Mooncake(Engine):
    def __init__(self, side: Side) -> None:
        super().__init__(side)
        self.engine = _start(side)
        self.addresses = side.source.data_ptr(), side.target.data_ptr()
        self.other, self.remote_addresses = side.swap((f"127.0.0.1:{self.engine.get_rpc_port()}", self.addresses))
        self.caller = humble_thread()  # A call spins until Mooncake's own thread has done the work.

    def close(self) -> None:
        self.caller.shutdown()

    def transfers(self, job: Job) -> Run:
        if not self.side.is_initiator:
            return lambda: None
        is_read = job.row.is_read
        move = self.engine.batch_transfer_sync_read if is_read else self.engine.batch_transfer_sync_write
        mine, theirs = self.addresses[is_read], self.remote_addresses[not is_read]
        batches = [
            ((mine + a).tolist(), (theirs + b).tolist(), [t.size] * len(a)) for t, a, b in job.local_and_remote()
        ]

        def run() -> None:
            for batch in batches:
                _check(move(self.other, *batch))

        return lambda: self.caller.submit(run).result()
