"""The same programs on the real NIXL and on `weft.nixl` see the same results and the same errors."""

import functools
import importlib.metadata
import importlib.util
import json
import os
import subprocess
import sys

import nixl_programs
import pytest
from namespaces import in_own_network

NIXL_VERSION = "1.5.2"


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """Runs all programs in one process for each package and lane, since PyTorch is slow to import."""

    @functools.cache
    def run_once(package, lane):
        path = tmp_path_factory.mktemp("nixl") / "report.json"
        command = in_own_network([sys.executable, nixl_programs.__file__, package, path])
        variables = {name: value for name, value in os.environ.items() if not name.startswith(("NIXL_", "UCX_"))}
        variables |= {"WEFT_TRANSPORTS": "tcp" if lane == "tcp" else "shm,tcp", "UCX_NET_DEVICES": "lo"}
        return subprocess.run(["timeout", "170", *command], env=variables, check=False).returncode, path

    def run(package, lane):
        status, path = run_once(package, lane)
        assert status == 0
        return json.loads(path.read_text())

    return run


@pytest.fixture(params=nixl_programs.PROGRAMS)
def program(request):
    if request.param == "tensors" and not importlib.util.find_spec("torch"):
        pytest.skip("PyTorch is not installed")
    return request.param


def test_a_program_for_nixl_runs_on_weft(report, program, lane):
    assert report("weft.nixl", lane)[program]["failure"] is None


def test_it_sees_what_it_sees_on_nixl(report, program, lane):
    if not importlib.util.find_spec("nixl"):
        pytest.skip(f"NIXL {NIXL_VERSION} is not installed")
    if (version := importlib.metadata.version("nixl")) != NIXL_VERSION:
        pytest.skip(f"NIXL is {version}, and not {NIXL_VERSION}")
    assert report("nixl", "")[program]["failure"] is None
    assert report("weft.nixl", lane)[program]["seen"] == report("nixl", "")[program]["seen"]
