"""GPU arrays, ordering after streams, and graph captures, on the simulated driver."""

import os
from pathlib import Path

import pytest


def test_gpu_arrays_and_streams(run):
    folder = os.environ.get("SIMULATED_CUDA", "")
    if not (folder and Path(folder, "libcuda.so.1").exists()):
        pytest.skip("SIMULATED_CUDA names no folder with the simulated driver, which is built with the CUDA Toolkit")
    assert run(Path(__file__).with_name("on_cuda_driver.py"), LD_LIBRARY_PATH=folder) == "passed\n"
