"""The shared words through which holders and readers agree.

Peers use a board only by reads, puts and atomics, which the owner's worker serves without the GIL. So a trainer that
is busy in Python holds up no reader, and a holder that has stopped holds no lock.

A holder changes a slot's record before it changes the slot's bytes. A reader looks at the record after each step that
it has read, and keeps the step only if the generation is the same. That alone keeps versions apart. A reader's pin only
asks the holder to spare the slot, and is ignored once it has gone quiet.
"""

import struct
import time
import zlib
from typing import Any, NamedTuple, cast

from .._native import Context

SLOTS = 8
_KEY = "60s"
_RECORD = struct.Struct(f"<QqIIQ{_KEY}")
_ENTRY = struct.Struct(f"<QqQ16s16s{_KEY}136p")
_SUM = struct.Struct("<I")
_WORD = struct.Struct("<Q")
RECORD_SIZE = _RECORD.size + _SUM.size
ENTRY_SIZE = _ENTRY.size + _SUM.size

# A board has the slots' records, their pins and a word for puts that only carry a signal. That of rank 0 goes on with
# the count of pulls that have begun, a ring of entries for the latest of those, and a word and an entry for each rank.
RECORDS_SIZE = SLOTS * RECORD_SIZE
_PINS_IN_SLOT = 8  # A generation takes the next one, so that a late reader cannot unpin its successor.
SCRAP = RECORDS_SIZE + SLOTS * _PINS_IN_SLOT * _WORD.size
ARRIVALS = SCRAP + _WORD.size
RING = ARRIVALS + _WORD.size
RING_ENTRIES = 1024
RANKS = RING + RING_ENTRIES * ENTRY_SIZE
RANK_SIZE = _WORD.size + ENTRY_SIZE

HEARTBEAT = 1 << 32
"""The low half of a pin counts readers, and they add this to it while they go on."""
NO_VERSION = -1


class Record(NamedTuple):
    generation: int
    version: int
    steps_done: int
    steps: int
    first_arrival: int
    """No pull of this version has an earlier ticket."""
    card_key: bytes


class Entry(NamedTuple):
    """A reader that is pulling or has pulled a version, or a rank that has joined."""

    ticket: int
    version: int
    generation: int
    digest: bytes
    host: bytes
    board_key: bytes
    address: bytes

    def pack(self) -> bytes:
        return _seal(_ENTRY.pack(*self))


def _seal(body: bytes) -> bytes:
    return body + _SUM.pack(zlib.crc32(body))


def _unseal(form: struct.Struct, data: bytes, at: int) -> Any:
    """None for what is unwritten, or was read while it was being written."""
    end = at + form.size
    return form.unpack_from(data, at) if _SUM.unpack_from(data, end)[0] == zlib.crc32(data[at:end]) else None


def entry_at(data: bytes, at: int) -> Entry | None:
    return Entry._make(fields) if (fields := _unseal(_ENTRY, data, at)) else None


def records_in(data: bytes) -> list[Record] | None:
    """Of the slots that have been used. None if one was being written."""
    records = []
    for at in range(0, RECORDS_SIZE, RECORD_SIZE):
        if not _WORD.unpack_from(data, at)[0]:
            break
        if not (fields := _unseal(_RECORD, data, at)):
            return None
        records.append(Record._make(fields))
    return records


def pin_of(slot: int, generation: int) -> int:
    return RECORDS_SIZE + (slot * _PINS_IN_SLOT + generation % _PINS_IN_SLOT) * _WORD.size


class Board:
    """The owner's side."""

    def __init__(self, context: Context, ranks: int = 0) -> None:
        self._region = context.allocate(RANKS + ranks * RANK_SIZE if ranks else RING)
        self._bytes = memoryview(cast(Any, self._region))  # Before 3.12 a type cannot say that it is a buffer.
        self.key = self._region.key
        self.records: list[Record] = []
        self._pins_seen: dict[int, tuple[int, float]] = {}

    def _word(self, at: int) -> int:
        return int(_WORD.unpack_from(self._bytes, at)[0])

    def _write(self, slot: int, record: Record) -> None:
        self.records[slot : slot + 1] = [record]
        self._bytes[slot * RECORD_SIZE : (slot + 1) * RECORD_SIZE] = _seal(_RECORD.pack(*record))

    def begin(self, slot: int, version: int, steps: int, card_key: bytes) -> int:
        """Call it before the slot's bytes change. Gives the new generation."""
        generation = self.records[slot].generation + 1 if slot < len(self.records) else 1
        _WORD.pack_into(self._bytes, pin_of(slot, generation), 0)
        self._pins_seen.pop(slot, None)
        self._write(slot, Record(generation, version, 0, steps, self._word(ARRIVALS), card_key))
        return generation

    def advance(self, slot: int, steps_done: int) -> None:
        generation, version, _, *rest = self.records[slot]
        self._write(slot, Record._make((generation, version, steps_done, *rest)))

    def hide(self, slot: int) -> None:
        if slot < len(self.records):
            self._write(slot, Record(self.records[slot].generation + 1, NO_VERSION, 0, 0, 0, b""))

    def is_being_read(self, slot: int, silence: float) -> bool:
        """Whether it is pinned, and the pin was not seen to stand still for `silence` seconds."""
        if self.records[slot].version == NO_VERSION:
            return False
        word, now = self._word(pin_of(slot, self.records[slot].generation)), time.monotonic()
        if self._pins_seen.get(slot, (None,))[0] != word:
            self._pins_seen[slot] = word, now
        return 0 < word % HEARTBEAT < HEARTBEAT // 2 and now - self._pins_seen[slot][1] < silence

    def withdraw(self, silence: float, limit: float) -> None:
        """Lets the pulls that are under way finish, for up to `limit` seconds, and then hides all slots."""
        start = time.monotonic()
        try:
            for slot in range(len(self.records)):
                while self.is_being_read(slot, silence) and (waited := time.monotonic() - start) < limit:
                    pause(waited)
        finally:
            for slot in range(len(self.records)):
                self.hide(slot)


def pause(waited: float) -> None:
    """Between two looks at a board. It adds a small share to a wait of any length."""
    time.sleep(min(200e-6 + waited / 16, 0.02))
