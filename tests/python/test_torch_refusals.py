"""Tensors that are not the plain, writable bytes that they seem to be."""

import ctypes
import mmap

import numpy as np
import pytest
import weft

torch = pytest.importorskip("torch", reason="PyTorch is not installed")
pytestmark = pytest.mark.filterwarnings("ignore")  # PyTorch warns of most of them.
SIZE = 1 << 20


class Wrapper(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, *arguments, **named):
        raise NotImplementedError


def distributed():
    from torch.distributed.tensor import DeviceMesh, DTensor, Shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    try:
        return DTensor.from_local(torch.ones(4), DeviceMesh("cpu", [0]), [Shard(0)])
    finally:
        torch.distributed.destroy_process_group()


def fake():
    with torch._subclasses.FakeTensorMode():
        return torch.ones(4)


def batched():
    seen = []
    torch.vmap(lambda row: seen.append(row) or row)(torch.ones(2, 4))
    return seen[0]


ODD = {
    "DTensor.*to_local": distributed,
    "fake tensor": fake,
    "meta device.*to_empty": lambda: torch.ones(4, device="meta"),
    "meta device": lambda: torch.ones(4, device="meta").untyped_storage(),
    "sparse_coo.*to_dense": lambda: torch.eye(3).to_sparse(),
    "sparse_csr": lambda: torch.eye(3).to_sparse_csr(),
    "nested.*values": lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]),
    "nested": lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged),
    "quantised.*int_repr": lambda: torch.quantize_per_tensor(torch.ones(4), 0.1, 0, torch.qint8),
    "resolve_conj": lambda: torch.ones(4, dtype=torch.complex64).conj(),
    "resolve_neg": lambda: torch.ones(4, dtype=torch.complex64).conj().imag,
    "bits8.*uint8": lambda: torch.empty(4, dtype=torch.bits8),
    "Wrapper.*wraps": lambda: torch.Tensor._make_wrapper_subclass(Wrapper, (4,)),
    "Wrapper": lambda: torch.Tensor._make_wrapper_subclass(Wrapper, (4,), strides=(1,), storage_offset=1024),
    "lazy module": torch.nn.UninitializedParameter,
    "vmap": batched,
}


@pytest.mark.parametrize("words", ODD)
def test_an_odd_tensor_is_refused_with_its_cause(pair, words):
    tensor, context = ODD[words](), pair.here.context
    uses = [context.register, lambda odd: pair.peer.send(1, odd), lambda odd: context.page_table([odd], ())]
    for use in [*uses, lambda odd: context.page_table(odd, ())] if torch.is_tensor(tensor) else uses:
        with pytest.raises(BufferError, match=words):
            use(tensor)


def test_an_empty_tensor_is_an_empty_message_and_no_table(pair):
    pair.peer.send(1, torch.empty(0, 8))
    assert pair.there.receive(1).wait().data == b""
    with pytest.raises(weft.InvalidArgument, match="is empty"):
        pair.here.context.page_table(torch.empty(0, 8), "block")


def mapped(path):
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


READ_ONLY = {
    "from_numpy": lambda path: torch.from_numpy(np.memmap(path, np.uint8, "r")),
    "frombuffer": lambda path: torch.frombuffer(mapped(path), dtype=torch.uint8),
    "storage": lambda path: torch.frombuffer(mapped(path), dtype=torch.uint8).untyped_storage(),
    "array again": lambda path: torch.from_numpy(np.memmap(path, np.uint8, "r")).numpy(),
    "from_dlpack": lambda path: np.from_dlpack(torch.from_numpy(np.memmap(path, np.uint8, "r"))),
}


@pytest.mark.parametrize("form", READ_ONLY.values(), ids=READ_ONLY)
def test_read_only_pages_are_read_and_never_written_whatever_their_wrapper_says(connect, lane, tmp_path, form):
    (path := tmp_path / "weights").write_bytes(b"\7" * SIZE)
    pair, memory, copy = connect(transports=lane), form(path), bytearray(SIZE)
    region, remote = pair.expose(memory)
    pair.peer.read(copy, remote).wait()
    assert copy == b"\7" * SIZE and remote.access == "read" and memoryview(region).readonly
    table = pair.there.context.page_table([memory], ())
    mine, theirs = (
        pair.here.context.page_table(np.frombuffer(copy, np.uint8), ()),
        pair.here.context.import_table(table.key),
    )
    _writable, source = pair.expose(bytearray(SIZE))
    for write in (
        lambda: pair.peer.put(b"x", remote[:1], visible=True),
        lambda: pair.peer.put(mine[:], theirs[:], visible=True),
        lambda: pair.peer.fetch_add(remote[:8], 1),
        lambda: pair.peer.read(memory, source),
        lambda: pair.here.receive(1, memory),
        lambda: pair.there.receive(1, region),
        lambda: pair.there.context.register(memory, "read_write"),
    ):
        with pytest.raises(weft.AccessDenied):
            write().wait(60)


def test_one_read_only_page_in_the_middle_makes_a_region_read_only(pair):
    memory = mmap.mmap(-1, 3 * mmap.PAGESIZE)
    middle = ctypes.c_void_p(np.frombuffer(memory, np.uint8).ctypes.data + mmap.PAGESIZE)
    assert ctypes.CDLL(None).mprotect(middle, ctypes.c_size_t(mmap.PAGESIZE), mmap.PROT_READ) == 0
    region, remote = pair.expose(memory)
    assert remote.access == "read" and memoryview(region).readonly
    assert pair.here.context.import_key(region.grant().key).access == "read"
    with pytest.raises(weft.AccessDenied):
        pair.there.context.register(memory, "read_write")
