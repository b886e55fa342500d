"""On a real GPU: graph captures beside Weft's calls, and the arrays of CuPy and JAX."""

import contextlib
import os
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
