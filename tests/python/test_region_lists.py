"""Many tensors that are registered and moved as one."""

import gc
import weakref

import numpy as np
import pytest
import weft


def arrays(count=300):
    random = np.random.default_rng(1)
    return [random.integers(1, 255, size, np.uint8) for size in [0, 300_000, *random.integers(0, 5000, count)]]


def open_both(pair, theirs, mine, access=None):
    offered = pair.there.context.register_all(theirs, access)
    return offered, pair.here.context.import_all(offered.key), pair.here.context.register_all(mine)


def test_a_list_is_read_and_put(connect, lane):
    pair, source = connect(transports=lane), arrays()
    copies = [np.zeros_like(array) for array in source]
    offered, theirs, mine = open_both(pair, dict(enumerate(source)), iter(copies))
    assert [len(region) for region in theirs] == [len(region) for region in mine] == [a.size for a in source]
    assert len(offered.key) < 45 * len(offered) and theirs[-1].address == source[-1].ctypes.data
    pair.peer.read(mine.pages(), theirs.pages()).wait()
    assert all(map(np.array_equal, source, copies))
    for copy in copies:
        copy[:] = 0
    pair.peer.put(mine.pages(), theirs.pages(), visible=True).wait()
    assert not any(array.any() for array in source)


@pytest.mark.parametrize("form", [list, np.array])
def test_rows_choose_parts(pair, form):
    matrix, flat = np.arange(24, dtype=np.uint8).reshape(4, 6), np.zeros(14, np.uint8)
    _offered, theirs, mine = open_both(pair, [b"", matrix], [flat])
    rows = form([(1, 2, 2, 4, 6), (0, 0, 0, 1, 0), (1, 0, 3, 2, 3), (1, 9, 9, 0, 0)])
    pair.peer.read(mine.pages(form([(0, 0, 14)])), theirs.pages(rows)).wait()
    assert flat.tolist() == [*matrix[:, 2:4].flat, *matrix[0]]


def test_nothing_moves_as_nothing(pair):
    for nothing in [], [np.ones(0)]:
        _offered, theirs, mine = open_both(pair, nothing, nothing)
        assert pair.peer.read(mine.pages(), theirs.pages([])).timing().bytes == 0


@pytest.mark.parametrize(
    ("row", "error", "cause"),
    [
        ((1, 0, 1), weft.OutOfBounds, "row 0 names tensor 1 of 1"),
        ((0, 9, 1), weft.OutOfBounds, "past the 8 bytes"),
        ((0, 0, 1, 2**62, 2**62), weft.OutOfBounds, "past the 8 bytes"),
        ((0, -1, 1), weft.OutOfBounds, "negative"),
        ((0, 0, 2, 2, 1), weft.InvalidArgument, "overlap"),
        ((0, 0), TypeError, "a row is"),
    ],
)
def test_a_bad_row_is_refused(row, error, cause):
    with pytest.raises(error, match=cause):
        weft.Context().register_all([bytearray(8)]).pages([row])


def test_a_bad_tensor_is_named():
    context = weft.Context()
    with pytest.raises(weft.InvalidArgument, match="tensor 1 is not contiguous"):
        context.register_all([np.ones(4), np.ones((4, 4)).T])
    with pytest.raises(weft.AccessDenied, match="tensor 1 is read-only"):
        context.register_all([np.ones(4), b"abc"], "read_write")
    with pytest.raises(TypeError, match="For one, use register"):
        context.register_all(np.ones((4, 4)))


def test_addresses_are_taken_and_checked(pair):
    target = np.zeros(3, np.uint8)
    _offered, theirs, mine = open_both(pair, [b"abc"], [(0, 0), (target.ctypes.data, 3)])
    pair.peer.read(mine.pages(), theirs.pages()).wait()
    assert target.tobytes() == b"abc"
    with pytest.raises(weft.InvalidArgument, match="freed"):
        pair.here.context.register_all([(8, 8)])


def test_a_damaged_key_is_refused():
    context = weft.Context()
    key = context.register_all([b"a", b"bc", b"def"]).key
    flipped = [key[:at] + bytes([key[at] ^ 1]) + key[at + 1 :] for at in range(len(key))]
    for damaged in [*flipped, *(key[:size] for size in range(len(key))), key + b"\0"]:
        with pytest.raises(weft.InvalidKey):
            context.import_all(damaged)


@pytest.mark.parametrize("is_released", [True, False])
def test_the_keys_and_the_hold_end_with_the_list(pair, is_released):
    source = [np.ones(100), np.ones(7)]
    offered, theirs, mine = open_both(pair, source, [np.zeros(107)], "read")
    alive = weakref.ref(source[0])
    del source
    with pytest.raises(weft.AccessDenied):
        pair.peer.put(mine.pages(), theirs.pages()).wait()
    pair.peer.read(mine.pages(), theirs.pages()).wait()
    if is_released:
        offered.release()
        with pytest.raises(weft.InvalidArgument, match="released"):
            offered.pages()
    else:
        del offered
    gc.collect()
    assert alive() is None
    with pytest.raises(weft.StaleKey):
        pair.peer.read(mine.pages(), theirs.pages()).wait()


def test_pytorchs_tensors_keep_their_bytes_and_are_checked(pair):
    torch = pytest.importorskip("torch")
    whole = torch.arange(10.0)
    source = [whole[3:7], torch.nn.Parameter(torch.ones(2)), torch.ones(3).share_memory_(), torch.ones(0), whole[9]]
    flat = torch.zeros(10)
    _offered, theirs, mine = open_both(pair, source, [flat])
    whole.untyped_storage().resize_(0)
    pair.peer.read(mine.pages(), theirs.pages()).wait()
    assert flat.tolist() == [3, 4, 5, 6, 1, 1, 1, 1, 1, 9]
    odd = [whole, torch.ones(2, 2).T, torch.ones(2).to_sparse(), torch.ones(2, device="meta"), (flat * 1j).conj()]
    for tensor in odd:
        with pytest.raises((BufferError, weft.InvalidArgument), match="tensor 1 "):
            pair.here.context.register_all([flat, tensor])
