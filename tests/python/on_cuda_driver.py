"""A program that tries GPU arrays and streams on whichever libcuda.so.1 it finds, with no framework between."""

import atexit
import contextlib
import ctypes
import queue
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_int32, c_int64, c_size_t, c_uint8, c_uint16, c_uint64, c_void_p

import pytest

# It runs after Weft's own handler, and would hang if that left the stream waiting.
atexit.register(lambda: cuda("cuStreamSynchronize", consumer))

import weft  # noqa: E402

libc, driver = ctypes.CDLL(None), ctypes.CDLL("libcuda.so.1")
ctypes.pythonapi.PyCapsule_New.restype = ctypes.py_object
CAPSULE_NAME = b"dltensor"
SIZE = 1 << 20


def cuda(name, *arguments):
    function = getattr(driver, f"{name}_v2", None) or getattr(driver, name)
    assert function(*arguments) == 0, name


class DLManagedTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device", c_int32 * 2),
        ("dimensions", c_int32),
        ("kind", c_uint8 * 2),
        ("lanes", c_uint16),
        ("shape", ctypes.POINTER(c_int64)),
        ("unused", c_uint64 * 4),
    )


class GpuArray:
    def __init__(self, gpu=0):
        self.gpu = gpu
        self.data = c_void_p()
        cuda("cuMemAlloc", byref(self.data), c_size_t(SIZE))
        self.tensor = DLManagedTensor(self.data, (2, gpu), 1, (1, 8), 1, ctypes.pointer(c_int64(SIZE)))
        self.fill(0, None)
        cuda("cuStreamSynchronize", None)

    def __dlpack_device__(self):
        return 2, self.gpu

    def __dlpack__(self, stream):
        assert stream == 1  # The default stream.
        return ctypes.pythonapi.PyCapsule_New(byref(self.tensor), CAPSULE_NAME, None)

    def fill(self, value, stream):
        cuda("cuMemsetD8Async", self.data, value, c_size_t(SIZE), stream)

    def values(self):
        copy = ctypes.create_string_buffer(SIZE)
        cuda("cuMemcpy", copy, self.data, c_size_t(SIZE))
        return set(copy.raw)


