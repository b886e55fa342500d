"""PyTorch's own conformance tests for transports. Its wheels lack them, so PYTORCH_SOURCE names a checkout."""

import importlib
import os
import runpy
from pathlib import Path

import pytest

MIXIN = Path(os.environ.get("PYTORCH_SOURCE", ""), "test/distributed/transport_test_utils.py")
if not MIXIN.exists():
    pytest.skip(f"PYTORCH_SOURCE names no checkout of PyTorch with {MIXIN.name}", allow_module_level=True)
transports = pytest.importorskip("torch.distributed._transport", reason="there is no PyTorch 2.15 or newer")
if not hasattr(transports, "new_transport"):
    pytest.skip("this PyTorch is older than 2.15", allow_module_level=True)
pytorchs_tests = importlib.import_module("torch.testing._internal.common_utils")


class OnLane(runpy.run_path(str(MIXIN))["TransportTestMixin"]):
    def make_transport_pair(self):
        pair = [transports.new_transport("weft", "cpu", listen="127.0.0.1:0", transports=self.lane) for _ in range(2)]
        for one, other in pair, reversed(pair):
            one.connect(other.bind())
        return pair


class TestOnShm(OnLane, pytorchs_tests.TestCase):
    lane = "shm"


class TestOnTcp(OnLane, pytorchs_tests.TestCase):
    lane = "tcp"
