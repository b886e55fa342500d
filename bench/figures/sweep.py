"""Automatic selection beside each forced protocol, at every power of two from 8 bytes to 256 MiB."""

import json
import subprocess
import sys
from dataclasses import replace
from itertools import groupby, product

from part import (
    KIB,
    LANES,
    MEMORIES,
    MIB,
    OPERATIONS,
    Options,
    PartError,
    Record,
    digits,
    marked,
    percent,
    print_table,
    size_text,
)
from perf import Case, Perf, Run, median_share, median_speed

GOAL = 0.9
SIZES = [1 << power for power in range(3, 29)]
FIRST_LOOK_S, SECOND_LOOK_S = 0.015, 0.04


def forced_settings(case: Case) -> dict[str, str]:
    """Only heap memory on shm has a choice of copies. Weft follows a setting wherever the lane can."""
    has_copies = case.lane == "shm" and case.memory == "heap"
    if case.test != "tag_bw":
        ways = {"packed": "WEFT_PACKING=always"}
        if not has_copies:
            return ways | {"unpacked": "WEFT_PACKING=never"}
        return ways | {copy: f"WEFT_PACKING=never WEFT_SHM_COPY={copy}" for copy in ("pull", "ring")}
    ways = {"eager": "WEFT_RENDEZVOUS_THRESHOLD=inf"}
    for protocol in ("direct", "read", "fragments"):
        ways[protocol] = f"WEFT_RENDEZVOUS_THRESHOLD=0 WEFT_RENDEZVOUS_PROTOCOL={protocol}"
    if has_copies:
        ways |= {copy: f"WEFT_RENDEZVOUS_THRESHOLD=0 WEFT_SHM_COPY={copy}" for copy in ("pull", "ring")}
    return ways


def second_look(perf: Perf, case: Case, rival: Case, rounds: int) -> tuple[list[Run], list[Run]]:
    """The two take turns until most of the rounds agree, since the rest could not change the verdict."""
    if 2 * KIB <= case.size <= 4 * MIB:  # So that the endpoint has timed its routes, in some fifty laps of 2 to 4 MiB.
        case = replace(case, least_warm_up=50 * max(32, 4 * MIB // (case.size + 8 * KIB)))
    own, theirs, verdicts = [], [], list[bool]()
    while len(verdicts) < rounds and max(verdicts.count(True), verdicts.count(False)) <= rounds // 2:
        own.append(perf.run(case, SECOND_LOOK_S))
        theirs.append(perf.run(rival, SECOND_LOOK_S))
        verdicts.append(own[-1].gb_per_s >= GOAL * theirs[-1].gb_per_s)
    return own, theirs


def measure(perf: Perf, case: Case, rounds: int) -> Record:
    automatic = perf.run(case, FIRST_LOOK_S)
    cases = {name: replace(case, settings=settings) for name, settings in forced_settings(case).items()}
    runs = {name: perf.run(forced, FIRST_LOOK_S) for name, forced in cases.items()}
    speed, speeds = automatic.gb_per_s, {name: run.gb_per_s for name, run in runs.items()}
    # A setting that went the same way differs only by noise.
    shares = {name: speed / run.gb_per_s for name, run in runs.items() if run.way != automatic.way}

    for way in {runs[name].way for name, share in shares.items() if share < GOAL}:
        first, *alike = (name for name in shares if runs[name].way == way)
        own, theirs = second_look(perf, case, cases[first], rounds)
        speed = median_speed(own)
        for name in (first, *alike):
            speeds[name], shares[name] = median_speed(theirs), median_share(own, theirs)
    rival = min(shares, key=shares.__getitem__, default=None)
    return {
        "lane": case.lane,
        "test": case.test,
        "memory": case.memory,
        "size": case.size,
        "automatic": speed,
        "way": automatic.way,
        "forced": {name: {"gb_per_s": speeds[name], "way": run.way} for name, run in runs.items()},
        "rival": rival,
        "share": shares[rival] if rival else None,
        "is_met": rival is None or shares[rival] >= GOAL,
    }


def limit_cases(case: Case) -> str:
    """A regular expression for the cases of `weft_limits` that bound this one. Some sizes have none."""
    if case.lane == "tcp":
        # Reads go one at a time, but a stream may be cut into writes of any size.
        return f"tcp/answer/{case.size}" if case.test == "get" else "tcp/stream/.*"
    if case.memory == "library":
        return f"memcpy/.*/{case.size}"
    # The bare ring starts at 4 KiB, and below that a system call alone is far from the best.
    return f"(process_vm_readv|ring/.*)/{case.size}" if case.size >= 4 * KIB else f"ring/.*/{case.size}"


def measure_limit(options: Options, cases: str) -> float | None:
    command = [options.program("weft_limits"), f"--benchmark_filter=^{cases}/real_time$"]
    command += [f"--benchmark_min_time={SECOND_LOOK_S}", "--benchmark_format=json"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    if done.returncode == 2:  # No such case.
        return None
    if done.returncode:
        raise PartError(f"{' '.join(command)}: {done.stderr.strip()}")
    results = json.loads(done.stdout)["benchmarks"]
    return max((result["bytes_per_second"] / 1e9 for result in results if "bytes_per_second" in result), default=None)


def series_of(point: Record) -> str:
    return f"{point['lane']} {OPERATIONS[point['test']]}, {point['memory']}"


def summary(series: str, points: list[Record]) -> list[str]:
    contested = [point for point in points if point["rival"]]
    goal = marked(percent(GOAL), all(point["is_met"] for point in points))
    if not contested:
        return [series, "", "", "none goes another way", goal]
    worst = min(contested, key=lambda point: float(point["share"]))
    return [series, percent(worst["share"]), size_text(worst["size"]), worst["rival"], goal]


def miss(point: Record) -> list[str]:
    rival = point["forced"][point["rival"]]
    automatic, forced = [point["way"], digits(point["automatic"])], [rival["way"], digits(rival["gb_per_s"])]
    return [series_of(point), size_text(point["size"]), *automatic, *forced, percent(point["share"])]


def sweep(options: Options) -> bool:
    perf, points = Perf(options), list[Record]()
    limits: dict[str, float | None] = {}
    for lane, test, memory in product(LANES, OPERATIONS, MEMORIES):
        name = f"{lane}/{test}/{memory}"
        cases = [Case(lane, test, memory, size) for size in SIZES if options.wants(f"{name}/{size_text(size)}")]
        if cases:
            print(f"sweeping {name}", file=sys.stderr)
        for case in cases:
            if limit_cases(case) not in limits:
                limits[limit_cases(case)] = measure_limit(options, limit_cases(case))
            points.append(measure(perf, case, options.rounds) | {"limit": limits[limit_cases(case)]})
    options.save("sweep", points)
    rows = [summary(series, list(group)) for series, group in groupby(points, series_of)]
    print_table(["", "automatic's lowest share", "at size", "of forced", "goal"], rows)
    misses = [miss(point) for point in points if not point["is_met"]]
    if misses:
        print_table(["missed", "size", "automatic", "GB/s", "forced", "GB/s", "share"], misses)
    return not misses