class OnlyInterface:
    def __init__(self, array, stream):
        description = {"shape": (SIZE // 2,), "typestr": "<f2", "data": (array.data.value, False), "version": 3}
        self.__cuda_array_interface__ = description | {"stream": stream.value}


def in_fresh_thread(function, *arguments, **named):
    """Such a thread has no CUDA context."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *arguments, **named).result()


@contextlib.contextmanager
def capturing(*, is_blocking):
    """A capture in global mode, which must survive the block."""
    captured = c_void_p()
    cuda("cuStreamCreate", byref(captured), 0 if is_blocking else 1)
    cuda("cuStreamBeginCapture", captured, 0)
    yield captured
    cuda("cuStreamEndCapture", captured, byref(c_void_p()))


def new_stream():
    made = c_void_p()
    cuda("cuStreamCreate", byref(made), 1)
    return made


def stall(stream):
    """Until the function that this returns is called."""
    semaphore = ctypes.create_string_buffer(64)
    libc.sem_init(semaphore, 0, 0)
    cuda("cuLaunchHostFunc", stream, libc.sem_wait, semaphore)
    return lambda: libc.sem_post(semaphore)


context, stream = c_void_p(), c_void_p()
cuda("cuInit", 0)
cuda("cuDevicePrimaryCtxRetain", byref(context), 0)
cuda("cuCtxSetCurrent", context)
cuda("cuStreamCreate", byref(stream), 1)
here, there = weft.Worker(), weft.Worker()
listener = there.listen()
peer, back = here.connect(listener.address).wait(), listener.accept().wait()

# A list may mix kinds of memory, and one transfer takes one kind on each side.
sources, targets = [GpuArray(), GpuArray(), b"\3" * SIZE], [GpuArray(), GpuArray(), GpuArray()]
sources[0].fill(1, None)
sources[1].fill(2, None)
with there.context.register_all(sources, "read") as offered, here.context.register_all(targets, "none") as mine:
    theirs = here.context.import_all(offered.key)
    for rows in [(0, 0, SIZE), (1, 0, SIZE)], [(2, 0, SIZE)]:
        peer.read(mine.pages(rows), theirs.pages(rows)).wait()
    with pytest.raises(weft.MixedMemory):
        offered.pages()
assert [target.values() for target in targets] == [{1}, {2}, {3}]
source, target = GpuArray(), GpuArray()
region, exposed = here.context.register(source), there.context.register(target)
remote = here.context.import_key(exposed.key)
mine, theirs = weft.PageTable(region, 32 << 10), weft.RemotePageTable(remote, 32 << 10)
with pytest.raises(BufferError):
    memoryview(region)
with pytest.raises(weft.InvalidArgument, match="host memory"):
    mine[source]

# An array waits for the default stream by itself, and a later message does not overtake it.
go_on = stall(None)
source.fill(1, None)
futures = [peer.send(1, source), peer.send(1, b"second"), there.receive(1, target), there.receive(1)]
assert not futures[1].done(within=0.1)
go_on()
assert weft.wait_all(futures)[3].data == b"second" and target.values() == {1}

# Pages wait for the stream that is named, and their notes and a flush keep their order. One of them is cancelled.
go_on = stall(stream)
source.fill(2, stream)
puts = [peer.put(mine[:], theirs[::-1], note=number, after=stream.value) for number in range(20)]
puts.pop(0).cancel()
idle, flushed = here.after(stream.value), peer.flush()
assert not flushed.done(within=0.1) and not idle.done() and there.notes() == []
go_on()
weft.wait_all([*puts, idle, flushed])
assert [note.id for note in there.notes()] == list(range(1, 20)) and target.values() == {2}

# What waits behind a stuck stream can be cancelled and timed out, and then never starts.
go_on = stall(stream)
head, receiving = peer.send(2, b"head", after=stream.value), there.receive(2, bytearray(4), after=stream.value)
cancelled, late, patient = (peer.send(2, word) for word in (b"cancelled", b"late", b"patient"))
patient.timeout(600)
cancelled.cancel()
assert cancelled.done(within=60) and isinstance(cancelled.error(), weft.Cancelled)
for future in late, there.receive(2), peer.flush():
    with pytest.raises(weft.TimedOut, match="had not started"):
        future.wait(0.01)
go_on()
assert weft.wait_all([head, receiving, patient, there.receive(2)])[3].data == b"patient"

# A note on no bytes does not vouch for a put that has timed out before its start, until the program has seen that.
for seen in "put", "note":
    go_on = stall(stream)
    head, put = peer.send(2, b"", after=stream.value), peer.put(region, remote).timeout(0.01)
    early = peer.put(b"", remote[:0], note="early")
    assert put.done(within=60)
    go_on()
    weft.wait_all([head, there.receive(2)])
    refused = peer.put(b"", remote[:0], note="refused")
    assert refused.done(within=60) and early.done(within=60)
    assert isinstance((put if seen == "put" else refused).error(), weft.TimedOut)
    peer.put(b"", remote[:0], note="aborted", visible=True).wait()
    assert [note.text for note in there.notes()] == ["aborted"]

# An address on a GPU is registered, and so is an array that has only the CUDA array interface, whose stream counts.
by_address, by_interface = there.context.register((target.data.value, SIZE)), OnlyInterface(source, stream)
assert by_address.address == remote.address and here.context.register(by_interface).address == source.data.value
with pytest.raises(BufferError):
    memoryview(by_address)
go_on = stall(stream)
source.fill(3, stream)
put = peer.put(by_interface, here.context.import_key(by_address.key), visible=True)
assert not put.done(within=0.05)
go_on()
assert put.timing().seconds >= 0.05 and target.values() == {3}

# An array waits for the default stream of its own GPU, whichever context the calling thread has, if any.
count = c_int32()
cuda("cuDeviceGetCount", byref(count))
for gpu in range(min(count.value, 2)):
    own_context = c_void_p()
    cuda("cuDevicePrimaryCtxRetain", byref(own_context), gpu)
    cuda("cuCtxSetCurrent", own_context)
    array = GpuArray(gpu)
    in_fresh_thread(here.context.register, array)
    go_on = stall(None)
    array.fill(4 + gpu, None)
    cuda("cuCtxSetCurrent", context)
    futures = [in_fresh_thread(back.send, 9, array), peer.put(array, remote, visible=True)]
    received = here.receive(9)
    assert not futures[1].done(within=0.05) and not received.done()
    go_on()
    weft.wait_all(futures)
    assert set(received.wait().data) == target.values() == {4 + gpu}

# A capture survives puts from any thread, whether their stream is busy or idle. Its own stream is refused.
go_on = stall(None)
source.fill(6, None)
with capturing(is_blocking=False) as captured:
    puts = [peer.put(source, remote), in_fresh_thread(peer.put, source, remote)]
    go_on()
    weft.wait_all(puts)
    in_fresh_thread(peer.put, source, remote, visible=True).wait()
    peer.put(here.context.register(source), remote, after=stream.value, visible=True).wait()
    for refused in (lambda: peer.put(OnlyInterface(source, captured), remote)), (lambda: here.after(captured.value)):
        with pytest.raises(weft.InvalidArgument, match="being captured"):
            refused()
with capturing(is_blocking=True):
    with pytest.raises(weft.InvalidArgument, match="blocking stream is being captured"):
        in_fresh_thread(peer.put, source, remote)
    peer.put(region, remote, visible=True).wait()
assert target.values() == {6}

# A stream waits for each layer that a peer puts, and the peer's stream for each source. No call waits for either.
LAYERS = 8
producer, consumer, arrived = new_stream(), new_stream(), there.context.allocate(8)
counter, copy, piece = here.context.import_key(arrived.key), GpuArray(), SIZE // LAYERS
go_on, futures = stall(producer), []
for layer in range(LAYERS):
    source.fill(10 + layer, producer)
    into = remote.slice(layer * piece, piece)
    futures += [peer.put(region[:piece], into, counter=counter, after=producer.value).hold_up(producer.value)]
for layer in range(LAYERS):
    there.wait_counter(arrived, layer + 1).hold_up(consumer.value)  # Dropping its future does not end the wait.
    places = (c_void_p(array.data.value + layer * piece) for array in (copy, target))
    cuda("cuMemcpyAsync", *places, c_size_t(piece), consumer)
assert not futures[0].done() and driver.cuStreamQuery(consumer) != 0
go_on()
cuda("cuStreamSynchronize", consumer)
weft.wait_all(futures)
assert copy.values() == set(range(10, 10 + LAYERS))

# Transfers go on while a call is blocked behind a stream that waits for them, and has the context locked.
go_on = stall(stream)
put = peer.put(region, remote, note="unblocked", after=stream.value)
noted = there.next_note().hold_up(consumer.value)
spare, is_about_to_block = ctypes.create_string_buffer(4096), threading.Event()
cuda("cuMemHostRegister", spare, c_size_t(4096), 0)


def block():
    cuda("cuCtxSetCurrent", context)
    is_about_to_block.set()
    cuda("cuMemHostUnregister", spare)


with ThreadPoolExecutor(1) as thread:
    blocked = thread.submit(block)
    is_about_to_block.wait()
    assert not put.done(within=0.02)
    go_on()
    blocked.result()
assert noted.wait().text == "unblocked"

# Any failure lets the stream go, and is known by then. That of a dropped future is a warning.
for stop, failure in (weft.Future.cancel, weft.Cancelled), (lambda it: it.timeout(0.01), weft.TimedOut):
    never = there.wait_counter(arrived, 1000).hold_up(consumer.value)
    stop(never)
    cuda("cuStreamSynchronize", consumer)
    assert isinstance(never.error(), failure)
warned = queue.SimpleQueue()
warnings.showwarning = lambda message, *_: warned.put(str(message))
for _ in range(2):
    there.wait_counter(arrived, 1000).hold_up(consumer.value, limit=0.01)
    cuda("cuStreamSynchronize", consumer)
    assert "has gone on without its operation" in warned.get(timeout=60)
assert peer.flush().done(within=60)  # It takes the failures of the futures that were dropped above.
gone = there.context.allocate(8)
stale = here.context.import_key(gone.key)
gone.release()
peer.read(region[:8], stale)
peer.flush().hold_up(consumer.value)
warning = warned.get(timeout=60)
with pytest.raises(weft.StaleKey) as reported:
    peer.flush().wait()
assert str(reported.value) in warning, warning
with pytest.raises(weft.InvalidArgument, match="above 0"):
    put.hold_up(consumer.value, limit=0)
with pytest.raises(TypeError, match="a CUDA stream is"):
    put.hold_up("the default")
with weft.Worker(inline=True) as inline, pytest.raises(weft.InvalidArgument, match="hold_up needs a threaded"):
    inline.next_note().hold_up(consumer.value)

# Other streams may be held up beside a capture, from any thread. Its own is refused.
with capturing(is_blocking=False) as captured:
    reads = [peer.read(region, remote).hold_up(consumer.value), peer.read(region, remote)]
    in_fresh_thread(reads[1].hold_up, producer.value)
    weft.wait_all(reads)
    with pytest.raises(weft.InvalidArgument, match="being captured"):
        reads[0].hold_up(captured.value)

# Transfers get past a wait of the program's own.
flag = c_void_p()
cuda("cuMemHostAlloc", byref(flag), c_size_t(4), 0)
c_int32.from_address(flag.value).value = 0
with weft.OwnContext(0):
    cuda("cuStreamWaitValue32", consumer, flag, 1, 0)
    peer.put(region, remote, visible=True).wait()
    c_int32.from_address(flag.value).value = 1
cuda("cuStreamSynchronize", consumer)

# Closing the worker ends what waits for a stream, and what waits behind that.
go_on = stall(stream)
futures = [peer.put(region, remote, after=stream.value), peer.flush(), here.receive(1, region, after=stream.value)]
futures[0].hold_up(consumer.value)
here.close()
assert all(future.done(within=60) and isinstance(future.error(), weft.Closed) for future in futures)
go_on()
cuda("cuStreamSynchronize", stream)
cuda("cuStreamSynchronize", consumer)

# So does the exit, which warns of only the failures before it that nobody has asked for.
warnings.showwarning = lambda message, *_: print("passed" if "the deadline passed" in str(message) else message)
with_no_peer = weft.Worker()
with_no_peer.next_note().hold_up(consumer.value, limit=float("inf"))
unasked = with_no_peer.next_note().hold_up(producer.value, limit=0.01)
assert unasked.done(within=60)
