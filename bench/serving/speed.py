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
    pairs, ratios = [weft, *nixls], []
    for pair in pairs:
        pair.send_signal(signal.SIGSTOP)
    print(f"  ms for a request's transfer: the median of {repeats}, and the range")
    print(f"  {'tokens':>6} {'MB':>6}", *(f"{pair.name:>24}" for pair in pairs), " of NIXL's best")
    for prompt in PROMPTS:
        # The first round connects, and fills prefill's cache.
        rounds = [[_transfer(pair, prompt, expected[prompt]) for pair in pairs] for _ in range(repeats + 1)][1:]
        if len({transfer["bytes"] for transfers in rounds for transfer in transfers}) != 1:
            raise Failure(f"the pairs did not move as many bytes: {rounds}")
        times = [[transfer["seconds"] * 1e3 for transfer in column] for column in zip(*rounds, strict=True)]
        medians = [statistics.median(ms) for ms in times]
        ratios.append(medians[0] / min(medians[1:]))
        cells = (f"{statistics.median(ms):.2f} ({min(ms):.1f} to {max(ms):.1f})" for ms in times)
        size = f"{expected[prompt].prompt_tokens:>6} {rounds[0][0]['bytes'] / 1e6:>6.1f}"
        print(f"  {size}", *(f"{cell:>24}" for cell in cells), f"{ratios[-1]:>15.0%}", flush=True)
    claim = "each request's transfer takes at most half as long as with NIXL"
    show(claim, max(ratios) <= GOAL, f"One takes {max(ratios):.0%}.")
