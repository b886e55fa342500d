"""Which holder gives which bytes in each step, as page tables that are made once."""

import weakref
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from .._native import Pages, PageTable, RemotePages, RemotePageTable
from ._boxes import Box
from ._errors import Mismatch
from ._layout import Layout, Piece
from ._peers import Card
from ._store import Store

_MOST_PLANS = 16
# Another layout's relay is worth a plan if it has this share of the smaller side's bytes.
_USEFUL_SHARE = 1 / 8


class _Geometry(NamedTuple):
    """Boxes that agree on this move as the tensors of one table. The axes are pairs of a size and a stride."""

    page_size: int
    here: tuple[tuple[int, int], ...]
    there: tuple[tuple[int, int], ...]

    @staticmethod
    def of(box: Box, item_size: int, mine: Piece, theirs: Piece) -> "_Geometry":
        page_size = item_size
        axes: list[tuple[int, int, int]] = []
        for here, there, size in sorted(zip(mine.strides, theirs.strides, box.size, strict=True)):
            if size == 1:
                continue
            if not axes and here == there == page_size:
                page_size *= size
            elif axes and (here, there) == (axes[0][0] * axes[0][1], axes[0][0] * axes[0][2]):
                axes[0] = (axes[0][0] * size, *axes[0][1:])
            else:
                axes.insert(0, (size, here, there))
        return _Geometry(page_size, tuple((n, here) for n, here, _ in axes), tuple((n, there) for n, _, there in axes))


def _pages(table: Any, regions: Sequence[Any], places: list[tuple[int, int]], page_size: int, axes: Any) -> Any:
    extent = page_size + sum((size - 1) * stride for size, stride in axes)
    tensors = [regions[region].slice(offset, extent) for region, offset in places]
    return table(tensors, page_size, dims={f"axis{number}": axis for number, axis in enumerate(axes)}).select()


class Leg:
    """What one holder gives in one step."""

    def __init__(self, holder: int) -> None:
        self.holder = holder
        self.steps_needed = 0
        """Of the holder's own."""
        self.size = 0
        self._places: dict[_Geometry, tuple[list[tuple[int, int]], list[tuple[int, int]]]] = {}
        self._pairs: weakref.WeakKeyDictionary[Card, list[tuple[Pages, RemotePages]]] = weakref.WeakKeyDictionary()

    def add(self, box: Box, item_size: int, mine: Piece, theirs: Piece) -> None:
        here, there = self._places.setdefault(_Geometry.of(box, item_size, mine, theirs), ([], []))
        here.append((mine.region, mine.offset_of(box)))
        there.append((theirs.region, theirs.offset_of(box)))
        self.steps_needed = max(self.steps_needed, theirs.step + 1)
        self.size += box.volume * item_size

    def pairs(self, store: Store, card: Card) -> list[tuple[Pages, RemotePages]]:
        if (pairs := self._pairs.get(card)) is None:
            pairs = self._pairs[card] = [
                (
                    _pages(PageTable, store.regions, here, geometry.page_size, geometry.here),
                    _pages(RemotePageTable, card.regions, there, geometry.page_size, geometry.there),
                )
                for geometry, (here, there) in self._places.items()
            ]
        return pairs


def _plan(layout: Layout, holders: Sequence[Layout], relays: int) -> list[list[Leg]]:
    """The first `relays` holders come first. The others take turns at what several of them have, by its name."""
    steps: list[dict[int, Leg]] = [{} for _ in layout.step_sizes]
    ranks = list(range(relays, len(holders)))
    for mine in layout.pieces:
        turn = zlib.crc32(mine.name.encode()) % (len(ranks) or 1)
        item_size, left = layout.kinds[mine.name].dtype.itemsize, [mine.box]
        for holder in (*range(relays), *ranks[turn:], *ranks[:turn]):
            for theirs in holders[holder].by_name.get(mine.name, ()):
                rest: list[Box] = []
                for box in left:
                    if (common := box.overlap(theirs.box)) is None:
                        rest.append(box)
                    else:
                        steps[mine.step].setdefault(holder, Leg(holder)).add(common, item_size, mine, theirs)
                        rest.extend(box.without(common))
                left = rest
            if not left:
                break
        if left:
            raise Mismatch(
                f'none of the publisher\'s {len(ranks)} ranks has "{mine.name}"{left[0]}, so nothing was written. '
                "Each rank of a sharded trainer has to join one Publisher: give them all the same group."
            )
    return [list(legs.values()) for legs in steps]


class Plans:
    """For filling one store."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._plans: dict[tuple[object, ...], list[list[Leg]]] = {}
        self.is_useful: dict[bytes, bool] = {}
        """By the digests that `judge` has seen."""

    def get(self, cards: Sequence[Card], relays: int) -> list[list[Leg]]:
        key = (relays, *[card.digest for card in cards])
        if (plan := self._plans.pop(key, None)) is None:
            layouts = [self._layout if card.digest == self._layout.digest else card.layout for card in cards]
            plan = _plan(self._layout, layouts, relays)
            if len(self._plans) >= _MOST_PLANS:
                del self._plans[next(iter(self._plans))]
        self._plans[key] = plan
        return plan

    def judge(self, card: Card) -> None:
        layout = self._layout
        shared = sum(
            layout.size_of(mine.name, common)
            for mine in layout.pieces
            for theirs in card.layout.by_name.get(mine.name, ())
            if (common := mine.box.overlap(theirs.box))
        )
        self.is_useful[card.digest] = shared > _USEFUL_SHARE * min(layout.size, card.layout.size)
