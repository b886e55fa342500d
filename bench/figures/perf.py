"""Runs `weft perf` between two pinned processes, for about a given time."""

import json
import os
import statistics
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from part import MIB, Options, PartError


@dataclass(frozen=True)
class Case:
    lane: str
    test: str
    memory: str
    size: int
    elements: int = 1
    pairs: int = 1
    is_apart: bool = False  # Each pair has two processes of its own, so that pairs share nothing but the machine.
    least_warm_up: int = 0
    settings: str = ""  # As in a shell: "WEFT_PACKING=never WEFT_SHM_COPY=pull".


@dataclass(frozen=True)
class Run:
    gb_per_s: float
    messages_per_s: float
    way: str  # The protocol and the route.


def physical_cores() -> list[int]:
    """One allowed CPU of each core."""
    cores: dict[str, int] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.setdefault(siblings.read_text() if siblings.exists() else str(cpu), cpu)
    return list(cores.values())


def median_speed(runs: list[Run]) -> float:
    return statistics.median(run.gb_per_s for run in runs)


def median_share(runs: list[Run], others: list[Run]) -> float:
    return statistics.median(run.gb_per_s / other.gb_per_s for run, other in zip(runs, others, strict=True))


class Perf:
    def __init__(self, options: Options) -> None:
        self._weft = options.program("weft")
        self._cores = physical_cores()
        self._seconds_each: dict[Case, float] = {}

    def run(self, case: Case, seconds: float) -> Run:
        """`weft perf` counts iterations, so a run that turns out far too short is made again with more."""
        while True:
            iterations = max(1, int(seconds / self._expected_seconds_each(case)))
            run = self._run(case, iterations)
            self._seconds_each[case] = case.pairs / run.messages_per_s
            if iterations * self._seconds_each[case] >= seconds / 3:
                return run

    def in_turns(self, cases: list[Case], rounds: int, seconds: float) -> list[list[Run]]:
        """The runs of each case. They take turns, so that a change in the machine's speed falls on all alike."""
        turns = [[self.run(case, seconds) for case in cases] for _ in range(rounds)]
        return [list(runs) for runs in zip(*turns, strict=True)]

    def verify(self, case: Case) -> None:
        """A short run that checks every payload, which the timed ones do not."""
        self._run(case, max(3, min(2000, 32 * MIB // (case.size * case.elements))), "--verify")

    def _expected_seconds_each(self, case: Case) -> float:
        if case in self._seconds_each:
            return self._seconds_each[case]
        at_half_the_size = self._seconds_each.get(replace(case, size=case.size // 2))
        return 1.5 * at_half_the_size if at_half_the_size else 20e-6 + case.size * case.elements / 3e9

    def _run(self, case: Case, iterations: int, *more: str) -> Run:
        if len(self._cores) < 2 * case.pairs:
            raise PartError(f"weft perf needs {2 * case.pairs} physical cores, and there are {len(self._cores)}")
        if not case.is_apart:
            return self._run_on(self._cores[: 2 * case.pairs], case, iterations, *more)
        alone = replace(case, pairs=1)
        places = [self._cores[first : first + 2] for first in range(0, 2 * case.pairs, 2)]
        with ThreadPoolExecutor(case.pairs) as pool:
            runs = list(pool.map(lambda cores: self._run_on(cores, alone, iterations, *more), places))
        # As `weft perf -T` counts: until the last pair has finished.
        slowest = min(runs, key=lambda run: run.messages_per_s)
        return Run(case.pairs * slowest.gb_per_s, case.pairs * slowest.messages_per_s, slowest.way)

    def _run_on(self, cores: list[int], case: Case, iterations: int, *more: str) -> Run:
        size = f"{case.size}:{case.elements}" if case.elements > 1 else str(case.size)
        command = [self._weft, "perf", "--local", "--json", "-f", "-t", case.test, "-s", size, "--memory", case.memory]
        # On shm either side may copy a chunk, so one transfer leaves some pages unmapped on each.
        warm_up = max(2 if case.lane == "shm" else 1, iterations // 4, case.least_warm_up)
        command += ["-n", str(iterations), "-w", str(warm_up), "-T", str(case.pairs)]
        command += ["-c", ",".join(map(str, cores)), *more]
        settings = [f"WEFT_TRANSPORTS={case.lane}", *case.settings.split()]
        env = os.environ | dict(setting.split("=") for setting in settings)
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120, check=False)
        if done.returncode:
            raise PartError(f"{' '.join(settings + command)}: {done.stderr.strip() or f'status {done.returncode}'}")
        result = json.loads(done.stdout)
        way = f"{result['protocol']}, {result['route']}"
        return Run(result["mib_per_s"] * MIB / 1e9, result["messages_per_s"], way)
