"""The benchmark beside other engines runs, with Weft alone, and notices what does not arrive intact."""

import importlib.util
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="PyTorch is not installed")

# One process does all runs, since PyTorch is slow to import.
PROGRAM = """
    import sys
    sys.path.insert(0, sys.argv[1])
    from engines import __main__ as benchmark, on_weft

    def run(rows, columns):
        sys.argv[1:] = [rows, "--short", "--seed", "1", "--only", columns]
        try:
            print("status", benchmark.main())
        except SystemExit as failure:
            print(failure)

    run("local/pages/1152/read|tcp/tensors/small|local/notes/round-trip", "blocking|inline|asyncio|weft.nixl")

    posts, receive = on_weft.Blocking.posts, on_weft.Blocking.receive_flood

    def from_a_damaged_source(engine, job):
        last = job.transfers[-1]
        engine.side.source[last.sources[-1] + last.size - 1] ^= 1
        return posts(engine, job)

    on_weft.Blocking.posts = from_a_damaged_source
    run("local/pages/4k/put", "blocking")
    on_weft.Blocking.receive_flood = lambda engine, count: receive(engine, count)[::-1]
    run("local/notes/stream", "blocking")
"""


def test_it_measures_each_interface_and_notices_a_wrong_bit_and_a_wrong_order(spawn):
    output, errors = spawn(PROGRAM, Path(__file__).resolve().parents[2] / "bench").communicate(timeout=150)
    good, _, bad = output.partition("status 0")
    rows = [line.strip("| ").split(" | ") for line in good.splitlines() if line.startswith("| ")]
    assert rows[0] == ["row", "unit", "blocking", "inline", "asyncio", "weft.nixl"], errors
    assert [row[0] for row in rows[1:]] == ["local/pages/1152/read", "local/notes/round-trip", "tcp/tensors/small/put"]
    assert all(float(cell) > 0 for row in rows[1:] for cell in row[2:])
    assert bad.count("ended with status 1") == 2 and "|" not in bad
    assert "wrong payload in pages/4k/put" in errors and "wrong payload in notes/stream" in errors
