"""The forms in which PyTorch's memory is registered, and that its bytes stay whatever becomes of the tensor."""

import gc
import mmap
from pathlib import Path

import numpy as np
import pytest
import weft

torch = pytest.importorskip("torch", reason="PyTorch is not installed")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch finds no GPU")
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
COUNT = 1 << 20

CHANGES = {
    "to": lambda model: model.to(torch.bfloat16),
    "data": lambda model: setattr(model.weight, "data", torch.zeros_like(model.weight)),
    "set": lambda model: model.weight.set_(torch.zeros_like(model.weight)),
    "grow": lambda model: model.weight.resize_(2 * COUNT),
    "free storage": lambda model: model.weight.untyped_storage().resize_(0),
    "grow storage": lambda model: model.weight.untyped_storage().resize_(8 * COUNT),
    "share": lambda model: model.share_memory(),
}
with_each_change = pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)


def model_of_fives(device):
    model = torch.nn.Module()
    model.weight = torch.nn.Parameter(torch.full([COUNT], 5.0, device=device), requires_grad=False)
    return model


def take_freed_memory(device):
    """Tensors of zeros, one of which would lie in any memory of that size that has just been freed."""
    gc.collect()
    return [torch.zeros(COUNT, device=device) for _ in range(4)]


def bytes_in_use(device):
    if device == "cuda":
        return torch.cuda.memory_allocated()
    return int(Path("/proc/self/statm").read_text().split()[0]) * mmap.PAGESIZE


@on_each_device
@pytest.mark.parametrize(
    "form",
    [
        lambda cache: cache.permute(1, 0, 3, 2),
        lambda cache: cache[1, ::2].untyped_storage(),
        lambda cache: (cache.data_ptr(), cache.nbytes),
    ],
    ids=["permuted", "storage", "address"],
)
def test_a_cache_is_registered_as_it_lies_in_memory(pair, device, form):
    source = torch.arange(2 * 6 * 16 * 4, device=device).to(torch.bfloat16).reshape(2, 6, 16, 4)
    cache = torch.zeros_like(source)
    assert not cache.any()  # This also waits for the GPU, which an address cannot.
    region, remote = pair.expose(form(cache))
    assert (region.address, remote.address, len(region)) == (cache.data_ptr(), cache.data_ptr(), cache.nbytes)
    pair.peer.put(source, remote, visible=True).wait()
    assert torch.equal(cache, source)


@on_each_device
@with_each_change
def test_a_region_keeps_its_bytes_when_the_tensor_moves_on(pair, device, change):
    model = model_of_fives(device)
    ones, copy = torch.ones(COUNT, device=device), torch.zeros(COUNT, device=device)
    _region, remote = pair.expose(model.weight)
    change(model)
    others = take_freed_memory(device)
    pair.peer.read(copy, remote).wait()
    pair.peer.put(ones, remote, visible=True).wait()
    assert (copy == 5).all() and not any(other.any() for other in others)


@on_each_device
@with_each_change
def test_an_operation_keeps_its_bytes_when_the_tensor_moves_on(pair, device, change):
    model = model_of_fives(device)
    sent = pair.peer.send(1, model.weight)  # It stays under way until it is received.
    change(model)
    copy, *_others = take_freed_memory(device)
    pair.there.receive(1, copy).wait()
    sent.wait()
    assert (copy == 5).all()


@on_each_device
@pytest.mark.parametrize("size", [0, 4095])
def test_a_tensor_that_reaches_past_its_resized_storage_is_refused(pair, device, size):
    whole, context = torch.zeros(32, 32, device=device), pair.there.context
    views = whole, whole[16:], whole.T
    whole.untyped_storage().resize_(size)
    for view in views:
        for use in context.register, lambda view: pair.peer.send(1, view):
            with pytest.raises(weft.InvalidArgument, match=f"needs 4096 bytes, and its storage .* {size}"):
                use(view)


def test_shared_memory_is_not_unmapped_under_a_region(pair):
    tensor = torch.ones(COUNT, dtype=torch.uint8).share_memory_()
    region = pair.there.context.register(tensor)
    with pytest.raises(RuntimeError, match="not resizable"):
        tensor.untyped_storage().resize_(0)
    assert tensor.is_shared() and bytes(region[:2]) == b"\1\1"


def test_memory_that_a_tensor_has_borrowed_is_kept_too(pair):
    tensor = torch.from_numpy(np.full(16 * COUNT, 5, np.float32))
    region, _ = pair.expose(tensor)
    tensor.share_memory_()
    assert tensor.data_ptr() != region.address and (np.frombuffer(region, np.float32) == 5).all()
    with pair.there.context.register(tensor):
        assert tensor.is_shared()


def test_a_tensors_bytes_are_kept_through_an_array_of_it(pair):
    tensor = torch.full([16 * COUNT], 5.0)
    region, _ = pair.expose(tensor.numpy()[8:])
    tensor.share_memory_()
    assert (np.frombuffer(region, np.float32) == 5).all()


@on_each_device
@pytest.mark.parametrize("is_resized", [False, True])
def test_the_bytes_are_freed_when_both_have_let_go(device, is_resized):
    size, context = 256 << 20, weft.Context()  # So large that the host's allocator gives it back at once.
    storage = torch.empty(size, dtype=torch.uint8, device=device).untyped_storage()
    first, second = context.register(storage), context.register(storage)
    held = bytes_in_use(device)
    if is_resized:
        storage.resize_(0)
    first.release()
    assert bytes_in_use(device) > held - size // 2
    second.release()
    assert (bytes_in_use(device) < held - size // 2) == is_resized
    storage.resize_(0)
    assert bytes_in_use(device) < held - size // 2


@needs_gpu
def test_record_stream_still_protects_a_tensor_that_was_registered():
    tensor, stream = torch.zeros(COUNT, device="cuda"), torch.cuda.Stream()
    address = tensor.data_ptr()
    with weft.Context().register(tensor), torch.cuda.stream(stream):
        torch.cuda._sleep(2_000_000_000)
        tensor.record_stream(stream)
    del tensor
    assert torch.empty(COUNT, device="cuda").data_ptr() != address
    stream.synchronize()
