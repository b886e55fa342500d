"""What the run looks at inside an engine's worker. vLLM loads `Probe` through `--worker-extension-cls`."""

import collections
import ctypes
import gc
import importlib
import os
import time
from pathlib import Path
from typing import Any


class TimedAgent:
    """Stands before NIXL's agent or Weft's alike, and times each transfer until the engine learns that it is done."""

    def __init__(self, agent: Any) -> None:
        self.agent = agent
        self.unreleased: dict[Any, float] = {}
        self.seconds: dict[Any, float] = {}
        self.finished: list[dict[str, float]] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self.agent, name)

    def make_prepped_xfer(self, *arguments: Any, **options: Any) -> Any:
        start = time.perf_counter()
        handle = self.agent.make_prepped_xfer(*arguments, **options)
        self.unreleased[handle] = start
        return handle

    def transfer(self, handle: Any) -> str:
        return self._observe(handle, self.agent.transfer(handle))

    def check_xfer_state(self, handle: Any) -> str:
        return self._observe(handle, self.agent.check_xfer_state(handle))

    def _observe(self, handle: Any, state: str) -> str:
        if state == "DONE":
            self.seconds.setdefault(handle, time.perf_counter() - self.unreleased[handle])
        return state

    def release_xfer_handle(self, handle: Any) -> None:
        if handle in self.seconds:
            size = self.agent.get_xfer_telemetry(handle).totalBytes
            self.finished.append({"seconds": self.seconds.pop(handle), "bytes": size})
        self.agent.release_xfer_handle(handle)
        del self.unreleased[handle]


def _connector_worker() -> Any:
    return importlib.import_module("vllm.distributed.kv_transfer").get_kv_transfer_group().connector_worker


def _timed_agent() -> TimedAgent:
    agent: TimedAgent = _connector_worker().nixl_wrapper
    return agent


class Probe:
    def probe_install(self) -> None:
        worker = _connector_worker()
        worker.nixl_wrapper = TimedAgent(worker.nixl_wrapper)

    def probe_take_transfers(self) -> list[dict[str, float]]:
        agent = _timed_agent()
        finished, agent.finished = agent.finished, []
        return finished

    def probe_transfers_in_flight(self) -> int:
        return len(_timed_agent().unreleased)

    def probe_bytes_read_by_lane(self) -> dict[str, int]:
        """From Weft's own metrics."""
        totals: collections.Counter[str] = collections.Counter()
        for row in _timed_agent().weft_worker.metrics().operations:
            if row.kind == "read":
                totals[row.lane] += row.bytes
        return dict(totals)

    def probe_negate_blocks(self, *blocks: str) -> None:
        """Damages those blocks in every layer. A second call mends them exactly."""
        numbers = [int(block) for block in blocks]
        with importlib.import_module("torch").inference_mode():
            for layer in _connector_worker().device_kv_caches.values():
                layer[numbers] *= -1

    def probe_resources(self) -> dict[str, int]:
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
        process = Path("/proc/self")
        resident_pages = int((process / "statm").read_text().split()[1])
        return {
            "file descriptors": len(list((process / "fd").iterdir())),
            "threads": len(list((process / "task").iterdir())),
            "connections": len(_timed_agent().weft_worker.metrics().endpoints),
            "transfer handles": len(_timed_agent().unreleased),
            "prepared lists": sum(map(len, _connector_worker().dst_xfer_side_handles.values())),
            "MiB of memory": resident_pages * os.sysconf("SC_PAGE_SIZE") >> 20,
        }
