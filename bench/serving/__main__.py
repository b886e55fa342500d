"""Starts the engines for each lane, runs the checks and the comparison, and says what failed."""

import argparse
import contextlib
import json
import signal
import sys
import time
from pathlib import Path

from . import speed
from .checks import TOKENS, Checks
from .engine import Engine
from .pair import Answer, Pair
from .prompts import PROMPTS
from .setups import NIXL_SETTINGS, Setup, on_nixl, on_weft
from .verdict import Failure


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="./run vllm")
    parser.add_argument("--model", required=True, help="the model's folder")
    parser.add_argument("--logs", type=Path, required=True, help="the folder for the engines' logs")
    parser.add_argument("--lanes", nargs="+", choices=["shm", "tcp"], default=["shm", "tcp"])
    parser.add_argument("--only", choices=["checks", "speed"])
    parser.add_argument("--repeats", type=int, choices=range(1, 100), default=21, metavar="N")
    parser.add_argument("--nixl", nargs="+", choices=NIXL_SETTINGS, default=list(NIXL_SETTINGS))
    return parser.parse_args()


def _cache_bytes_per_token(model: str) -> int:
    """From the model's published shape, so that the check of Weft's count owes nothing to vLLM's or to Weft's."""
    config = json.loads((Path(model) / "config.json").read_text())
    heads = config.get("num_attention_heads") or config["n_head"]
    head_size = config.get("head_dim") or (config.get("hidden_size") or config["n_embd"]) // heads
    layers = config.get("num_hidden_layers") or config["n_layer"]
    return int(layers * 2 * config.get("num_key_value_heads", heads) * head_size * 4)


def _single_engines_answers(options: argparse.Namespace) -> dict[str, Answer]:
    print("One engine, with no connector", flush=True)
    engine = Engine(options.model, options.logs / "single.log")
    try:
        engine.wait_until_ready()
        answers = {prompt: Answer.of(engine.complete(prompt, TOKENS)) for prompt in PROMPTS}
    finally:
        engine.kill()
    for prompt, answer in answers.items():
        print(f"  {answer.prompt_tokens:>4} tokens  ...{prompt[-30:]!r} -> {answer.text!r}")
    return answers


def _run_lane(options: argparse.Namespace, lane: str, expected: dict[str, Answer]) -> None:
    print(f"Prefill and decode over {lane}", flush=True)
    with contextlib.ExitStack() as running:

        def start(setup: Setup) -> Pair:
            pair = Pair(options.model, options.logs, setup)
            running.callback(pair.kill)
            pair.wait_until_ready()
            return pair

        weft = start(on_weft(lane))
        if options.only != "speed":
            Checks(weft, lane, expected, _cache_bytes_per_token(options.model)).run()
        if options.only != "checks":
            nixls = []
            for name in options.nixl:
                nixls.append(start(on_nixl(lane, name)))
                nixls[-1].send_signal(signal.SIGSTOP)
            speed.compare(weft, nixls, expected, options.repeats)


def main() -> int:
    options, began, failures = _parse_arguments(), time.monotonic(), []
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # The engines are killed on the way out.
    try:
        expected = _single_engines_answers(options)
    except Failure as failure:
        print(f"FAILED  {failure}")
        return 1
    for lane in options.lanes:
        try:
            _run_lane(options, lane, expected)
        except Failure as failure:
            print(f"  FAILED  {failure}", flush=True)
            failures.append(lane)
    outcome = f"Failed over {' and '.join(failures)}" if failures else "Passed"
    print(f"{outcome}, in {time.monotonic() - began:.0f} s. The engines' logs are in {options.logs}")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
