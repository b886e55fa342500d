"""Check that the manual's links lead somewhere, and that the README lists every page."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

from public_api import ROOT, report


def prose_of(page: Path) -> str:
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def anchors_of(page: Path) -> set[str]:
    headings = re.findall(r"^#+ (.*)", prose_of(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def problems() -> Iterator[str]:
    readme = ROOT / "README.md"
    for page in [readme, *sorted(ROOT.glob("docs/*.md"))]:
        name = page.relative_to(ROOT)
        if page != readme and f"]({name})" not in prose_of(readme):
            yield f"README.md does not list {name}"
        for path, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", re.sub(r"`[^`]*`", "", prose_of(page))):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                yield f"{name} links to {path}#{anchor}, which is not there"


if __name__ == "__main__":
    sys.exit(report(list(problems())))
