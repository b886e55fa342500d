"""The package as installed: its stubs against its module, its exceptions against the library's, and its manual."""

import ast
import importlib.metadata
import re
from pathlib import Path

import pytest
import weft
from weft import _native

ROOT = Path(__file__).resolve().parents[2]
INSTALLED = Path(weft.__file__).parent
# What Python and nanobind give a class, and `__buffer__`, which only Python 3.12 shows.
AUTOMATIC = re.compile(r"__(doc|module|new|init|weakref|dict|repr|iter|buffer|class_getitem|nb_\w+)__")


def parameters(function):
    """Names, kinds and defaults."""
    arguments = function.args
    positional = [argument.arg for argument in arguments.posonlyargs + arguments.args]
    defaults = [ast.unparse(default) for default in arguments.defaults + arguments.kw_defaults]
    named = [argument.arg for argument in arguments.kwonlyargs]
    return positional, named, defaults, bool(arguments.vararg), bool(arguments.kwarg)


def check_function(stub, real):
    (signature, _, defaults), *overloads = real.__nb_signature__
    signature = re.sub(r"\\=?(\d+)", lambda match: repr(defaults[int(match[1])]), signature)
    assert not overloads
    assert parameters(stub) == parameters(ast.parse(f"{signature}: ...").body[0]), signature


def first_definitions(nodes):
    """Of a function's overloads, the first has all the parameters and defaults."""
    return {node.name: node for node in reversed(nodes) if isinstance(node, ast.ClassDef | ast.FunctionDef)}


STUBS = first_definitions(ast.parse((INSTALLED / "_native.pyi").read_text()).body)
NAMES = [name for name in vars(_native) if not name.startswith("__")]


@pytest.mark.parametrize("name", NAMES)
def test_the_stub_describes_the_module(name):
    stub, real = STUBS[name], getattr(_native, name)
    if isinstance(stub, ast.FunctionDef):
        check_function(stub, real)
        return
    members = first_definitions(stub.body)
    assert all(AUTOMATIC.fullmatch(odd) for odd in members.keys() ^ vars(real).keys()), members.keys() ^ vars(real)
    for member in members.keys() - {"__buffer__"}:
        is_property = "property" in map(ast.unparse, members[member].decorator_list)
        assert is_property == isinstance(vars(real)[member], property), member
        if not is_property:
            check_function(members[member], vars(real)[member])


def test_the_package_is_typed_and_exports_all_of_the_stub():
    assert (INSTALLED / "py.typed").exists()
    assert {name for name in STUBS if not name.startswith("_")} <= set(NAMES) & set(weft.__all__)


def test_each_error_code_has_its_exception():
    codes = re.findall(r"^  (\w+)(?: = 1)?, +///<", (ROOT / "engine/include/weft/error.hpp").read_text(), re.M)
    assert len(codes) > 20
    for number, code in enumerate(codes, start=1):
        if code not in ("would_deadlock", "exception"):  # Python's code never runs inside a worker.
            assert getattr(weft, code.title().replace("_", ""))._code == number


def test_there_is_one_version():
    assert weft.__version__ == importlib.metadata.version("weft-transfer")


@pytest.mark.parametrize(
    ("page", "fewest"), [("README.md", 1), ("docs/python.md", 3), ("docs/caches.md", 2), ("docs/recipes.md", 4)]
)
def test_the_manuals_examples_run(run, lane, page, fewest):
    """They make one program, and their assertions are the checks. The first line shows those that need a GPU or Ray."""
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S)
    on_host = [example for example in examples if not example.startswith(("# On a GPU", "import ray"))]
    assert len(on_host) >= fewest
    run("\n".join(on_host), WEFT_TRANSPORTS=lane)
