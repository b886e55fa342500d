"""Measure Weft beside its goals, on a quiet machine. Exits 1 if a goal is missed.

Each part prints a Markdown table, and saves its figures as JSON. With no PART, all run.

  versus    bench/versus-ucx: each row beside UCX and beside the machine's limit    rows such as shm/tag_bw/1M/heap
  threads   threaded workers, and small messages behind large ones                  mailbox, coroutine, ...
  lists     a put of 256 scattered pages beside a contiguous one                    shm/put_bw/library
  heap      heap memory beside the library's                                        tcp/get/64k
  sweep     automatic selection beside each forced protocol, at every size          shm/tag_bw/heap/4k
  pairs     1 to 6 pairs of workers, each worker on a physical core of its own      shm/tag_bw
  plots     SVG files from the saved figures; this alone needs matplotlib
"""

import argparse
import re
import subprocess
import sys
from pathlib import Path

from pairs import pairs
from part import ROOT, Options, PartError
from programs import threads, versus
from sweep import sweep
from transfers import heap, lists


def plots(options: Options) -> bool:
    try:
        from plots import draw
    except ModuleNotFoundError as error:
        raise PartError(f"{error}. ./run figures plots installs matplotlib.") from error
    draw(options)
    return True


# Each part, with what ./run builds or installs for it.
PARTS = {
    "versus": (versus, "weft weft_limits"),
    "threads": (threads, "weft_threads_bench"),
    "lists": (lists, "weft"),
    "heap": (heap, "weft"),
    "sweep": (sweep, "weft weft_limits"),
    "pairs": (pairs, "weft"),
    "plots": (plots, "matplotlib"),
}


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="./run figures", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART")
    parser.add_argument("--only", default="", metavar="ROWS", help="a regular expression; only these rows are saved")
    parser.add_argument("--rounds", type=int, default=5, help="runs for each median, but not in threads (default: 5)")
    for flag, folder in (("--programs", "build/bin"), ("--results", "build/figures"), ("--plots", "docs/plots")):
        parser.add_argument(flag, type=Path, default=ROOT / folder, metavar="FOLDER", help=f"default: {folder}")
    parser.add_argument("--needs", action="store_true", help="only print the programs and packages that the parts need")
    args = parser.parse_intermixed_args()
    if unknown := [name for name in args.parts if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]!r}. The parts are {', '.join(PARTS)}.")
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    parts = {name: part for name, part in PARTS.items() if name in args.parts or not args.parts}
    if args.needs:
        print(*(needs for _, needs in parts.values()))
        return 0
    try:
        options = Options(args.programs.absolute(), args.results, args.plots, args.rounds, re.compile(args.only))
        options.results.mkdir(parents=True, exist_ok=True)
    except (re.error, OSError) as error:
        parser.error(str(error))

    short = []
    for name, (run, _) in parts.items():
        print(f"### {name}\n", flush=True)
        try:
            if not run(options):
                short.append(name)
        except (PartError, subprocess.TimeoutExpired) as error:
            print(f"figures: {name}: {error}", file=sys.stderr)
            short.append(name)
    if short:
        print(f"figures: missed or failed: {', '.join(short)}", file=sys.stderr)
    return 1 if short else 0


if __name__ == "__main__":
    sys.exit(main())
