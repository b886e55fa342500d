"""Turns the rounds' figures into a Markdown table, and judges them."""

import statistics
from collections.abc import Iterable

from .contestants import INTERFACES, LIMIT, PEERS
from .rounds import Figures, Plan
from .work import Row

GOAL = 2.0
SHARE_OF_LIMIT = 0.9


def print_cells(cells: Iterable[str]) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def print_heading(cells: list[str]) -> None:
    print()
    print_cells(cells)
    print("|---" * len(cells) + "|")


def marked(text: str, is_met: bool) -> str:
    return text if is_met else f"**{text}**"


def _digits(figure: float) -> str:
    return f"{figure:.3g}" if figure < 100 else f"{figure:.0f}"


def _speed(row: Row, figure: float) -> float:
    return figure if row.is_bulk else 1 / figure


def _best_by_name(plan: Plan, figures: Figures, link: str, row: Row) -> dict[str, float]:
    medians = [
        (statistics.median(figures[number, row.name]), contestant.name)
        for number, contestant in enumerate(plan.contestants)
        if contestant.counts_on(link) and (number, row.name) in figures
    ]
    return {name: figure for figure, name in sorted(medians, reverse=not row.is_bulk)}


def report(plan: Plan, figures: Figures) -> bool:
    """Says whether each interface is twice as fast as the best peer, or is ahead of it and near the limit."""
    present = {contestant.name for contestant in plan.contestants}
    names = [name for name in (*INTERFACES, *PEERS, LIMIT) if name in present]
    print_heading(["row", "unit", *names])
    is_all_met = True
    for link, row in plan.cases:
        best = _best_by_name(plan, figures, link, row)
        speeds = {name: _speed(row, figure) for name, figure in best.items()}
        cells = {name: _digits(figure) for name, figure in best.items()}
        if peer := max((speeds[name] for name in PEERS if name in speeds), default=0):
            needed = max(min(GOAL * peer, SHARE_OF_LIMIT * speeds.get(LIMIT, float("inf"))), peer)
            for name in filter(speeds.__contains__, INTERFACES):
                is_all_met &= speeds[name] >= needed
                cells[name] += " " + marked(f"({speeds[name] / peer:.2f})", speeds[name] >= needed)
        print_cells([f"{link}/{row.name}", row.unit, *(cells.get(name, "") for name in names)])
    return is_all_met


def report_settings(plan: Plan, figures: Figures) -> None:
    print_heading(["contestant", *(row.name for row in plan.rows)])
    for number, contestant in enumerate(plan.contestants):
        rounds = (" ".join(map(_digits, figures.get((number, row.name), ()))) for row in plan.rows)
        print_cells([str(contestant), *rounds])
