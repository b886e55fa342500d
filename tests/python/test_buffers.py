"""What goes in as a buffer, that nothing is copied, and how long it is kept."""

import array
import ctypes
import gc
import mmap
import threading
import weakref

import numpy as np
import pytest
import weft

LARGE = 4 << 20  # Goes by rendezvous, and so stays in flight until it is received.


class OnlyDlpack:
    def __init__(self, source):
        self.__dlpack__, self.__dlpack_device__ = source.__dlpack__, source.__dlpack_device__


class OldDlpack:
    def __init__(self, source):
        self.__dlpack__ = lambda stream: source.__dlpack__()
        self.__dlpack_device__ = source.__dlpack_device__


class CudaArray:
    """The interface also describes pinned and managed memory, which the host can reach."""

    def __init__(self, source, **changes):
        self.source, self.__cuda_array_interface__ = source, source.__array_interface__ | changes


def read_only(source):
    source.flags.writeable = False
    return source


@pytest.mark.parametrize(
    "wrap",
    [
        bytes,
        bytearray,
        memoryview,
        lambda data: array.array("d", data.tobytes()),
        lambda data: data.view(np.float16).reshape(2, 1, -1),
        lambda data: data.view("datetime64[s]"),
        lambda data: data.view([("FOO", "i4"), ("bar", "f4")]),
        read_only,
        OnlyDlpack,
        OldDlpack,
        CudaArray,
        lambda data: OnlyDlpack(read_only(data)),
    ],
)
def test_any_contiguous_buffer_is_sent(pair, wrap):
    data = np.arange(64, dtype=np.uint8)
    pair.peer.send(1, wrap(data))
    assert pair.there.receive(1).wait().data == data.tobytes()


@pytest.mark.parametrize("wrap", [np.asarray, memoryview, OnlyDlpack])
def test_nothing_is_copied(pair, wrap):
    source, target = np.zeros(LARGE, np.uint8), np.zeros(LARGE + 8, np.uint8)
    sent = pair.peer.send(1, wrap(source))
    source[:] = 7  # After the call: a copy would not see it.
    assert pair.there.receive(1, wrap(target[8:])).wait().size == LARGE
    sent.wait()
    assert (target[8:] == 7).all() and not target[:8].any()


@pytest.mark.parametrize(
    ("buffer", "error", "words"),
    [
        (np.zeros(8)[::2], weft.InvalidArgument, "not contiguous"),
        (np.broadcast_to(np.zeros(4), (4, 4)), weft.InvalidArgument, "not contiguous"),
        (np.lib.stride_tricks.as_strided(np.zeros(9), (3, 3), (16, 16)), weft.InvalidArgument, "not contiguous"),
        (CudaArray(np.zeros(8)[::2]), weft.InvalidArgument, "not contiguous"),
        (CudaArray(np.array([None, 1])), TypeError, "not plain bytes"),
        (CudaArray(np.zeros(8), shape=(1 << 62, 4)), weft.InvalidArgument, "more bytes than memory"),
        (CudaArray(np.zeros(8), strides=(8, 8)), TypeError, "malformed"),
        (OnlyDlpack(np.zeros((4, 4))[:, :2]), weft.InvalidArgument, "not contiguous"),
        (memoryview(bytearray(8))[::-1], weft.InvalidArgument, "not contiguous"),
        (np.array([None, 1]), weft.InvalidArgument, "Python objects"),
        (np.zeros(1, [("name", "O"), ("time", "M8[s]")]), weft.InvalidArgument, "Python objects"),
        ("text", TypeError, "Encode it"),
        ([1, 2], TypeError, "list has not"),
    ],
)
def test_other_things_are_refused(pair, buffer, error, words):
    for use in (pair.peer.send, pair.here.receive, lambda _, memory: pair.here.context.register(memory)):
        with pytest.raises(error, match=words):
            use(1, buffer)


@pytest.mark.parametrize("buffer", [b"constant", read_only(np.ones(8, "u1")), OnlyDlpack(read_only(np.ones(8, "u1")))])
def test_read_only_memory_is_never_written(pair, buffer):
    region, remote = pair.expose(buffer)
    assert remote.access == "read" and memoryview(region).readonly
    for write in (
        lambda: pair.here.receive(1, buffer),
        lambda: pair.there.receive(1, region),
        lambda: pair.peer.read(buffer, remote),
        lambda: pair.peer.put(bytes(8), remote),
        lambda: pair.there.context.register(buffer, "read_write"),
    ):
        with pytest.raises(weft.AccessDenied):
            write()
    copy = bytearray(8)
    pair.peer.read(copy, remote).wait()
    assert copy == bytes(region) != bytes(8)


