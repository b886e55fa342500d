"""Check that the shared library exports what the public headers leave to it, and nothing else."""

import re
import subprocess
import sys

from public_api import FUNCTIONS, Declaration, Node, declarations, report

# The headers give these no name: an extern template's members, and classes' tables.
UNNAMED = re.compile(r"_ZNK?4weft14BasicPageTableINS_(5Slice|11RemoteSlice)E|_ZT[ISV]N4weft(9Exception|6detail4Join)E$")
NEEDED = {"_ZTIN4weft9ExceptionE", "_ZTVN4weft6detail4JoinE"} | {
    f"_ZN4weft14BasicPageTableINS_{kind}EE3addERKS1_mmm" for kind in ("5Slice", "11RemoteSlice")
}


def canonical(symbol: str) -> str:
    """A constructor or destructor has several symbols, and Clang's tree names one."""
    return re.sub(r"(?<=[a-z])([CD])[012](?=E)", r"\g<1>1", symbol)


def is_defined(node: Node) -> bool:
    marks = ("explicitlyDefaulted", "explicitlyDeleted", "pure", "init", "inline", "constexpr")
    bodies = ("CompoundStmt", "CoroutineBodyStmt", "CXXTryStmt")
    return any(mark in node for mark in marks) or any(part.get("kind") in bodies for part in node.get("inner", []))


def is_inline_state(found: Declaration) -> bool:
    """A program and the library would each have their own copy of a variable that a header defines."""

    def holds(node: Node, is_local: bool) -> bool:
        if node.get("kind") == "VarDecl" and (not is_local or "storageClass" in node or "tls" in node):
            return is_defined(node) and not node.get("constexpr") and not node["type"]["qualType"].startswith("const ")
        return any(holds(part, is_local=True) for part in node.get("inner", []))

    return found.node["kind"] in {*FUNCTIONS, "VarDecl"} and holds(found.node, is_local=False)


def problems_with(library: str) -> list[str]:
    listing = subprocess.check_output(["nm", "--dynamic", "--defined-only", "--portability", library], text=True)
    exported = {canonical(line.split()[0]) for line in listing.splitlines()}

    everything = declarations()
    named = [found for found in everything if "mangledName" in found.node and not found.is_template]
    defined = {found.node["mangledName"] for found in named if is_defined(found.node)}
    left = {canonical(f.node["mangledName"]): f for f in named if f.node["mangledName"] not in defined}
    # A private function matters only if inline code calls it.
    needed = {symbol for symbol, found in left.items() if found.is_public or {"isUsed", "isReferenced"} & {*found.node}}

    missing = sorted((needed | NEEDED) - exported)
    leaked = sorted(symbol for symbol in exported - left.keys() if not UNNAMED.match(symbol))
    return [
        *(f"{symbol} is not exported: define it, or add it to cmake/exports.cmake" for symbol in missing),
        *(f"{symbol} is exported, and no public header declares it: move it to weft::detail" for symbol in leaked),
        *(f"{found.full_name} keeps state in a header" for found in everything if is_inline_state(found)),
    ]


if __name__ == "__main__":
    sys.exit(report(problems_with(sys.argv[1])))
