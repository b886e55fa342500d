"""Lists beside contiguous bytes, and heap memory beside the library's."""

from itertools import product

from part import KIB, LANES, MEMORIES, MIB, OPERATIONS, Options, Record, digits, marked, percent, print_table, size_text
from perf import Case, Perf, median_share, median_speed

LIST_GOALS = {"shm": 0.9, "tcp": 0.8}


def lists(options: Options) -> bool:
    perf, records = Perf(options), list[Record]()
    for lane, memory in product(LANES, MEMORIES):
        name = f"{lane}/put_bw/{memory}"
        if not options.wants(name):
            continue
        cases = [Case(lane, "put_bw", memory, 4 * KIB, elements=256), Case(lane, "put_bw", memory, MIB)]
        for case in cases:
            perf.verify(case)
        scattered, whole = perf.in_turns(cases, options.rounds, seconds=0.2)
        share, goal = median_share(scattered, whole), LIST_GOALS[lane]
        figures = {"list": median_speed(scattered), "contiguous": median_speed(whole), "share": share}
        records.append({"lane": lane, "memory": memory, **figures, "goal": goal, "is_met": share >= goal})
    options.save("lists", records)

    def cells(row: Record) -> list[str]:
        goal = marked(percent(row["goal"]), row["is_met"])
        return [row["lane"], row["memory"], digits(row["list"]), digits(row["contiguous"]), percent(row["share"]), goal]

    print_table(["lane", "memory", "256 x 4 KiB, GB/s", "1 MiB, GB/s", "share", "goal"], map(cells, records))
    return all(row["is_met"] for row in records)


def heap(options: Options) -> bool:
    """These figures have no goal."""
    sizes = [4 * KIB, 64 * KIB, MIB, 64 * MIB]
    perf, records, rows = Perf(options), list[Record](), []
    for lane, test in product(LANES, OPERATIONS):
        cells = dict.fromkeys(sizes, "")
        for size in (size for size in sizes if options.wants(f"{lane}/{test}/{size_text(size)}")):
            cases = [Case(lane, test, memory, size) for memory in MEMORIES]
            for case in cases:
                perf.verify(case)
            speeds = [median_speed(runs) for runs in perf.in_turns(cases, options.rounds, seconds=0.1)]
            records.append({"lane": lane, "test": test, "size": size, **dict(zip(MEMORIES, speeds, strict=True))})
            cells[size] = " / ".join(map(digits, speeds))
        if any(cells.values()):
            rows.append([f"{lane} {OPERATIONS[test]}", *cells.values()])
    options.save("heap", records)
    print_table(["library / heap, GB/s", *map(size_text, sizes)], rows)
    return True
