"""One vLLM server: its processes, and the requests that it takes over HTTP."""

import contextlib
import errno
import http.client
import importlib
import itertools
import json
import multiprocessing
import os
import re
import signal
import socket
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from .setups import Setup
from .verdict import Failure

ANSWER_TIMEOUT_S = 120
BLOCK_TOKENS = 128  # vLLM's default on the CPU.
_START_TIMEOUT_S = 900
_HOST = "127.0.0.1"

_ports = itertools.count(8100)
_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload([f"{__package__}.server"])


def wait_until(condition: Callable[[], object], what: str, timeout_s: float = ANSWER_TIMEOUT_S) -> None:
    deadline = time.monotonic() + timeout_s
    while not condition():
        if time.monotonic() > deadline:
            raise Failure(f"waited {timeout_s} s for {what}")
        time.sleep(0.1)


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        probe.settimeout(1)
        return probe.connect_ex((_HOST, port)) != errno.ECONNREFUSED


def _serve(*arguments: Any) -> None:
    """The process that drives the engines never imports vLLM."""
    importlib.import_module(f"{__package__}.server").serve(*arguments)


class Call:
    """A request that has been sent."""

    def __init__(self, port: int, path: str, body: object = None) -> None:
        self._connection = http.client.HTTPConnection(_HOST, port, timeout=ANSWER_TIMEOUT_S)
        data = None if body is None else json.dumps(body)
        self._connection.request("POST" if data else "GET", path, data, {"Content-Type": "application/json"})

    def text(self) -> str:
        with contextlib.closing(self._connection):
            try:
                response = self._connection.getresponse()
            except TimeoutError:
                raise Failure(f"an engine hangs: it gave no answer in {ANSWER_TIMEOUT_S} s") from None
            text = response.read().decode()
        if response.status != http.client.OK:
            raise Failure(f"an engine answered with status {response.status}: {text}")
        return text

    def json(self) -> Any:
        return json.loads(self.text())

    def abort(self) -> None:
        """vLLM aborts the request of a client that hangs up."""
        self._connection.close()


class Engine:
    def __init__(self, model: str, log: Path, setup: Setup | None = None, role: str | None = None) -> None:
        self.log, self._port, self._has_connector = log, next(_ports), setup is not None
        arguments = [
            *(model, "--host", _HOST, "--port", str(self._port), "--max-model-len", "1024", "--enforce-eager"),
            # In 16 bits, prefill and decode round differently enough to change a token now and then.
            *("--dtype", "float32", "--kv-cache-memory-bytes", "300M", "--block-size", str(BLOCK_TOKENS)),
            *("--distributed-executor-backend", "vllm.v1.executor.uniproc_executor.UniProcExecutor"),
            # Decode must fetch a prompt's cache each time, and prefill need not compute it again.
            "--no-enable-prefix-caching" if role != "kv_producer" else "--enable-prefix-caching",
        ]
        if setup:
            arguments += ["--kv-transfer-config", json.dumps(setup.connector | {"kv_role": role})]
            arguments += ["--worker-extension-cls", f"{__package__}.probe.Probe"]
        self._side_port = next(_ports)
        variables = {"VLLM_NIXL_SIDE_CHANNEL_PORT": str(self._side_port)} | (setup.variables if setup else {})
        self._launch = arguments, variables, setup and setup.nixl, log
        self.start()

    def start(self) -> None:
        # The core of a killed engine holds its ports until the kernel has freed its memory.
        wait_until(lambda: not any(map(_is_listening, (self._port, self._side_port))), "an engine's ports to be free")
        self._process = _forks.Process(target=_serve, args=self._launch)
        self._process.start()

    def wait_until_ready(self) -> None:
        def is_ready() -> bool:
            if not self._process.is_alive():
                raise Failure(f"an engine did not start. See {self.log}")
            with contextlib.suppress(ConnectionError):
                return Call(self._port, "/health").text() == ""
            return False

        wait_until(is_ready, f"an engine to start. See {self.log}", _START_TIMEOUT_S)
        if self._has_connector:
            self.probe("install")

    def send_signal(self, number: signal.Signals) -> None:
        """The server leads a process group, which holds the engine's core too."""
        if self._process.pid and self._process.is_alive():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, number)

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)
        self._process.kill()  # It may not have made its group yet.
        self._process.join()

    @contextlib.contextmanager
    def stopped(self) -> Iterator[None]:
        self.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.send_signal(signal.SIGCONT)

    def complete(self, prompt: str, tokens: int, handover: dict[str, Any] | None = None) -> Call:
        body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
        return Call(self._port, "/v1/completions", body | {"kv_transfer_params": handover})

    def probe(self, method: str, *arguments: object) -> Any:
        body = {"method": f"probe_{method}", "args": list(map(str, arguments))}
        answer = Call(self._port, "/collective_rpc", body).json()["results"][0]
        return json.loads(answer) if isinstance(answer, str) else answer

    def _metric(self, name: str) -> float:
        series = re.findall(rf"^vllm:{name}\{{.*\}} (\S+)$", Call(self._port, "/metrics").text(), re.MULTILINE)
        if not series:
            raise Failure(f"vLLM has no metric {name}")
        return sum(map(float, series))

    def wait_until_blocks_are_free(self) -> None:
        wait_until(lambda: self._metric("kv_cache_usage_perc") == 0, f"an engine to free its blocks. See {self.log}")
