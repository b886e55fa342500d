"""Check that each C++ example in the manual is compiled: tests/docs includes it, or it is part of a source file."""

import re
import sys
from pathlib import Path

from public_api import ROOT, report


def squeezed(code: str) -> str:
    return "".join(code.split())


def problems_with(examples: Path) -> list[str]:
    files = [file for folder in ("apps", "tests") for file in (ROOT / folder).rglob("*.[ch]*")]
    sources = [squeezed(f.read_text(encoding="utf-8")) for f in files if f.suffix in {".cpp", ".hpp", ".cu"}]
    problems = []
    for example in sorted(examples.rglob("*.inc")):
        place, _, code = example.read_text(encoding="utf-8").partition("\n")
        include = f"#include <{example.relative_to(examples)}>"
        if not any(squeezed(include) in source or squeezed(code) in source for source in sources):
            where = re.sub(r'#line (\d+) "(.*)"', r"\2:\1", place)
            problems.append(f"{where}: nothing compiles this example. Add a case to tests/docs with {include}")
    return problems if any(examples.rglob("*.inc")) else [f"{examples} holds no examples"]


if __name__ == "__main__":
    sys.exit(report(problems_with(Path(sys.argv[1]))))
