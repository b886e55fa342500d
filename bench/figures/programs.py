"""The parts that another program measures. Its own output goes to standard error as it comes, to show the progress."""

import re
import subprocess
import sys

from part import ROOT, Options, PartError, Record, digits, marked, percent, print_table

THREADS_PARTS = ("mailbox", "coroutine", "oversubscribed", "behind")
THREADS_ROW = re.compile(r"(.+?) +([\d.]+) (\S+) *(?:(at most|at least) ([\d.]+)( +MISSED)?)?")


def unit_text(unit: str) -> str:
    return "µs" if unit == "us" else unit


def versus_cells(row: Record) -> list[str]:
    goal = f"{row['goal']:g}" + (", beyond the limit" if row["is_goal_beyond_limit"] else "")
    ratios = ["" if row[name] is None else f"{row[name]:.2f}" for name in ("ratio", "near", "far")]
    figures = [digits(row["weft"]), digits(row["ucx"]), *ratios, goal, digits(row["limit"]), percent(row["share"])]
    verdict = row["verdict"] if row["verdict"].startswith("met") else f"**{row['verdict']}**"
    return [f"`{row['row']}`", unit_text(row["unit"]), *figures, verdict]


def versus(options: Options) -> bool:
    command = [sys.executable, str(ROOT / "bench/versus-ucx"), "--weft", options.program("weft")]
    command += ["--rounds", str(options.rounds), "--json", str(options.file_of("versus")), options.only.pattern]
    options.file_of("versus").unlink(missing_ok=True)
    status = subprocess.run(command, stdout=sys.stderr, check=False).returncode
    records = options.load("versus")
    if not records:
        raise PartError("versus-ucx gave no figures")
    heading = ["row", "unit", "Weft", "UCX", "ratio", "near", "far", "goal", "limit", "share", "verdict"]
    print_table(heading, map(versus_cells, records))
    return status == 0


def threads_record(line: str) -> Record:
    match = THREADS_ROW.fullmatch(line)
    if not match:  # It says what was skipped.
        return {"what": line, "figure": None, "unit": "", "goal": "", "is_met": True}
    what, figure, unit, bound, goal, missed = match.groups()
    goal = f"{bound} {float(goal):g}" if bound else ""
    return {"what": what, "figure": float(figure), "unit": unit, "goal": goal, "is_met": not missed}


def threads_cells(row: Record) -> list[str]:
    return [row["what"], digits(row["figure"]), unit_text(row["unit"]), marked(row["goal"], row["is_met"])]


def threads(options: Options) -> bool:
    records, is_met = [], True
    for name in filter(options.wants, THREADS_PARTS):
        with subprocess.Popen([options.program("weft_threads_bench"), name], stdout=subprocess.PIPE, text=True) as run:
            for line in run.stdout or ():
                sys.stderr.write(line)
                records.append(threads_record(line.rstrip()))
        is_met &= run.returncode == 0
    options.save("threads", records)
    print_table(["what", "figure", "unit", "goal"], map(threads_cells, records))
    return is_met
