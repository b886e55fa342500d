"""Starts SGLang's servers as processes, and leads requests through a pair of them.

SGLang takes seconds to import, so the processes are forks of one that has imported it and has done nothing else.
"""

import importlib
import itertools
import json
import multiprocessing
import os
import signal
import socket
import tempfile
import time
import traceback
from pathlib import Path

# Enough of a model for SGLang to work out its settings.
MODEL_CONFIG = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "torch_dtype": "bfloat16"}

forks = multiprocessing.get_context("forkserver")
forks.set_forkserver_preload(["roles"])
_ports = itertools.count(20000)
_model_folder = tempfile.TemporaryDirectory()
Path(_model_folder.name, "config.json").write_text(json.dumps(MODEL_CONFIG))


class ProcessFailed(Exception):
    pass


def _serve(pipe, role, environment):
    os.environ.update(environment)
    if network := environment.get("TEST_NETWORK"):
        os.setns(os.open(network, os.O_RDONLY), os.CLONE_NEWNET)
    if core := environment.get("TEST_CORE"):
        os.sched_setaffinity(0, [int(core)])
    module, _, name = role.rpartition(".")
    player = None
    try:
        while True:
            method, arguments = pipe.recv()
            try:
                if player is None:
                    player, result = getattr(importlib.import_module(module), name)(*arguments), None
                else:
                    result = getattr(player, method)(*arguments)
                pipe.send((result, None))
            except (Exception, SystemExit):
                pipe.send((None, traceback.format_exc()))
    finally:
        os._exit(0)  # SGLang's control threads never end.


class Process:
    """Holds an object of the class `role`. Its first call makes the object, and later ones are the object's methods."""

    def __init__(self, role, environment):
        self._pipe, theirs = forks.Pipe()
        self._process = forks.Process(target=_serve, args=(theirs, role, environment), daemon=True)
        self._process.start()
        theirs.close()

    def call(self, method, *arguments):
        self._pipe.send((method, arguments))
        result, failure = self._pipe.recv()
        if failure:
            raise ProcessFailed(failure)
        return result

    def signal(self, number):
        os.kill(self._process.pid, number)
        stat = Path(f"/proc/{self._process.pid}/task")
        while number == signal.SIGSTOP and any(") T " not in each.read_text() for each in stat.glob("*/stat")):
            time.sleep(0.001)

    def kill(self):
        self._process.kill()
        self._process.join()


class Server:
    """A launcher, and a process for each tensor-parallel rank. Keywords in capitals are environment variables.

    `TEST_NETWORK` among them is the file of a network namespace to run in, and `TEST_CORE` a core to run on.
    With no model there are no ranks.
    """

    def __init__(self, mode, model, width=1, backend="weft", flags=(), roles="roles", **environment):
        port = next(_ports)
        host = environment.get("SGLANG_HOST_IP", "127.0.0.1")
        self.bootstrap = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        self.launcher, self.ranks = Process("roles.Launcher", environment), []
        flags = [
            *("--model-path", _model_folder.name, "--host", host, "--device", "cpu", "--tp-size", str(width), *flags),
            *("--disaggregation-mode", mode, "--disaggregation-bootstrap-port", str(port)),
            *(("--disaggregation-transfer-backend", backend) if backend else ()),
        ]
        try:
            self.launcher.call("start", flags)
            while model and mode == "prefill" and not _is_listening(host, port):
                time.sleep(0.01)
            for rank in range(width if model else 0):
                self.ranks.append(Process(f"{roles}.{mode.title()}Rank", environment))
                self.ranks[-1].call("start", self.launcher.call("server_args"), rank, model)
        except BaseException:
            self.kill()
            raise

    def each(self, method, *arguments):
        return [rank.call(method, *arguments) for rank in self.ranks]

    def signal(self, number):
        for rank in self.ranks:
            rank.signal(number)

    def kill(self):
        for process in [self.launcher, *self.ranks]:
            process.kill()


def _is_listening(host, port):
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
        return probe.connect_ex((host, port)) == 0


def admit(prefill, decode, request):
    for server in (prefill, decode):
        server.each("open", request, prefill.bootstrap)
    prefill.each("admit", request)


def outcomes(request, *servers):
    """Those of all ranks, without repeats."""
    return {outcome for server in servers for outcome in server.each("outcome", request)}


def serve(prefill, decode, requests):
    """Their chunks take turns. Every word must land in its place on every rank, and none anywhere else."""
    for request in requests:
        admit(prefill, decode, request)
    for chunk, request in itertools.product(range(max(each.chunks for each in requests)), requests):
        if chunk < request.chunks:
            prefill.each("send", request, chunk)
    for request in requests:
        assert outcomes(request, decode) == {""}
        assert decode.each("take", request) == [set()] * len(decode.ranks)
        assert outcomes(request, prefill) == {""}
    assert all(decode.each("is_blank"))
