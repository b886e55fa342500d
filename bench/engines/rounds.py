"""Runs the rounds in two pinned processes, and checks what each job has delivered."""

import gc
import multiprocessing
import os
import signal
import sys
from collections import defaultdict
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
import torch

from .contestants import Contestant
from .engine import Engine
from .side import Side, cpus_of
from .work import Job, Row

_WARM_UP_SHARE = 0.2
_PATIENCE_S = 60

Figures = dict[tuple[int, str], list[float]]
"""One for each round, by the contestant's number and the row's name."""


@dataclass(frozen=True)
class Plan:
    contestants: list[Contestant]
    cases: list[tuple[str, Row]]
    """The links and rows of the table."""
    rounds: int
    seed: int
    pool: int
    share: float

    @property
    def rows(self) -> list[Row]:
        return list(dict.fromkeys(row for _, row in self.cases))


def _time(engine: Engine, job: Job, name: str) -> float:
    side = engine.side
    signal.alarm(_PATIENCE_S)
    run = engine.prepare(job)
    side.swap(None, engine.progress)
    notes, seconds = engine.timed(run)
    side.swap(None, engine.progress)
    if not side.take_payload(engine.landed_here(job)) or notes not in (None, job.notes):
        sys.exit(f"versus-engines: {name} has delivered a wrong payload in {job.row.name}.")
    return seconds


def _run_side(plan: Plan, is_initiator: bool, other: Connection, parent: Connection) -> None:
    os.sched_setaffinity(0, cpus_of(is_initiator))
    torch.set_num_threads(1)
    side, figures = Side(is_initiator, other, plan.pool), defaultdict(list)
    gc.freeze()  # Or a collection would walk through all of PyTorch.
    random = np.random.default_rng(plan.seed)
    for _ in range(plan.rounds):
        jobs = [[row.draw(random, plan.pool, plan.share * part) for part in (_WARM_UP_SHARE, 1)] for row in plan.rows]
        for number in random.permutation(len(plan.contestants)).tolist():
            contestant = plan.contestants[number]
            signal.alarm(_PATIENCE_S)
            engine = contestant.open(side)
            for warm_up, job in jobs:
                if contestant.takes_part(job.row, plan.cases):
                    _time(engine, warm_up, str(contestant))
                    figures[number, job.row.name].append(job.figure(_time(engine, job, str(contestant))))
            side.swap(None, engine.progress)
            engine.close()
    side.swap(None)  # The other side has checked its last payload.
    if is_initiator:
        parent.send(dict(figures))


def measure(plan: Plan) -> Figures:
    fork = multiprocessing.get_context("fork")
    (results, to_parent), (one, other) = fork.Pipe(), fork.Pipe()
    sides = [
        fork.Process(target=_run_side, args=(plan, True, one, to_parent)),
        fork.Process(target=_run_side, args=(plan, False, other, to_parent)),
    ]
    for side in sides:
        side.start()
    try:
        while not results.poll(0.1):
            for status in filter(None, (side.exitcode for side in sides)):
                cause = f"waited for {_PATIENCE_S} s" if status == -signal.SIGALRM else f"ended with status {status}"
                sys.exit(f"versus-engines: one of the two processes has {cause}.")
        figures: Figures = results.recv()
        return figures
    finally:
        for side in sides:
            side.kill()
            side.join()
            # PyTorch's OpenMP removes this only at an orderly exit, which a forked process never makes.
            Path(f"/dev/shm/__KMP_REGISTERED_LIB_{side.pid}_{os.getuid()}").unlink(missing_ok=True)
