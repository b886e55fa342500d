"""A prefill and a decode engine, and what a router does between them."""

import dataclasses
import signal
from pathlib import Path
from typing import Any

from .engine import Call, Engine
from .setups import Setup


@dataclasses.dataclass(frozen=True)
class Answer:
    prompt_tokens: int
    tokens: list[int]
    text: str

    @classmethod
    def of(cls, call: Call) -> "Answer":
        reply = call.json()
        return cls(reply["usage"]["prompt_tokens"], reply["choices"][0]["token_ids"], reply["choices"][0]["text"])


class Pair:
    def __init__(self, model: str, logs: Path, setup: Setup) -> None:
        self.name, self.needs_patch = setup.name, setup.needs_patch
        self.prefill = Engine(model, logs / f"{setup.lane}-{setup.name}-prefill.log", setup, "kv_producer")
        self.decode = Engine(model, logs / f"{setup.lane}-{setup.name}-decode.log", setup, "kv_consumer")

    def wait_until_ready(self) -> None:
        self.prefill.wait_until_ready()
        self.decode.wait_until_ready()

    def send_signal(self, number: signal.Signals) -> None:
        self.prefill.send_signal(number)
        self.decode.send_signal(number)

    def kill(self) -> None:
        self.prefill.kill()
        self.decode.kill()

    def start_prefill(self, prompt: str) -> Call:
        return self.prefill.complete(prompt, 1, {"do_remote_decode": True, "do_remote_prefill": False})

    def handover(self, prompt: str) -> dict[str, Any]:
        """Has the prompt's cache computed, and gives what tells decode where it is."""
        handover: dict[str, Any] = self.start_prefill(prompt).json()["kv_transfer_params"]
        return handover

    def answer(self, prompt: str, tokens: int) -> Answer:
        return Answer.of(self.decode.complete(prompt, tokens, self.handover(prompt)))
