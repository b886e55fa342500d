"""weft.ray on a real Ray cluster, whose two nodes are network namespaces."""

import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest
from namespaces import can_make_networks

PROGRAM = Path(__file__).with_name("on_ray_cluster.py")
CLUSTER = PROGRAM.parents[2] / "tools/ray-cluster"


@pytest.fixture(scope="module")
def output():
    if not all(map(importlib.util.find_spec, ["ray", "torch"])):
        pytest.skip("Ray or PyTorch is not installed")
    if not can_make_networks():
        pytest.skip("this kernel lets users make no network namespace")
    patient = ["env", "RAY_rdt_fetch_fail_timeout_milliseconds=300000"]  # A fetch may include an import of PyTorch.
    command = [*patient, sys.executable, CLUSTER, "timeout", "600", sys.executable, PROGRAM]
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False).stdout


@pytest.mark.parametrize("case", re.findall(r"^def case_(\w+)", PROGRAM.read_text(), re.M))
def test_on_a_cluster(output, case):
    if skipped := re.search(f"case_{case} skipped: (.*)", output):
        pytest.skip(skipped[1])
    if f"case_{case} passed" not in output:
        pytest.fail(output, pytrace=False)


@pytest.mark.parametrize(("package", "name"), [("ray", "Ray"), ("torch", "PyTorch")])
def test_a_missing_framework_is_named(spawn, package, name):
    if not importlib.util.find_spec("ray"):
        name = "Ray"
    _, errors = spawn(f"import sys; sys.modules[{package!r}] = None; import weft.ray").communicate(timeout=150)
    assert f"no {name} is installed" in errors
