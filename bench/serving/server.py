"""Runs `vllm serve` in a child of the process that imported this file.

Importing vLLM takes most of an engine's start, and this run starts a dozen. So one process imports it, and forks them.
"""

import contextlib
import functools
import importlib
import os
import sys
from pathlib import Path
from typing import Any

from .setups import NixlSettings

# NIXL is in a folder of its own, so the engines on Weft have none. Its libraries are loaded first all the same, since
# their protobuf crashes when it comes after that of conda-forge's PyTorch.
_NIXL_FOLDER = os.environ["SERVING_NIXL_FOLDER"]
sys.path.append(_NIXL_FOLDER)
importlib.import_module("nixl_cu12")
sys.path.remove(_NIXL_FOLDER)

for _module in ("entrypoints.cli.serve", "v1.engine.async_llm", "v1.worker.cpu_worker", "model_executor.models.llama"):
    with contextlib.suppress(ModuleNotFoundError):  # Another version imports what it needs later.
        importlib.import_module(f"vllm.{_module}")


def _use_nixl(settings: NixlSettings) -> None:
    """vLLM 0.36 has an option for the error handling, which 0.32 lacks. Neither has one for the progress thread."""
    sys.path.append(_NIXL_FOLDER)
    api: Any = importlib.import_module("nixl")._api
    create_backend, mode = api.nixl_agent.create_backend, {"ucx_error_handling_mode": settings.error_handling}
    api.nixl_agent.create_backend = lambda agent, name, parameters: create_backend(agent, name, parameters | mode)
    api.nixl_agent_config = functools.partial(api.nixl_agent_config, enable_prog_thread=settings.has_progress_thread)


def serve(arguments: list[str], variables: dict[str, str], nixl: NixlSettings | None, log: Path) -> None:
    with log.open("a") as file:
        os.dup2(file.fileno(), sys.stdout.fileno())
        os.dup2(file.fileno(), sys.stderr.fileno())
    os.setsid()
    os.environ.update(variables)
    if nixl:
        _use_nixl(nixl)
    # The CPU platform would spawn the engine's core, which would import everything again.
    importlib.import_module("vllm.envs").VLLM_WORKER_MULTIPROC_METHOD = "fork"  # type: ignore[attr-defined]
    sys.argv = ["vllm", "serve", *arguments]
    importlib.import_module("vllm.entrypoints.cli.main").main()
