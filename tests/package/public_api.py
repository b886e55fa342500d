"""Read what the public headers declare, from Clang's syntax tree of them."""

import json
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
SKIPPED = 77

Node = dict[str, Any]
FUNCTIONS = {"FunctionDecl", "CXXMethodDecl", "CXXConstructorDecl", "CXXDestructorDecl", "CXXConversionDecl"}
TEMPLATES = {"ClassTemplateDecl", "FunctionTemplateDecl", "TypeAliasTemplateDecl", "VarTemplateDecl"}
SCOPES = {"NamespaceDecl", "CXXRecordDecl", "EnumDecl"}


@dataclass(frozen=True)
class Declaration:
    scope: tuple[str, ...]  # The namespaces and classes around it, from "weft" on.
    owners: tuple[Node, ...]  # Those of them that are types.
    node: Node
    is_public: bool  # As C++ has it, for the classes around it too.
    is_template: bool  # Or part of one.

    @property
    def name(self) -> str:
        return str(self.node.get("name", ""))

    @property
    def full_name(self) -> str:
        return "::".join((*self.scope, self.name))


def comment_of(node: Node) -> str:
    def words(part: Node) -> str:
        return str(part.get("text", "")) + "".join(map(words, part.get("inner", [])))

    return " ".join("".join(words(part) for part in node.get("inner", []) if part.get("kind") == "FullComment").split())


def walk(found: Declaration) -> Iterator[Declaration]:
    node = found.node
    if node["kind"] in TEMPLATES:
        pattern = next(part for part in node["inner"] if part.get("name") == node["name"])
        yield from walk(Declaration(found.scope, found.owners, pattern, found.is_public, is_template=True))
        return
    yield found
    if node["kind"] not in SCOPES:
        return
    owners = found.owners if node["kind"] == "NamespaceDecl" else (*found.owners, node)
    is_public = node.get("tagUsed") != "class"
    for part in node.get("inner", []):
        if part["kind"] == "AccessSpecDecl":
            is_public = part["access"] == "public"
        elif part["kind"] == "FriendDecl":
            for friend in part.get("inner", []):
                if friend["kind"] in FUNCTIONS:
                    yield Declaration(found.scope, found.owners, friend, found.is_public, found.is_template)
        elif part["kind"].endswith("Decl") and not part.get("isImplicit"):
            scope = (*found.scope, found.name)
            yield from walk(Declaration(scope, owners, part, found.is_public and is_public, found.is_template))


def declarations() -> list[Declaration]:
    """Everything in namespace weft. Ends the program as a skipped test where there is no Clang."""
    clang = shutil.which("clang++-22") or shutil.which("clang++")
    if clang is None:
        print("skipped: it takes Clang to read the headers")
        sys.exit(SKIPPED)
    folders = [ROOT / room / "include" for room in ("engine", "actors", "device")]
    source = "".join(f"#include <weft/{file.name}>\n" for folder in folders for file in folder.glob("weft/*.hpp"))
    command = [clang, "-std=c++20", "-fsyntax-only", "-x", "c++", "-", *(f"-I{folder}" for folder in folders)]
    command += ["-Xclang", "-ast-dump=json", "-Xclang", "-ast-dump-filter=weft"]
    dump = subprocess.run(command, input=source, stdout=subprocess.PIPE, text=True, check=True).stdout
    # One JSON object follows another, and only their own braces start a line.
    trees = json.loads("[" + dump.replace("\n}\n{", "\n},{") + "]")
    roots = [tree for tree in trees if tree["kind"] == "NamespaceDecl" and tree["name"] == "weft"]
    return [found for root in roots for found in walk(Declaration((), (), root, is_public=True, is_template=False))]


def report(problems: list[str]) -> int:
    for problem in problems:
        print(problem, file=sys.stderr)
    return 1 if problems else 0
