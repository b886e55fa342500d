"""Gloo's sends and receives, from PyTorch. The receiver is taken to know each transfer's places and size already."""

import os
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed

from .engine import Engine, Run, humble_thread
from .side import Side
from .work import LONGEST_NOTE, Job

_NOTE_TAG = 1


class Gloo(Engine):
    def __init__(self, side: Side) -> None:
        super().__init__(side)
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        self.other = int(side.is_initiator)
        self.folder = tempfile.TemporaryDirectory()
        folder = min(self.folder.name, side.swap(self.folder.name))
        store = torch.distributed.FileStore(str(Path(folder, "store")), 2)
        with humble_thread() as thread:  # Gloo's own thread inherits that. It spins while it waits for the caller.
            self.group: Any = thread.submit(torch.distributed.ProcessGroupGloo, store, 1 - self.other, 2).result()
        self.letters = [bytearray(1 + LONGEST_NOTE) for _ in range(2)]
        self.outgoing, self.incoming = ([torch.frombuffer(letter, dtype=torch.uint8)] for letter in self.letters)

    def close(self) -> None:
        del self.group
        self.side.swap(None)
        self.folder.cleanup()

    def transfers(self, job: Job) -> Run:
        """Pages are packed into one message."""
        sends, is_read, page = self.side.sends(job), job.row.is_read, job.row.page
        move = self.group.send if sends else self.group.recv
        packed = torch.zeros(max(t.size * len(t.sources) for t in job.transfers) // 8, dtype=torch.int64)
        steps = []
        for transfer in job.transfers:
            pool, offsets = self.side.pieces(job, transfer)
            if page:
                pages = pool[: len(pool) // page * page].view(torch.int64).view(-1, page // 8)
                message = packed[: len(offsets) * page // 8].view(len(offsets), -1)
                steps.append((message, pages, torch.from_numpy(offsets // page)))
            else:
                steps.append((pool[offsets[0] : offsets[0] + transfer.size], None, None))

        def run() -> None:
            for message, pages, numbers in steps:
                if is_read:
                    self.signal(is_awaited=sends)
                if page and sends:
                    torch.index_select(pages, 0, numbers, out=message)
                move([message], self.other, 0).wait()
                if page and not sends:
                    pages.index_copy_(0, numbers, message)
                if not is_read:
                    self.signal(is_awaited=sends)

        return run

    def notify(self, note: bytes) -> None:
        self.letters[0][0], self.letters[0][1 : 1 + len(note)] = len(note) - 1, note
        self.group.send(self.outgoing, self.other, _NOTE_TAG).wait()

    def receive(self, count: int) -> list[bytes]:
        received, letter = [], self.letters[1]
        for _ in range(count):
            self.group.recv(self.incoming, self.other, _NOTE_TAG).wait()
            received.append(bytes(letter[1 : 2 + letter[0]]))
        return received
