"""Check that each public type has a comment, since the headers are the reference."""

import sys

from public_api import Declaration, comment_of, declarations, report


def is_public_type(found: Declaration) -> bool:
    """Members are left to their type's comment."""
    if found.owners or "detail" in found.scope or not found.name:
        return False
    if found.node["kind"] == "CXXRecordDecl":
        return bool(found.node.get("completeDefinition"))
    return bool(found.node["kind"] == "EnumDecl")


def problems() -> list[str]:
    types = list(filter(is_public_type, declarations()))
    if not any(found.full_name == "weft::Endpoint" for found in types):
        return ["Clang's tree was not understood: it has no Endpoint"]
    return [f"{found.full_name} has no /// comment in its header" for found in types if not comment_of(found.node)]


if __name__ == "__main__":
    sys.exit(report(problems()))
