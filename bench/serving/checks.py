"""Shows that a pair on Weft answers as one engine does, also through aborts and the death of its prefill engine."""

import time
from typing import Any

from .engine import BLOCK_TOKENS, Call, wait_until
from .pair import Answer, Pair
from .prompts import PROMPTS
from .verdict import show

TOKENS = 8
_ABORT_DELAYS_S = (0.002, 0.005, 0.01, 0.02, 0.05, 0.3)
# The engine's own heap moves by about this much. One request's cache, or a peer's rings, would not hide in it for long.
_MEMORY_TOLERANCE_MIB = 16


class Checks:
    def __init__(self, pair: Pair, lane: str, expected: dict[str, Answer], bytes_per_token: int) -> None:
        self._pair, self._lane, self._expected, self._bytes_per_token = pair, lane, expected, bytes_per_token
        self._prefill, self._decode = pair.prefill, pair.decode

    def run(self) -> None:
        self._answers("the tokens equal a single engine's")
        self._damage()
        # The first round lets the engines' pools and heaps reach their working size.
        self._abort_requests()
        self._recompute_once()
        before = self._resources()
        self._abort_requests()
        self._answers("so they do after requests were aborted at each stage")
        self._nothing_leaked("the aborts", before)
        self._kill_prefill()
        self._answers("the restarted prefill engine serves again")
        self._nothing_leaked("the restart", {"decode": before["decode"]})

    def _same(self, prompt: str, answer: Answer, claim: str) -> None:
        show(claim, answer.tokens == self._expected[prompt].tokens, f"{answer}, and not {self._expected[prompt]}")

    def _answers(self, claim: str) -> None:
        """Decode would give the right tokens without any transfer too, so each check of them counts the bytes."""
        before = self._decode.probe("bytes_read_by_lane")
        calls, cache_bytes = [], 0
        for prompt in PROMPTS:
            handover = self._pair.handover(prompt)
            calls.append(self._decode.complete(prompt, TOKENS, handover))
            cache_bytes += len(_blocks(handover)) * BLOCK_TOKENS * self._bytes_per_token
        answers, expected = list(map(Answer.of, calls)), [self._expected[prompt] for prompt in PROMPTS]
        show(claim, answers == expected, f"{answers}, and not {expected}")
        after = self._decode.probe("bytes_read_by_lane")
        read = {lane: after[lane] - before.get(lane, 0) for lane in after if after[lane] != before.get(lane, 0)}
        claim = f"Weft counts their cache's {cache_bytes:,} bytes, all on {self._lane}"
        show(claim, read == {self._lane: cache_bytes}, f"It counts {read}.")

    def _damage(self) -> None:
        prompt = PROMPTS[1]
        handover = self._pair.handover(prompt)
        self._prefill.probe("negate_blocks", *_blocks(handover))
        answer = Answer.of(self._decode.complete(prompt, TOKENS, handover))
        self._prefill.probe("negate_blocks", *_blocks(handover))
        expected = self._expected[prompt]
        claim = f"damaging the pages changes the output, from {expected.text!r} to {answer.text!r}"
        show(claim, answer.tokens != expected.tokens, "")

    def _abort_requests(self) -> None:
        """Aborts requests in prefill, between the engines, and at each stage of decode."""
        prompt = PROMPTS[2]
        call = self._pair.start_prefill("This one is aborted. " + PROMPTS[0])
        time.sleep(0.05)
        call.abort()
        self._pair.handover(prompt)
        for delay in _ABORT_DELAYS_S:
            call = self._decode.complete(prompt, 100, self._pair.handover(prompt))
            time.sleep(delay)
            call.abort()

        handover = self._pair.handover(prompt)
        with self._prefill.stopped():
            call = self._start_decode_of_stopped_prefill(prompt, 100, handover)
            call.abort()
            time.sleep(0.2)
        wait_until(lambda: not self._decode.probe("transfers_in_flight"), "the aborted requests' transfers to end")

    def _start_decode_of_stopped_prefill(self, prompt: str, tokens: int, handover: dict[str, Any]) -> Call:
        """Over tcp the transfer stays in flight. Over shm decode copies from mapped memory, which nothing holds up."""
        call = self._decode.complete(prompt, tokens, handover)
        if self._lane == "tcp":
            wait_until(lambda: self._decode.probe("transfers_in_flight"), "a transfer to start")
        return call

    def _recompute_once(self) -> None:
        """Decode computes a whole prompt itself when a transfer fails, and its heap grows the first time."""
        self._decode.complete(PROMPTS[1], 1).json()

    def _kill_prefill(self) -> None:
        during, after = PROMPTS[1], PROMPTS[0]
        handovers = {prompt: self._pair.handover(prompt) for prompt in (during, after)}
        with self._prefill.stopped():
            call = self._start_decode_of_stopped_prefill(during, TOKENS, handovers[during])
            self._prefill.kill()
        self._prefill.start()
        self._same(
            during, Answer.of(call), "a request that decode is fetching as prefill is killed gets the right tokens"
        )
        late = Answer.of(self._decode.complete(after, TOKENS, handovers[after]))
        self._same(after, late, "so does one whose cache died with it")
        self._prefill.wait_until_ready()

    def _resources(self) -> dict[str, dict[str, int]]:
        engines = {"prefill": self._prefill, "decode": self._decode}
        for engine in engines.values():
            engine.wait_until_blocks_are_free()
        return {name: engine.probe("resources") for name, engine in engines.items()}

    def _nothing_leaked(self, event: str, before: dict[str, dict[str, int]]) -> None:
        after = self._resources()
        grown = {
            f"{name}'s {kind}": (count, after[name][kind])
            for name, counts in before.items()
            for kind, count in counts.items()
            if after[name][kind] > count + (_MEMORY_TOLERANCE_MIB if "memory" in kind else 0)
        }
        held = ", ".join(f"{count} {kind}" for kind, count in after["decode"].items())
        show(f"after {event} every block is free, and nothing has grown: decode has {held}", not grown, grown)


def _blocks(handover: dict[str, Any]) -> list[int]:
    return [block for group in handover["remote_block_ids"] for block in group]
