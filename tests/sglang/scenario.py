"""What the servers of a test hold, and what they are asked to move."""

import dataclasses
import itertools
import random


@dataclasses.dataclass(frozen=True)
class Model:
    """`state` names the kinds of SGLang's `StateType` that it has beside the KV cache.

    With `prepares_state`, prefill moves that through prepared lists, which SGLang itself does only on a GPU. Decode
    calls its first `host_buffers` DRAM and the others VRAM, as with HiSparse.
    """

    layers: int = 3
    heads: int = 4
    head_size: int = 32
    page_size: int = 4
    pages: int = 256
    is_mla: bool = False
    state: tuple[str, ...] = ()
    prepares_state: bool = False
    host_buffers: int = 0


@dataclasses.dataclass(frozen=True)
class Request:
    """`chunks` is how many parts prefill sends it in. The room also picks its slots, and seeds its content."""

    room: int
    prefill_pages: list[int]
    decode_pages: list[int]
    chunks: int = 1


_rooms = itertools.count(1)


def requests_of(model, *sizes, chunks=1, is_shuffled=True):
    """Requests with these numbers of pages, which share none. SGLang never gives out page 0."""
    rooms, total = [next(_rooms) for _ in sizes], sum(sizes)
    dice = random.Random(rooms[0])

    def free_pages():
        if is_shuffled:
            return iter(dice.sample(range(1, model.pages), total))
        return itertools.count(dice.randrange(1, model.pages - total + 1))

    sides = free_pages(), free_pages()
    return [
        Request(room, *(list(itertools.islice(side, size)) for side in sides), min(chunks, max(size, 1)))
        for room, size in zip(rooms, sizes, strict=True)
    ]
