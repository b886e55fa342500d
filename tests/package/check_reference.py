"""Check that docs/reference.md misses no public name, and lists none that is gone.

A type has a heading, and its members stand under that.
"""

import re
import sys

from public_api import ROOT, Declaration, comment_of, declarations, report

# Operators, and the groups that only nvcc sees.
UNSEEN = {"co_await", "operator", "Warp", "Block", "Grid"}


def is_api(found: Declaration) -> bool:
    name = found.name
    if not found.is_public or "detail" in found.scope or name.startswith(("detail", "operator", "~")) or not name:
        return False
    if found.node["kind"] in {"NamespaceDecl", "CXXConstructorDecl", "UsingDecl"}:
        return False
    if found.node["kind"] == "CXXRecordDecl" and not found.node.get("completeDefinition"):
        return False
    if found.node["kind"] == "FieldDecl" and "fields are not part of the API" in comment_of(found.owners[-1]):
        return False
    return not any(owner["name"] == "Thread" for owner in found.owners)  # A group's members are for Weft to call.


def names_in(text: str) -> set[str]:
    return {name for code in re.findall(r"`([^`]+)`", text) for name in re.findall(r"\w+", code)}


def problems() -> list[str]:
    page = re.sub(r"```.*?```", "", (ROOT / "docs/reference.md").read_text(encoding="utf-8"), flags=re.DOTALL)
    sections: dict[str, set[str]] = {}
    for section in re.split(r"^#+ ", page, flags=re.MULTILINE):
        for title in re.findall(r"`([\w:]+)", section.partition("\n")[0]):
            sections.setdefault(title, set()).update(names_in(section))

    api = list(filter(is_api, declarations()))
    if not any(found.full_name == "weft::Endpoint::put" for found in api):
        return ["Clang's tree was not understood: it has no Endpoint::put"]

    def is_described(found: Declaration) -> bool:
        if not found.owners:
            is_type = found.node["kind"] in {"CXXRecordDecl", "EnumDecl"}
            return found.full_name.removeprefix("weft::") in sections if is_type else found.name in names_in(page)
        outermost = found.scope[1 : len(found.scope) - len(found.owners) + 1]
        return found.name in sections.get("::".join(outermost), set())

    missing = {found.full_name for found in api if not is_described(found)}
    # The names that open a heading or a table's row.
    heads = " ".join(re.findall(r"^(?:#+ .*|\| [^|]*)", page, flags=re.MULTILINE))
    listed = set(re.findall(r"`(?:\w+::)*(\w+)[^`]*`", re.sub(r"`[^`\w][^` ]*`", "", heads)))
    gone = listed - {found.name for found in api} - UNSEEN
    return [
        *(f"docs/reference.md misses {name}" for name in sorted(missing)),
        *(f"docs/reference.md lists {name}, which no public header declares" for name in sorted(gone)),
    ]


if __name__ == "__main__":
    sys.exit(report(problems()))
