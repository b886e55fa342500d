"""`weft cp` beside plain tools, which also sync but have no checksum: `cp` within a host, and `tar` over a socket."""

import filecmp
import os
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from .on_weft import TRANSPORTS
from .side import cpus_of
from .table import SHARE_OF_LIMIT, marked, print_cells, print_heading
from .work import KIB, MIB

FILE_ROWS = {"files/one-large": (1, 384 * MIB, 512 * MIB), "files/many-small": (4000, KIB, 64 * KIB)}
"""How many files, and the range of their sizes."""


def _make_files(folder: Path, row: str, random: Any, share: float) -> list[str]:
    count, least, most = FILE_ROWS[row]
    sizes = np.exp(random.uniform(np.log(least), np.log(most), max(round(count * share), 1)))
    names = [f"{number // 100}/{number}" for number in range(len(sizes))]
    for name, size in zip(names, sizes * (share if count == 1 else 1), strict=True):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(random.bit_generator.random_raw(int(size) // 8))
    return names


def _start(is_initiator: bool, *command: object, **options: Any) -> "subprocess.Popen[bytes]":
    chosen = ",".join(map(str, cpus_of(is_initiator)))
    return subprocess.Popen(["taskset", "-c", chosen, *map(str, command)], **options)


def _finish(*processes: "subprocess.Popen[bytes]") -> None:
    for process in processes:
        if process.wait():
            sys.exit(f"versus-engines: {process.args!r} has failed.")


def _copy_plainly(link: str, source: Path, served: Path) -> None:
    if link == "local":
        _finish(_start(True, "cp", "-a", source, served))
    else:
        with (
            socket.create_server(("127.0.0.1", 0)) as listener,
            socket.create_connection(listener.getsockname()) as out,
        ):
            with listener.accept()[0] as into:
                unpack = _start(False, "tar", "-b", 512, "-C", served, "-xf", "-", stdin=into)
            _finish(_start(True, "tar", "-b", 512, "-C", source.parent, "-cf", "-", source.name, stdout=out))
        _finish(unpack)
    _finish(_start(False, "sync", "-f", served))


def _measure(weft: Path, link: str, source: Path, names: list[str], rounds: int) -> list[float]:
    """The median seconds of `weft cp`, and of the plain tools."""
    served = source.with_name("served")
    served.mkdir(exist_ok=True)
    variables = os.environ | {"WEFT_TRANSPORTS": TRANSPORTS[link], "WEFT_NETWORK": "trusted"}

    def seconds_of(copy: Callable[[], None]) -> float:
        start = time.perf_counter()
        copy()
        seconds = time.perf_counter() - start
        filecmp.clear_cache()
        if filecmp.cmpfiles(source, served / source.name, names, shallow=False)[0] != names:
            sys.exit("versus-engines: a copy differs from its source.")
        shutil.rmtree(served / source.name)
        return seconds

    with _start(
        False, weft, "cp", "--serve", served, "--listen", "127.0.0.1:0", env=variables, stdout=subprocess.PIPE
    ) as server:
        try:
            address = b"".join(server.stdout.readline().split()[-1:] if server.stdout else ()).decode()
            copies = (
                lambda: _finish(_start(True, weft, "cp", "--quiet", source, f"{address}:", env=variables)),
                lambda: _copy_plainly(link, source, served),
            )
            times = [[seconds_of(copy) for copy in copies] for _ in range(rounds)]
        finally:
            server.kill()
    return [statistics.median(each) for each in zip(*times, strict=True)]


def report_files(cases: list[tuple[str, str]], weft: Path, folder: Path, rounds: int, seed: int, share: float) -> bool:
    print_heading(["row", "files", "MiB", "`weft cp`, ms", "`cp` or `tar`, ms", "ratio"])
    is_all_met = True
    for link, row in cases:
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            source = Path(scratch, "source")
            names = _make_files(source, row, np.random.default_rng(seed), share)
            size = sum((source / name).stat().st_size for name in names)
            ours, plain = _measure(weft, link, source, names, rounds)
        is_met = plain / ours >= SHARE_OF_LIMIT
        is_all_met &= is_met
        times = (f"{seconds * 1e3:.0f}" for seconds in (ours, plain))
        print_cells(
            [f"{link}/{row}", str(len(names)), f"{size / MIB:.0f}", *times, marked(f"{plain / ours:.2f}", is_met)]
        )
    return is_all_met
