"""Measure Weft from Python beside NIXL, Mooncake and Gloo, on KV pages, whole tensors and notes, and `weft cp` too.

Two pinned processes move pieces of ordinary PyTorch tensors that are too large for the caches. A seed gives the sizes,
the places and the order of the contestants, who all get the same jobs. Each payload is checked, and each figure is the
median of the rounds. In brackets is Weft's speed over the best peer's. It is bold, and the exit status is 1, unless it
is 2, or is 1 and Weft reaches 90% of the limit.
"""

import argparse
import importlib
import importlib.util
import os
import re
import secrets
import sys
from pathlib import Path

_PACKAGES = {"NIXL": "nixl", "Mooncake": "mooncake"}
_SHORT_SHARE = 1 / 8
_POOL = 512 << 20


def pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{text!r} is no regular expression: {error}") from None


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "./run versus-engines", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("rows", nargs="?", default="", type=pattern, help="only those that match, as tcp/pages does")
    parser.add_argument("--only", default="", type=pattern, metavar="PATTERN", help="only the columns that match")
    parser.add_argument("--rounds", type=int, choices=range(1, 100), metavar="N", help="default: 5")
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6), help="default: a new one")
    parser.add_argument("--short", action="store_true", help="one round, with an eighth of the work and of the memory")
    parser.add_argument(
        "--each-round", action="store_true", help="also print each round, for each of a peer's settings"
    )
    parser.add_argument("--folder", type=Path, default=Path("/dev/shm"), help="for the files; default: %(default)s")
    parser.add_argument("--build", type=Path, default=Path(__file__).parents[2] / "build", help="the build tree")
    options = parser.parse_args()
    if options.seed < 0 or not options.folder.is_dir():
        parser.error("--seed is 0 or more, and --folder is a folder")
    return options


def main() -> int:
    options = _parse_options()
    if not importlib.util.find_spec("torch"):
        sys.exit("versus-engines: PyTorch is not installed. Install it, or micromamba, which brings it.")
    for name, package in _PACKAGES.items():
        if options.only.search(name) and not importlib.util.find_spec(package):
            sys.exit(f"versus-engines: {name} is not installed. Leave it out with --only.")
    os.environ.setdefault("NIXL_LOG_LEVEL", "ERROR")
    if options.only.search("NIXL"):
        importlib.import_module("nixl_cu12")  # It crashes if it is loaded after conda-forge's PyTorch.
    from .contestants import LINKS, PEERS, all_contestants
    from .files import FILE_ROWS, report_files
    from .rounds import Plan, measure
    from .table import report, report_settings
    from .work import ROWS

    cases = [(link, row) for link in LINKS for row in ROWS if options.rows.search(f"{link}/{row.name}")]
    file_cases = [(link, row) for link in LINKS for row in FILE_ROWS if options.rows.search(f"{link}/{row}")]
    contestants = [
        each
        for each in all_contestants(options.build / "lib/libweft_gather.so")
        if options.only.search(each.name) and any(each.takes_part(row, cases) for row in ROWS)
    ]
    if not contestants and not file_cases:
        sys.exit("versus-engines: no row and column match.")
    if any(each.name in PEERS for each in contestants) and Path("/proc/net/route").read_text().splitlines()[1:]:
        sys.exit("versus-engines: the peers listen on all addresses, so they run only in a network of their own.")
    rounds, share = options.rounds or (1 if options.short else 5), _SHORT_SHARE if options.short else 1
    print(f"Seed {options.seed}, {rounds} round{'s' * (rounds > 1)}.", flush=True)
    is_met = True
    if contestants:
        plan = Plan(contestants, cases, rounds, options.seed, int(_POOL * share), share)
        figures = measure(plan)
        is_met &= report(plan, figures)
        if options.each_round:
            report_settings(plan, figures)
    if file_cases:
        is_met &= report_files(file_cases, options.build / "bin/weft", options.folder, rounds, options.seed, share)
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
