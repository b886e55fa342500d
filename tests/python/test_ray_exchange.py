"""The core of weft.ray, which needs no Ray: offering tensors, and reading them on the host or a GPU."""

import gc
import importlib
import os
import pickle
import signal
import sys
import threading
import time
import types
import weakref
from pathlib import Path

import pytest
import weft

torch = pytest.importorskip("torch", reason="PyTorch is not installed")
from ray_payloads import assert_same, every_kind, not_plain  # noqa: E402

# The package under another name, and without its `__init__`, which imports Ray.
sys.modules["weft._without_ray"] = types.ModuleType("weft._without_ray")
sys.modules["weft._without_ray"].__path__ = [str(Path(weft.__file__).parent / "ray")]
core = importlib.import_module("weft._without_ray._exchange")
LONG = 100
pytestmark = pytest.mark.filterwarnings("ignore:ComplexHalf")


@pytest.fixture
def sides(lane):
    secrets = [f"random:{digit * 64}" for digit in "12"]
    both = [core.Exchange(weft.Context(transports=f"{lane},cuda_ipc", secret=it), "127.0.0.1", it) for it in secrets]
    yield both
    for side in both:
        side.worker.close()


def move(sides, tensors, targets=None):
    sender, receiver = sides
    try:
        return receiver.fetch(pickle.loads(pickle.dumps(sender.offer("it", tensors))), targets).wait(LONG)
    finally:
        sender.withdraw("it")


def test_tensors_of_every_kind_arrive(sides):
    tensors = every_kind() + not_plain()
    assert_same(move(sides, tensors), tensors)
    for tensor in tensors:  # Alone, none takes the slower way for another's sake.
        assert_same(move(sides, [tensor]), [tensor])


def test_each_tensor_that_arrives_is_ordinary_and_has_its_own_storage(sides):
    whole = torch.arange(1 << 18)
    for tensor in move(sides, [whole, whole[:5], whole[5:]]):
        assert tensor.untyped_storage().nbytes() == tensor.nbytes and tensor._base is None
        assert torch.equal(tensor.clone(), tensor.resize_(2 * len(tensor))[: len(tensor) // 2])


def test_targets_are_filled(sides):
    tensors = [torch.arange(6.0).reshape(2, 3).T, torch.ones(0), torch.arange(1 << 16)]
    targets = [torch.nn.Parameter(torch.zeros(3, 2)), torch.ones(0), torch.zeros(1 << 16, dtype=torch.int64)]
    assert all(got is target for got, target in zip(move(sides, tensors, targets), targets, strict=True))
    assert all(map(torch.equal, targets, tensors))


@pytest.mark.parametrize(
    "keep", [lambda it: it, lambda it: it[5:], torch.Tensor.numpy, torch.Tensor.untyped_storage, torch.to_dlpack]
)
def test_memory_that_the_program_still_holds_is_not_used_again(sides, keep):
    (first,) = move(sides, [torch.ones(1 << 16)])
    address, _kept = first.data_ptr(), keep(first)
    del first
    assert move(sides, [torch.zeros(1 << 16)])[0].data_ptr() != address


def test_dropped_memory_is_used_again_unless_it_was_shared_and_then_goes(sides, monkeypatch):
    buffers = importlib.import_module("weft._without_ray._buffers")
    tensors = [torch.ones(1 << 16)]
    with monkeypatch.context() as patch:
        patch.setattr(buffers, "KEPT_SECONDS", 1e6)
        move(sides, tensors)[0].share_memory_()
        storage = weakref.ref(move(sides, tensors)[0].untyped_storage())
        assert not storage().is_shared()
        assert move(sides, tensors)[0].untyped_storage() is storage()
    monkeypatch.setattr(buffers, "KEPT_SECONDS", 0)
    while storage() is not None:
        time.sleep(0.01)


def test_threads_share_both_sides(sides):
    sender, receiver = sides

    def work(name, results):
        for step in range(20):
            tensors = [torch.full([1 << 15], name + step), torch.tensor(name)]
            got = receiver.fetch(sender.offer(f"{name}", tensors)).wait(LONG)
            sender.withdraw(f"{name}")
            results.append(all(map(torch.equal, got, tensors)))

    results = []
    threads = [threading.Thread(target=work, args=(100 * name, results)) for name in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == [True] * 80


def test_a_withdrawn_offer_lets_go_of_its_tensors_and_cannot_be_read(sides):
    sender, receiver = sides
    tensors = [torch.ones(9)]
    offer, storage = sender.offer("it", tensors), weakref.ref(tensors.pop().untyped_storage())
    assert sender.offer("it", []) is offer and storage() is not None  # As for a task that is tried again.
    sender.withdraw("it")
    assert storage() is None
    with pytest.raises(weft.StaleKey):
        receiver.fetch(offer).wait(LONG)


def test_nothing_grows_over_thousands_of_transfers():
    sides = [core.Exchange(weft.Context(), "127.0.0.1") for _ in range(2)]

    def use_after(count):
        for _ in range(count):
            move(sides, [torch.ones(1 << 15), torch.ones(1 << 10)])
        gc.collect()
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")
        return len(gc.get_objects()), resident

    (objects, resident), (later_objects, later_resident) = use_after(100), use_after(2000)
    assert later_objects < objects + 1000 and later_resident < resident + (64 << 20)


SENDER = """
    import sys
    import weft

    worker = weft.Worker()
    regions = worker.context.register_all([bytes(8)])
    print(worker.listen().address, regions.key.hex())
    sys.stdin.read()
"""


def test_a_sender_that_stops_or_dies_gives_an_error(spawn):
    sender, receiver = spawn(SENDER, WEFT_TRANSPORTS="tcp"), core.Exchange(weft.Context(), "127.0.0.1")
    address, key = sender.stdout.readline().split()
    offer = core.Offer((address, "sender"), bytes.fromhex(key), [((8,), torch.uint8)], [0])
    assert not receiver.fetch(offer).wait(LONG)[0].any()
    sender.send_signal(signal.SIGSTOP)
    os.waitpid(sender.pid, os.WUNTRACED)
    late, cancelled, lost = (receiver.fetch(offer) for _ in range(3))
    with pytest.raises(weft.TimedOut):
        late.wait(0.01)
    cancelled.cancel()
    with pytest.raises(weft.Cancelled):
        cancelled.wait(LONG)
    sender.kill()
    with pytest.raises(weft.PeerLost):
        lost.wait(LONG)
    sender.wait()
    with pytest.raises(ConnectionError):
        receiver.fetch(offer).wait(LONG)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch finds no GPU")
def test_cuda_tensors_arrive_once_their_stream_has_filled_them(sides):
    tensors = [*every_kind("cuda"), torch.arange(5)]
    assert_same(move(sides, tensors), tensors)

    late = torch.zeros(1 << 20, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        late.fill_(3)
    targets = [torch.zeros(1 << 20), torch.zeros(1 << 20, device="cuda"), torch.zeros(4, device="cuda")]
    move(sides, [late, late, torch.full([4], 3.0)], targets)
    assert all((target == 3).all() for target in targets)
