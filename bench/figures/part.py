"""What every part is given, and how it hands over its figures."""

import json
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
KIB, MIB = 1 << 10, 1 << 20
LANES = ("shm", "tcp")
MEMORIES = ("library", "heap")
OPERATIONS = {"tag_bw": "send", "put_bw": "put", "get": "read"}

Record = dict[str, Any]


class PartError(Exception):
    """A part could not take its figures."""


@dataclass(frozen=True)
class Options:
    programs: Path
    results: Path
    plots: Path
    rounds: int
    only: re.Pattern[str]

    def program(self, name: str) -> str:
        if not (self.programs / name).is_file():
            raise PartError(f"{self.programs / name} is not built. ./run figures builds it.")
        return str(self.programs / name)

    def wants(self, row: str) -> bool:
        return self.only.search(row) is not None

    def file_of(self, part: str) -> Path:
        return self.results / f"{part}.json"

    def save(self, part: str, records: list[Record]) -> None:
        if not records:
            raise PartError(f"no row matches {self.only.pattern!r}")
        self.file_of(part).write_text(json.dumps(records, indent=1) + "\n")

    def load(self, part: str) -> list[Record]:
        return list(json.loads(self.file_of(part).read_text())) if self.file_of(part).exists() else []


def size_text(size: int) -> str:
    return next(f"{size // unit}{suffix}" for unit, suffix in ((MIB, "M"), (KIB, "k"), (1, "")) if size >= unit)


def digits(figure: float | None) -> str:
    """At least three digits, and no exponent."""
    if not figure:
        return "" if figure is None else "0"
    return f"{figure:.{max(0, 2 - math.floor(math.log10(figure)))}f}"


def percent(share: float | None) -> str:
    """Rounded down, so that a share just short of its goal does not read as the goal."""
    if share is None:
        return ""
    return f"{math.floor(share * 100 + 1e-9)}%" if share >= 0.01 else "<1%"


def marked(goal: str, is_met: bool) -> str:
    return goal if is_met else f"{goal}, **missed**"


def print_table(heading: list[str], rows: Iterable[list[str]]) -> None:
    print(f"| {' | '.join(heading)} |\n{'|---' * len(heading)}|")
    for row in rows:
        print(f"| {' | '.join(row)} |")
    print(flush=True)
