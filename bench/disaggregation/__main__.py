"""Prints each request's time from prefill's `send` to decode's status `Success`, and fails if a row misses the goal."""

import argparse
import contextlib
import json
import os
import signal
import statistics
import sys
from collections.abc import Iterator
from typing import Any, TypeAlias

from scenario import Model, requests_of
from servers import Server, admit, forks, outcomes

GOAL = 2.0
POOL_TOKENS = 4096
# One of eight ranks of Llama 3 8B has 32 layers and one head of 128, which is 16 KiB a token.
MODELS = {size: Model(layers=32, heads=1, head_size=128, page_size=size, pages=POOL_TOKENS // size) for size in (1, 64)}
TOKENS = (64, 2048)
UCX_TRANSPORTS = {"shm": "sm,self,tcp", "tcp": "tcp,self"}
NIXL_PARAMETERS = {"NIXL, default": {}, "NIXL, tuned": {"num_threads": "0", "ucx_error_handling_mode": "none"}}

# A prefill and a decode for each contestant, pinned or not.
Pairs: TypeAlias = dict[tuple[str, bool], list[Any]]


def settings_on(lane: str) -> dict[str, dict[str, str]]:
    settings = {"Weft": {"backend": "weft", "WEFT_TRANSPORTS": lane}}
    for name, parameters in NIXL_PARAMETERS.items():
        settings[name] = {"backend": "nixl", "UCX_TLS": UCX_TRANSPORTS[lane]}
        settings[name]["SGLANG_DISAGGREGATION_NIXL_BACKEND_PARAMS"] = json.dumps(parameters)
    return settings


def start_stopped_pair(model: Any, settings: dict[str, str], is_pinned: bool, stack: contextlib.ExitStack) -> list[Any]:
    """NIXL's threads poll, so a pair runs only in its turn."""
    pair, cores = [], sorted(os.sched_getaffinity(0))
    for mode, core in [("prefill", cores[0]), ("decode", cores[-1])]:
        options = {"flags": ["--log-level", "error"], "roles": f"{__package__}.timed_roles"}
        pair.append(Server(mode, model, TEST_CORE=str(core) if is_pinned else "", **options, **settings))
        stack.callback(pair[-1].kill)
        pair[-1].signal(signal.SIGSTOP)
    return pair


def milliseconds_of(prefill: Any, decode: Any, request: Any) -> float:
    admit(prefill, decode, request)
    (started_at,), (ended_at,) = prefill.each("send_whole", request), decode.each("next_end")
    if (failures := outcomes(request, prefill, decode)) != {""} or decode.each("take", request) != [set()]:
        sys.exit(f"A request did not arrive as it was sent: {failures}")
    return float(ended_at - started_at) * 1e3


def medians_of(pairs: Pairs, model: Any, tokens: int, is_shuffled: bool, rounds: int) -> list[float]:
    """The pairs take turns with the same requests. Each turn's first is not counted, as the pair has just woken up.

    A contestant's figure is the better of its two pairs'.
    """
    times: dict[tuple[str, bool], list[float]] = {key: [] for key in pairs}
    for _ in range(rounds):
        requests = [requests_of(model, tokens // model.page_size, is_shuffled=is_shuffled)[0] for _ in range(4)]
        for key, pair in pairs.items():
            for server in pair:
                server.signal(signal.SIGCONT)
            times[key] += [milliseconds_of(pair[0], pair[1], request) for request in requests][1:]
            for server in pair:
                server.signal(signal.SIGSTOP)
    names = dict.fromkeys(name for name, _ in pairs)
    return [min(statistics.median(times[name, is_pinned]) for is_pinned in (False, True)) for name in names]


def measure(lane: str, model: Any, rounds: int) -> Iterator[float]:
    """Prints its rows, and gives their ratios."""
    with contextlib.ExitStack() as stack:
        pairs = {
            (name, is_pinned): start_stopped_pair(model, settings, is_pinned, stack)
            for name, settings in settings_on(lane).items()
            for is_pinned in (False, True)
        }
        for tokens in TOKENS:
            for is_shuffled in (False, True) if tokens > model.page_size else (False,):
                weft, *nixl = medians_of(pairs, model, tokens, is_shuffled, rounds)
                order, ratio = "shuffled" if is_shuffled else "in order", min(nixl) / weft
                figures = [f"{each:.2f}" for each in (weft, *nixl, ratio)]
                print("|", " | ".join(map(str, [lane, model.page_size, tokens, order, *figures])), "|", flush=True)
                yield ratio


def main() -> None:
    parser = argparse.ArgumentParser("./run sglang speed", description=__doc__)
    parser.add_argument("--lanes", nargs="+", choices=UCX_TRANSPORTS, default=list(UCX_TRANSPORTS))
    parser.add_argument("--page-sizes", nargs="+", type=int, choices=MODELS, default=list(MODELS))
    parser.add_argument("--rounds", type=int, choices=range(1, 100), default=3, metavar="N", help="of three requests")
    options = parser.parse_args()
    os.environ["NIXL_LOG_LEVEL"] = "ERROR"
    # NIXL's wheel crashes if it is loaded after conda-forge's PyTorch.
    forks.set_forkserver_preload(["nixl_cu12", "roles"])

    columns = ["lane", "tokens a page", "tokens", "pages", *(f"{name}, ms" for name in settings_on("shm")), "ratio"]
    print("|", " | ".join(columns), "|\n" + "|---" * len(columns) + "|")
    cases = [(lane, MODELS[size]) for lane in options.lanes for size in options.page_sizes]
    ratios = [ratio for case in cases for ratio in measure(*case, options.rounds)]
    if misses := sum(ratio < GOAL for ratio in ratios):
        sys.exit(f"In {misses} of {len(ratios)} rows Weft is not {GOAL:g} times as fast as the faster NIXL.")


if __name__ == "__main__":
    main()
