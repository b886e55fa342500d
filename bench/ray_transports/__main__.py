"""Measure Weft beside Ray's object store and its Gloo and NIXL transports, within a node and across two.

One actor returns a list of PyTorch tensors, and another takes it as an argument. Each payload is checked. The
contestants take turns in a shuffled order, and each figure is the median of the rounds, in milliseconds. A peer's two
figures are for its defaults and for its best settings, and Weft has its defaults. The floor is a transport that moves
nothing. A ratio below the goal of 2 is bold, and makes the exit status 1.
"""

import argparse
import random
import re
import secrets
import statistics
import sys
from collections import defaultdict
from collections.abc import Sequence

import ray

from .contestants import PEERS, PLACES, Contestant, all_contestants

_GOAL = 2
_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20}


def sizes_of(payload: str, seed: int) -> list[int]:
    form = re.fullmatch(r"([1-9]\d*)x(~?)([1-9]\d*)([km]?)", payload)
    if not form:
        sys.exit(f"ray: {payload!r} is not a payload such as 1x64m, 1000x4k or 300x~100k")
    count, size, draw = int(form[1]), int(form[3]) * _UNITS[form[4]], random.Random(seed)
    return [draw.randint(1, 2 * size) if form[2] else size for _ in range(count)]


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("./run ray", description=__doc__)
    payloads = "COUNTxBYTES, with ~ for unequal sizes around that, as in 300x~100k; default: 1x128m 1000x4k"
    parser.add_argument("payloads", nargs="*", default=["1x128m", "1000x4k"], help=payloads)
    parser.add_argument("--without", nargs="+", default=[], choices=PEERS, metavar="PEER", help="leave these out")
    parser.add_argument("--rounds", type=int, choices=range(1, 100), default=5, metavar="N", help="default: 5")
    parser.add_argument(
        "--transfers", type=int, choices=range(1, 100), default=5, metavar="N", help="in a turn; default: 5"
    )
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6), help="default: a new one")
    return parser.parse_args()


def measure(
    contestants: Sequence[Contestant], place: str, sizes: list[int], seed: int, rounds: int, transfers: int
) -> dict[Contestant, float]:
    seconds, draw = defaultdict(list), random.Random(seed)
    for contestant in contestants:
        contestant.prepare(place, sizes, seed)
    for _ in range(rounds):
        for contestant in draw.sample(contestants, len(contestants)):
            seconds[contestant].append(contestant.take_turn(place, transfers))
    for contestant in contestants:
        contestant.prepare(place, [], seed)
    return {contestant: 1e3 * statistics.median(seconds[contestant]) for contestant in contestants}


def report(row: str, figures: dict[Contestant, float]) -> bool:
    """Prints a row of the table, and says whether it meets the goal."""
    as_is = {each.name: figure for each, figure in figures.items() if not each.settings}
    peers = [peer for peer in PEERS if peer in as_is]
    best = {peer: min(figure for each, figure in figures.items() if each.name == peer) for peer in peers}

    def cell(figure: float) -> str:
        ratio = figure / as_is["Weft"]
        return f"{figure:.3g} " + (f"({ratio:.2f})" if ratio >= _GOAL else f"**({ratio:.2f})**")

    cells = [f"{cell(as_is[peer])}, {cell(best[peer])}" for peer in peers]
    print("|", " | ".join([row, f"{as_is['Weft']:.3g}", *cells, f"{as_is['floor']:.3g}"]), "|", flush=True)
    return all(figure >= _GOAL * as_is["Weft"] for figure in best.values())


def main() -> int:
    options = _parse_options()
    payloads = {payload: sizes_of(payload, options.seed) for payload in options.payloads}
    ray.init("auto", logging_level="ERROR", log_to_driver=False)
    contestants = [
        each
        for each in all_contestants(max(sum(sizes) for sizes in payloads.values()))
        if each.name not in options.without
    ]
    columns = ["tensors", "Weft", *(peer for peer in PEERS if peer not in options.without), "floor"]
    print(f"Seed {options.seed}.\n\n|", " | ".join(columns), "|\n" + "|---" * len(columns) + "|", flush=True)
    met = [
        report(
            f"{payload}, {place}", measure(contestants, place, sizes, options.seed, options.rounds, options.transfers)
        )
        for payload, sizes in payloads.items()
        for place in PLACES
    ]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
