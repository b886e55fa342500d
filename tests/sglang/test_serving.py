"""Whole SGLang servers with a small model, on the CPU, started by the manual's commands."""

import concurrent.futures
import contextlib
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import requests

MODEL = os.environ.get("TEST_MODEL")
MANUAL = Path(__file__).parents[2] / "docs/sglang.md"
SMALL_MACHINE = (
    "--device cpu --dtype float32 --max-total-tokens 2048 --context-length 1024 --chunked-prefill-size 64 "
    "--grammar-backend none --skip-server-warmup --disable-overlap-schedule --sleep-on-idle "
    "--disaggregation-decode-retraction-backup cpu_tensor"
)
# The last takes five chunks, and begins with the one before it, which prefill then has in its cache.
PROMPTS = ["The capital of France is", "Count: one, two, three, " * 8, "Count: one, two, three, " * 36 + "and then"]
PATIENCE_S = 600

pytestmark = pytest.mark.skipif(not MODEL, reason="TEST_MODEL names no model's folder")


@contextlib.contextmanager
def server(command, folder):
    """Gives its port, once it answers."""
    words = [MODEL if word == "MODEL" else word for word in shlex.split(f"{command} {SMALL_MACHINE}")]
    words[0] = str(Path(sys.executable).with_name(words[0]))
    port = int(words[words.index("--port") + 1])
    environment = os.environ | {"PYTHONPATH": f"{os.environ['PYTHONPATH']}:{folder}"}
    with subprocess.Popen(words, env=environment, start_new_session=True) as process:
        try:
            deadline = time.monotonic() + PATIENCE_S
            while not answers(port):
                assert process.poll() is None and time.monotonic() < deadline, f"{command} did not start"
                time.sleep(0.2)
            yield port
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def answers(port):
    with contextlib.suppress(requests.ConnectionError):
        return requests.get(f"http://127.0.0.1:{port}/model_info", timeout=PATIENCE_S).ok


def generate(port, prompt, **routing):
    body = {"text": prompt, "sampling_params": {"temperature": 0, "max_new_tokens": 12}, **routing}
    response = requests.post(f"http://127.0.0.1:{port}/generate", json=body, timeout=PATIENCE_S)
    assert response.ok, response.text
    return response.json()["output_ids"]


def generate_in_pair(ports, prompt, room):
    """A router sends the request to both servers, and decode's answer counts."""
    routing = {"bootstrap_host": "127.0.0.1", "bootstrap_port": 8998, "bootstrap_room": room}
    with concurrent.futures.ThreadPoolExecutor() as threads:
        return list(threads.map(lambda port: generate(port, prompt, **routing), ports))[-1]


def test_a_pair_gives_the_tokens_of_a_single_server(tmp_path):
    # Without kernels for the device, SGLang computes with PyTorch. It still imports this one, and never calls it.
    (tmp_path / "vllm").mkdir()
    (tmp_path / "vllm/_custom_ops.py").write_text("rotary_embedding = None")
    with server("sglang serve --model-path MODEL --port 30200", tmp_path) as port:
        expected = [generate(port, prompt) for prompt in PROMPTS]

    prefill, decode = re.findall(r"^sglang serve .*", MANUAL.read_text(), re.MULTILINE)
    with server(prefill, tmp_path) as prefill_port:
        for first_room in (100, 200):  # Prefill outlives the first decode, which is killed.
            with server(decode, tmp_path) as decode_port:
                rooms = enumerate(PROMPTS, first_room)
                assert [generate_in_pair((prefill_port, decode_port), text, room) for room, text in rooms] == expected
