"""Check that docs/reference.md indexes exactly the public names, and that each public type has a comment."""

import re
import sys

from public_api import ROOT, Declaration, comment_of, declarations, report

# Only nvcc sees these groups.
UNSEEN = {"Warp", "Block", "Grid"}


def is_indexed(found: Declaration) -> bool:
    """Members are left to their type's header."""
    if found.owners or "detail" in found.scope or not found.name or found.name.startswith("operator"):
        return False
    if found.node["kind"] == "CXXRecordDecl":
        return bool(found.node.get("completeDefinition"))
    return found.node["kind"] not in {"NamespaceDecl", "UsingDecl"}


def problems() -> list[str]:
    api = list(filter(is_indexed, declarations()))
    if not any(found.full_name == "weft::Endpoint" for found in api):
        return ["Clang's tree was not understood: it has no Endpoint"]

    page = (ROOT / "docs/reference.md").read_text(encoding="utf-8")
    rows = " ".join(line for line in page.splitlines() if line.startswith("|"))
    listed, declared = set(re.findall(r"`(\w+)`", rows)), {found.name for found in api} | UNSEEN
    types = [found for found in api if found.node["kind"] in {"CXXRecordDecl", "EnumDecl"}]
    return [
        *(f"docs/reference.md misses {name}" for name in sorted(declared - listed)),
        *(f"docs/reference.md lists {name}, which no public header declares" for name in sorted(listed - declared)),
        *(f"{found.full_name} has no /// comment in its header" for found in types if not comment_of(found.node)),
    ]


if __name__ == "__main__":
    sys.exit(report(problems()))
