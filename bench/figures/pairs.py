"""How the rate of 8-byte operations on shm grows with the number of pairs of workers."""

import statistics
from dataclasses import replace

from part import OPERATIONS, Options, Record, digits, marked, percent, print_table
from perf import Case, Perf, median_share, physical_cores

GOAL = 0.8
MOST_PAIRS = 6


def cells(row: Record) -> list[str]:
    start = [OPERATIONS[row["test"]], str(row["pairs"])]
    if "skipped" in row:
        return [*start, f"skipped: {row['skipped']}", "", "", ""]
    if row["pairs"] == 1:
        return [*start, digits(row["m_per_s"]), "", "", ""]
    shares = [percent(row["share"]), marked(percent(GOAL), row["is_met"]), percent(row["share_apart"])]
    return [*start, digits(row["m_per_s"]), *shares]


def pairs(options: Options) -> bool:
    perf, records, cores = Perf(options), list[Record](), len(physical_cores())
    for test in (test for test in ("tag_bw", "put_bw") if options.wants(f"shm/{test}")):
        cases = [Case("shm", test, "library", 8, pairs=count) for count in range(1, min(MOST_PAIRS, cores // 2) + 1)]
        for case in cases:
            perf.verify(case)
        turns = perf.in_turns(cases + [replace(case, is_apart=True) for case in cases], options.rounds, seconds=0.3)
        for case, runs, apart in zip(cases, turns[: len(cases)], turns[len(cases) :], strict=True):
            rate = statistics.median(run.messages_per_s for run in runs) / 1e6
            share = median_share(runs, turns[0]) / case.pairs
            record = {"test": test, "pairs": case.pairs, "m_per_s": rate, "share": share, "is_met": share >= GOAL}
            records.append(record | {"share_apart": median_share(apart, turns[0]) / case.pairs})
        for count in range(len(cases) + 1, MOST_PAIRS + 1):
            records.append({"test": test, "pairs": count, "skipped": f"needs {2 * count} physical cores, has {cores}"})
    options.save("pairs", records)
    head = ["8 bytes on shm", "pairs", "M/s", "share of linear", "goal", "share with two processes a pair"]
    print_table(head, map(cells, records))
    return all(row["is_met"] for row in records if "skipped" not in row)