@pytest.mark.parametrize("wrap", [np.asarray, OnlyDlpack, CudaArray])
def test_a_dense_array_with_permuted_axes_is_registered_as_it_lies(pair, wrap):
    memory = np.arange(24, dtype=np.int16)
    permuted = wrap(memory.reshape(2, 1, 3, 4).transpose(2, 0, 3, 1))
    region, remote = pair.expose(permuted)
    assert bytes(region) == memory.tobytes() and region.address == remote.address == memory.ctypes.data
    with pytest.raises(weft.InvalidArgument, match="not contiguous in C order"):
        pair.peer.send(1, permuted)


def test_an_address_and_a_length_are_registered(pair):
    memory = np.zeros(64, np.uint8)
    region, remote = pair.expose((np.uint64(memory.ctypes.data + 8), 16))
    pair.peer.put(b"data", remote[4:8], visible=True).wait()
    assert len(region) == 16 and region[4:].address == remote[4:].address == memory.ctypes.data + 12
    assert memory[12:16].tobytes() == b"data"


def test_an_address_gets_the_rights_of_its_pages(pair):
    page, context = mmap.PAGESIZE, pair.there.context
    memory = np.frombuffer(mmap.mmap(-1, 3 * page), np.uint8)
    start = memory.ctypes.data
    for number, rights in (1, mmap.PROT_READ), (2, 0):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(start + number * page), ctypes.c_size_t(page), rights) == 0
    assert [pair.expose((start, length))[1].access for length in (page, page + 1)] == ["read_write", "read"]
    for unusable in (start, 2 * page + 1), (0, 8), (start, 2**64 - 1):
        with pytest.raises(weft.InvalidArgument, match="not all memory of this process"):
            context.register(unusable)
    for malformed in (start,), (start, -1), (start, 8.5), (start, 8, 0):
        with pytest.raises(TypeError, match="address, length"):
            context.register(malformed)


@pytest.mark.parametrize("view", [lambda it: it, lambda it: it[8:].view(np.int64), memoryview])
def test_a_numpy_array_cannot_be_resized_under_a_region(view):
    memory = np.zeros(64, np.uint8)
    with weft.Context().register(view(memory)), pytest.raises(ValueError, match="cannot resize"):
        memory.resize(LARGE, refcheck=False)
    memory.resize(LARGE, refcheck=False)


def test_a_mapping_cannot_be_closed_under_an_array_that_is_in_use(pair):
    mapping = mmap.mmap(-1, LARGE)
    memory = np.ndarray(LARGE, np.uint8, mapping)  # As np.memmap does it, which holds no view.
    sent = pair.peer.send(1, memory[8:])
    with pytest.raises(BufferError):
        mapping.close()
    pair.there.receive(1).wait()
    sent.wait()
    mapping.close()
    with pytest.raises(ValueError, match="closed"):
        pair.peer.send(1, memory)


def test_empty_buffers(pair):
    pair.peer.send(1, np.zeros((0, 3)))
    assert pair.there.receive(1, bytearray()).wait().size == 0


@pytest.mark.parametrize("wrap", [np.asarray, OnlyDlpack])
def test_a_dropped_send_keeps_its_buffer_until_it_ends(pair, wrap):
    source, freed = np.full(LARGE, 5, np.uint8), threading.Event()
    weakref.finalize(source, freed.set)
    pair.peer.send(1, wrap(source))
    del source
    gc.collect()
    assert not freed.is_set()
    assert pair.there.receive(1).wait().data == b"\5" * LARGE
    assert freed.wait(60)


def test_a_dropped_receive_still_fills_its_buffer_which_cannot_move_meanwhile(pair):
    target = bytearray(4)
    pair.there.receive(1, target)
    with pytest.raises(BufferError):
        target.extend(bytes(LARGE))
    pair.peer.send(1, b"data", sync=True).wait()
    assert target == b"data"


def test_a_finished_future_lets_go_of_its_buffer(pair):
    source = bytearray(b"data")
    sent = pair.peer.send(1, source)
    sent.wait()
    source.clear()  # Raises while anything still borrows it.


def test_a_region_holds_its_memory_until_it_is_released(pair):
    memory = mmap.mmap(-1, 4096)
    region, remote = pair.expose(memory)
    with region:
        with pytest.raises(BufferError):
            memory.close()
        pair.peer.put(b"data", remote[4:8], visible=True).wait()
        assert memory[:8] == b"\0\0\0\0data"
    memory.close()
    with pytest.raises(weft.StaleKey):
        pair.peer.put(b"late", remote[:4], visible=True).wait()
    with pytest.raises(weft.InvalidArgument, match="released"):
        pair.back.send(1, region)


def test_a_view_of_a_region_outlives_it():
    region = weft.Context().allocate(4096)
    view = np.frombuffer(region[8:16], np.uint8)
    view[:] = 3
    assert bytes(region[7:10]) == b"\0\3\3"
    region.release()
    del region
    assert (view == 3).all()
