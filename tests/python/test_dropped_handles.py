"""Dropping a handle ends nothing that a peer depends on, and leaks nothing."""

import gc
import weakref

import numpy as np
import pytest
import weft


def put(pair, key):
    pair.peer.put(b"\7", pair.here.context.import_key(key)[:1], visible=True).wait(30)


def test_the_obvious_server_works(lane):
    with weft.Worker(weft.Context(transports=lane)) as server, weft.Worker() as client:
        array = np.zeros(8, np.uint8)
        key = server.context.register(array).key
        peer = client.connect(server.listen().address).wait(30)
        peer.put(b"\7", client.context.import_key(key)[:1], note=1)
        assert server.next_note().wait(30).id == 1 and array[0] == 7


def test_an_accept_needs_neither_its_listener_nor_its_result(pair):
    listener = pair.there.listen()
    address, accepted = listener.address, listener.accept()
    del listener
    peer = pair.here.connect(address).wait(30)
    accepted.wait(30)
    del accepted
    peer.send(1, b"still open")
    assert pair.there.receive(1).wait(30).data == b"still open"


@pytest.mark.parametrize("kind", ["numpy", "bytearray", "torch"])
def test_a_key_holds_as_long_as_its_array(pair, kind):
    torch = pytest.importorskip("torch") if kind == "torch" else None
    array = torch.zeros(8, dtype=torch.uint8) if torch else np.zeros(8, np.uint8) if kind == "numpy" else bytearray(8)
    part = memoryview(array)[4:] if kind == "bytearray" else array[4:]
    whole_key, part_key = pair.there.context.register(array).key, pair.there.context.register(part).key
    del part
    gc.collect()
    put(pair, whole_key)
    put(pair, part_key)
    assert array[0] == array[4] == 7
    del array
    gc.collect()
    for key in (whole_key, part_key):
        with pytest.raises(weft.StaleKey):
            put(pair, key)


def test_the_key_of_a_table_holds_as_long_as_its_arrays(pair):
    arrays = [np.zeros((2, 8), np.uint8) for _ in range(2)]
    theirs = pair.here.context.import_table(pair.there.context.page_table(arrays, ("block",)).key)
    mine = pair.here.context.page_table([np.ones((2, 8), np.uint8) for _ in range(2)], ("block",))
    pair.peer.put(mine[:], theirs[:], visible=True).wait(30)
    assert all(array.all() for array in arrays)


def test_registering_in_a_loop_keeps_nothing():
    context, same = weft.Context(), np.zeros(8)
    assert len({context.register(same).key for _ in range(100)}) == 1
    arrays = []
    for _ in range(100):
        array = np.zeros(8)
        arrays.append(weakref.ref(array))
        assert context.register(array).key
    assert sum(array() is not None for array in arrays) <= 2


def test_a_wait_learns_that_its_peer_has_gone(pair):
    counter = pair.there.context.allocate(8)
    waits = [pair.there.next_note(source=pair.back), pair.there.wait_counter(counter, 1, source=pair.back)]
    pair.here.close()
    for wait in waits:
        with pytest.raises(weft.Closed):
            wait.wait(30)
    with pytest.raises(weft.InvalidArgument, match="on_peer_loss"):
        weft.Worker(on_peer_loss="never")


def test_next_note_tells_each_departure_of_one_server():
    with weft.Worker() as server, weft.Worker() as client:
        listener = server.listen()
        for _ in range(2):
            peer = client.connect(listener.address).wait(30)
            assert client.notes() == []
            listener.accept().wait(30).close().wait(30)
            peer.closed().wait(30)
            with pytest.raises(weft.Closed, match="no peer is left"):
                client.next_note().wait(30)
        with pytest.raises(TimeoutError):
            client.next_note().wait(0.01)


def test_polling_for_notes_tells_of_a_loss_once_and_after_the_notes(spawn):
    with weft.Worker() as worker:
        listener = worker.listen()
        assert worker.notes() == []
        client = spawn(f"""
            import weft
            peer = weft.Worker().connect("{listener.address}").wait()
            peer.notify(7, visible=True).wait()
            print("sent")
            input()
            """)
        assert client.stdout.readline() == "sent\n"
        peer = listener.accept().wait(30)
        client.kill()
        assert peer.closed().done(within=30)
        assert [note.id for note in worker.notes()] == [7]
        with pytest.raises(weft.PeerLost, match="no peer is left"):
            worker.notes()
        assert worker.notes() == []


def test_polling_for_notes_says_that_no_peer_is_left_only_while_that_is_so():
    with weft.Worker() as server, weft.Worker() as client:
        listener = server.listen()
        for _ in range(2):
            peer = client.connect(listener.address).wait(30)
            assert client.notes() == []
            listener.accept().wait(30).close().wait(30)
            peer.closed().wait(30)
        with pytest.raises(weft.Closed, match="no peer is left"):
            client.notes()
