"""Times each prompt's transfer on Weft and on NIXL, in turns, and holds Weft to half of NIXL's time."""

import signal
import statistics

from .pair import Answer, Pair
from .prompts import PROMPTS
from .verdict import Failure, show

GOAL = 0.5


def _transfer(pair: Pair, prompt: str, expected: Answer) -> dict[str, float]:
    """The other pairs are stopped meanwhile, since NIXL's threads poll even when idle."""
    pair.send_signal(signal.SIGCONT)
    pair.decode.probe("take_transfers")
    answer = pair.answer(prompt, 1)
    transfers: list[dict[str, float]] = pair.decode.probe("take_transfers")
    if answer.tokens != expected.tokens[:1] or len(transfers) != 1:
        raise Failure(f"{pair.name} answered {answer} after {len(transfers)} transfers. See {pair.decode.log}")
    pair.prefill.wait_until_blocks_are_free()
    pair.send_signal(signal.SIGSTOP)
    return transfers[0]


def compare(weft: Pair, nixls: list[Pair], expected: dict[str, Answer], repeats: int) -> None:
    """The goal is against the best that vLLM's options can make of NIXL. One that needs a patch is only shown."""
    pairs, shares = [weft, *nixls], []
    for pair in pairs:
        pair.send_signal(signal.SIGSTOP)
    print(f"  A request's transfer in ms: the median of {repeats}, [the range], and Weft's time as a share of NIXL's")
    print(f"  {'tokens':>6} {'MB':>5}", *(f"{pair.name:>27}" for pair in pairs))
    for prompt in PROMPTS:
        # The first round connects, and fills prefill's cache.
        rounds = [[_transfer(pair, prompt, expected[prompt]) for pair in pairs] for _ in range(repeats + 1)][1:]
        if len({transfer["bytes"] for transfers in rounds for transfer in transfers}) != 1:
            raise Failure(f"the pairs did not move as many bytes: {rounds}")
        times = [[transfer["seconds"] * 1e3 for transfer in column] for column in zip(*rounds, strict=True)]
        cells = [f"{statistics.median(ms):.2f} [{min(ms):.1f}, {max(ms):.1f}]" for ms in times]
        for column, nixl in enumerate(nixls, start=1):
            share = statistics.median(times[0]) / statistics.median(times[column])
            cells[column] += f" {share:4.0%}"
            if not nixl.needs_patch:
                shares.append(share)
        size = f"{expected[prompt].prompt_tokens:>6} {rounds[0][0]['bytes'] / 1e6:>5.1f}"
        print(f"  {size}", *(f"{cell:>27}" for cell in cells), flush=True)
    if shares:
        claim = "each request's transfer takes at most half as long as with NIXL in an unpatched vLLM"
        show(claim, max(shares) <= GOAL, f"One takes {max(shares):.0%}.")
