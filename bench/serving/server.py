"""Runs `vllm serve` in a child of the process that imported this file.

Importing vLLM takes most of an engine's start, and this run starts a dozen. So one process imports it, and forks them.
"""

import contextlib
import importlib
import os
import sys
from pathlib import Path
from typing import Any

# NIXL is in a folder of its own, so the engines on Weft have none. Its libraries are loaded first all the same, since
# their protobuf crashes when it comes after that of conda-forge's PyTorch.
_NIXL_FOLDER = os.environ["SERVING_NIXL_FOLDER"]
sys.path.append(_NIXL_FOLDER)
importlib.import_module("nixl_cu12")
sys.path.remove(_NIXL_FOLDER)

for _module in ("entrypoints.cli.serve", "v1.engine.async_llm", "v1.worker.cpu_worker", "model_executor.models.llama"):
    with contextlib.suppress(ModuleNotFoundError):  # Another version imports what it needs later.
        importlib.import_module(f"vllm.{_module}")


def _use_nixl(ucx_parameters: dict[str, str]) -> None:
    """vLLM 0.32 has no option for the UCX backend's parameters, which NIXL needs to be at its best."""
    sys.path.append(_NIXL_FOLDER)
    agent: Any = importlib.import_module("nixl").nixl_agent
    create_backend = agent.create_backend
    agent.create_backend = lambda self, name, given={}: create_backend(self, name, given | ucx_parameters)


def serve(arguments: list[str], variables: dict[str, str], ucx_parameters: dict[str, str] | None, log: Path) -> None:
    with log.open("a") as file:
        os.dup2(file.fileno(), sys.stdout.fileno())
        os.dup2(file.fileno(), sys.stderr.fileno())
    os.setsid()
    os.environ.update(variables)
    if ucx_parameters is not None:
        _use_nixl(ucx_parameters)
    # The CPU platform would spawn the engine's core, which would import everything again.
    importlib.import_module("vllm.envs").VLLM_WORKER_MULTIPROC_METHOD = "fork"  # type: ignore[attr-defined]
    sys.argv = ["vllm", "serve", *arguments]
    importlib.import_module("vllm.entrypoints.cli.main").main()
