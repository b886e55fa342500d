"""PyTorch's tensors, in host memory and on a GPU."""

import gc
import re
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import weft

torch = pytest.importorskip("torch", reason="PyTorch is not installed")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch finds no GPU")
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
A_WHILE = 200_000_000  # GPU cycles: about 0.1 s.


@on_each_device
@pytest.mark.parametrize("kind", ["bfloat16", "float8_e4m3fn", "float32", "int64", "bool"])
@pytest.mark.parametrize("count", [16, 1 << 20])
def test_tensors_are_sent_and_received_in_place(pair, device, kind, count):
    source = (torch.rand(2, count, device=device) * 3).to(getattr(torch, kind))
    target = torch.zeros(2, count, device=device).to(source.dtype)
    sent = pair.peer.send(1, source[1])
    pair.there.receive(1, target[0]).wait()
    sent.wait()
    source, target = source.view(torch.uint8), target.view(torch.uint8)
    assert torch.equal(target[0], source[1]) and not target[1].any()


@on_each_device
def test_a_parameter_is_taken_and_views_that_are_not_their_bytes_are_refused(pair, device):
    pair.peer.send(1, torch.nn.Parameter(torch.ones(1, device=device)))
    assert pair.there.receive(1).wait().data == b"\0\0\x80\x3f"
    with pytest.raises(weft.InvalidArgument, match="not contiguous"):
        pair.peer.send(1, torch.zeros(4, 4, device=device).T)
    with pytest.raises(BufferError, match="lazy view"):
        pair.peer.send(1, torch.zeros(4, dtype=torch.complex64, device=device).conj())


@on_each_device
def test_a_dropped_tensor_stays_until_it_is_sent(pair, device):
    source, freed = torch.full([1 << 20], 5.0, device=device), threading.Event()
    weakref.finalize(source.untyped_storage(), freed.set)
    pair.peer.send(1, source)
    del source
    gc.collect()
    target = torch.zeros(1 << 20, device=device)  # The allocator would give it the same memory.
    assert not freed.is_set()
    pair.there.receive(1, target).wait()
    assert (target == 5).all() and freed.wait(60)


@on_each_device
@pytest.mark.parametrize("index_kind", ["int32", "int64"])
def test_pages_of_another_process_are_read(spawn, device, index_kind):
    prefill = spawn(f"""
        import torch, weft
        worker = weft.Worker()
        pages = torch.arange(256, device="{device}").to(torch.bfloat16)[:, None].repeat(1, 16 << 10)
        cache, listener = worker.context.register(pages), worker.listen()
        print(listener.address, cache.key.hex())
        print(worker.next_note().wait().id)
        input()
        """)
    cache = torch.zeros(128, 16 << 10, dtype=torch.bfloat16, device=device)
    wanted = torch.randperm(256, device=device)[:128].to(getattr(torch, index_kind))
    address, key = prefill.stdout.readline().split()
    with weft.Worker() as worker:
        peer = worker.connect(address).wait()
        mine = weft.PageTable(worker.context.register(cache), 32 << 10)
        theirs = weft.RemotePageTable(worker.context.import_key(key), 32 << 10)
        peer.read(mine[torch.arange(128)], theirs[wanted], note=42).wait()
        assert prefill.stdout.readline() == "42\n"
        assert (cache == wanted[:, None]).all()
        assert any("cuda_ipc" in used.route for used in peer.metrics().protocols) == (device == "cuda")


@needs_gpu
def test_pinned_memory_is_host_memory(pair):
    target = torch.zeros(1 << 20).pin_memory()
    pair.peer.send(1, torch.ones(1 << 20, device="cuda"))
    pair.there.receive(1, target).wait()
    assert (target == 1).all()


@needs_gpu
@pytest.mark.parametrize("own_stream", [False, True])
def test_a_tensor_is_used_after_its_streams_work_on_any_thread(pair, own_stream):
    source, target = torch.zeros(2, 1 << 20, device="cuda")
    torch.cuda.synchronize()
    stream = torch.cuda.Stream() if own_stream else torch.cuda.default_stream()

    def post():
        with torch.cuda.stream(stream):
            return pair.peer.send(1, source), pair.there.receive(1, target)

    with torch.cuda.stream(stream), ThreadPoolExecutor(1) as fresh_thread:
        torch.cuda._sleep(A_WHILE)
        source.fill_(3)
        target.fill_(9)
        weft.wait_all(fresh_thread.submit(post).result())
    torch.cuda.synchronize()
    assert (target == 3).all()


@needs_gpu
def test_pages_go_after_a_stream_and_a_flush_waits_for_them(pair):
    source, target = torch.zeros(2, 64, 8192, device="cuda")
    _region, remote = pair.expose(target)
    mine, theirs = weft.PageTable(pair.here.context.register(source), 32 << 10), weft.RemotePageTable(remote, 32 << 10)
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda._sleep(A_WHILE)
        source.fill_(3)
    pair.peer.put(mine[:], theirs[::-1], after=stream)
    pair.peer.flush().wait()
    assert stream.query() and (target == 3).all()


@needs_gpu
def test_the_sample_hands_a_cache_over_on_the_gpu(run):
    sample = Path(__file__).resolve().parents[2] / "apps/python/samples/kv_handover.py"
    assert "4096 pages of 32 KiB, GPU memory: verified" in run(sample, "--gpu")


@needs_gpu
def test_the_manuals_examples_run_with_those_for_a_gpu(run):
    manual = (Path(__file__).resolve().parents[2] / "docs/python.md").read_text()
    assert "# On a GPU" in manual
    run("\n".join(re.findall(r"```python\n(.*?)```", manual, re.S)))
