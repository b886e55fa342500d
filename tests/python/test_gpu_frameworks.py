"""On a real GPU: graph captures beside Weft's calls, and the arrays of CuPy and JAX."""

import contextlib
import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import weft

torch = pytest.importorskip("torch", reason="PyTorch is not installed")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch finds no GPU")
A_WHILE = 200_000_000  # GPU cycles: about 0.1 s.
COUNT = 1 << 18


def in_fresh_thread(function, *arguments):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *arguments).result()


@contextlib.contextmanager
def capturing(before=lambda: None):
    """A capture in global mode, which must survive the block. `before` may leave work in the default stream."""
    graph, count = torch.cuda.CUDAGraph(), torch.zeros(1, device="cuda")
    count += 1  # This loads the kernel.
    torch.cuda.synchronize()
    before()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        try:
            count += 1
            yield
            count += 1
        finally:
            graph.capture_end()
    torch.cuda.synchronize()
    graph.replay()
    assert count.item() == 3


def test_the_program_for_any_driver_passes_on_this_one(run):
    assert run(Path(__file__).with_name("on_cuda_driver.py")) == "passed\n"


def test_the_manuals_examples_run(run):
    page = Path(__file__).resolve().parents[2] / "docs/python.md"
    run("\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.S)))


def test_a_capture_survives_another_threads_transfers_which_still_follow_their_stream(pair):
    source, target, copy = torch.zeros(3, COUNT, device="cuda")
    indices = torch.arange(4, device="cuda")

    def fill_slowly():
        torch.cuda._sleep(A_WHILE)
        source.fill_(3)

    def transfer():
        pair.peer.put(source, remote, visible=True).wait()
        region = pair.here.context.register(copy)
        pages, theirs = weft.PageTable(region, COUNT), weft.RemotePageTable(remote, COUNT)
        pair.peer.read(pages[indices], theirs[indices], after=torch.cuda.current_stream()).wait()

    _region, remote = pair.expose(target)
    with capturing(before=fill_slowly):
        in_fresh_thread(transfer)
    assert (target == 3).all() and (copy == 3).all()


def test_a_capture_survives_its_own_threads_transfers(pair):
    source, target = torch.full([COUNT], 3.0, device="cuda"), torch.zeros(COUNT, device="cuda")
    region, (_exposed, remote) = pair.here.context.register(source), pair.expose(target)
    with capturing():
        pair.peer.put(region, remote, visible=True).wait()
        pair.peer.put(source, remote, after=torch.cuda.default_stream()).wait()
        with pytest.raises(weft.InvalidArgument, match="being captured"):
            pair.peer.put(source, remote)
    assert (target == 3).all()


def late_read(pair, into, value):
    """The future of a read's end, and a function that makes the read."""
    _region, remote = pair.expose(torch.full([COUNT], value, device="cuda"))
    mine, go = pair.here.context.register(into), pair.here.context.allocate(8)
    counter = pair.there.context.import_key(go.key)
    arrived = pair.here.wait_counter(go, 1)
    return arrived, lambda: (_region, pair.peer.read(mine, remote).wait(), pair.back.fetch_add(counter, 1).wait())


def fill_many_streams(_tensor):
    for stream in [torch.cuda.Stream() for _ in range(32)]:
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            torch.cuda._sleep(1)


BEHIND_A_HOLD = {
    "many streams": fill_many_streams,
    "a copy to the host": lambda tensor: tensor.cpu(),
    "a free": lambda _: torch.cuda.empty_cache(),
    "a first launch": lambda tensor: tensor.to(torch.float64).erfinv().lgamma(),
    "a full queue": lambda _: [torch.cuda._sleep(1) for _ in range(3000)],
}


@pytest.mark.parametrize("behind", BEHIND_A_HOLD)
@pytest.mark.parametrize("lanes", ["shm,cuda_ipc", "tcp"])
def test_a_transfer_gets_past_what_is_stuck_behind_the_stream_that_waits_for_it(connect, lanes, behind):
    pair, target, stream = connect(transports=lanes), torch.zeros(COUNT, device="cuda"), torch.cuda.current_stream()
    mine, (_region, remote) = pair.here.context.register(target), pair.expose(torch.full([COUNT], 3.0, device="cuda"))
    target.clone(), torch.cuda._sleep(1), torch.empty(64 << 20, device="cuda")  # Loads these, and leaves some to free.
    weft.OwnContext(0).close()  # The first one takes longer than the sleep.
    torch.cuda._sleep(A_WHILE)
    read = pair.peer.read(mine, remote, after=stream).hold_up(stream)
    seen = target.clone()
    BEHIND_A_HOLD[behind](target)
    read.wait()
    assert (seen == 3).all()


def test_a_graph_is_captured_and_replayed_beside_streams_that_wait(pair):
    target, other = torch.zeros(COUNT, device="cuda"), torch.cuda.Stream()
    (arrived, start), (again, start_again) = late_read(pair, target, 3.0), late_read(pair, target, 4.0)
    with capturing():
        arrived.hold_up(other)
        in_fresh_thread(arrived.hold_up, torch.cuda.Stream())
        with pytest.raises(weft.InvalidArgument, match="being captured"):
            arrived.hold_up(torch.cuda.current_stream())
        in_fresh_thread(start)
    graph = torch.cuda.CUDAGraph()
    target * 2
    with torch.cuda.graph(graph):
        doubled = target * 2
    again.hold_up(torch.cuda.current_stream())
    graph.replay()
    start_again()
    assert (doubled == 8).all() and arrived.wait() == again.wait() == 1


def test_a_cupy_array_follows_its_current_stream_and_harms_no_capture(pair):
    cupy = pytest.importorskip("cupy", reason="CuPy is not installed")
    source, target = cupy.zeros(COUNT, cupy.float32), torch.zeros(COUNT, device="cuda")
    source.fill(1)  # This compiles the kernel.
    _region, remote = pair.expose(target)
    torch.cuda.synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
            torch.cuda._sleep(A_WHILE)
        source.fill(3)
        pair.peer.put(source, remote, visible=True).wait()
        assert (target == 3).all()
        stream.begin_capture()
        source.fill(4)
        with pytest.raises(weft.InvalidArgument, match="being captured"):
            pair.peer.put(source, remote)
        stream.end_capture().launch(stream)
        stream.synchronize()
    with capturing():
        in_fresh_thread(lambda: pair.peer.put(source, remote, visible=True).wait())
    assert (target == 4).all()


def test_a_jax_array_is_put_from_a_thread_that_has_made_no_cuda_call(pair):
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax", reason="JAX is not installed")
    if jax.default_backend() != "gpu":
        pytest.skip("JAX finds no GPU")
    target = torch.zeros(COUNT, device="cuda")
    _region, remote = pair.expose(target)
    source = jax.numpy.ones(COUNT, "float32") * 3
    in_fresh_thread(lambda: pair.peer.put(source, remote, visible=True).wait())
    assert (target == 3).all()
