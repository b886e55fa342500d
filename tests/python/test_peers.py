"""Peers' names, their metadata, and whether they are still there."""

import time

import pytest
import weft


def test_one_blob_leads_to_another_process_whose_death_is_then_known(spawn, lane):
    server = spawn(f"""
        import weft
        worker = weft.Worker(weft.Context(transports="{lane}"), name="pr\\u00e9fill")
        cache, listener = worker.context.register(bytearray(b"0123456789")), worker.listen()
        part = cache.grant(2, 4, "read")
        print(worker.metadata(listener, regions={{"z": cache, "a": part}}, data=b"layout").hex(), cache.address)
        print(worker.next_note().wait().source.peer_name)
        input()
        """)
    blob, address = server.stdout.readline().split()
    with weft.Worker(name="decode") as worker:
        theirs = worker.context.import_metadata(bytes.fromhex(blob))
        assert (theirs.name, theirs.data, list(theirs.regions)) == ("préfill", b"layout", ["z", "a"])
        assert theirs.regions["a"].address == int(address) + 2
        peer, copy = worker.connect(theirs).wait(), bytearray(4)
        peer.read(copy, theirs.regions["a"], note=1).wait()
        assert (copy, peer.peer_name, server.stdout.readline()) == (b"2345", "préfill", "decode\n")
        assert peer.alive and not peer.closed().done()

        server.kill()
        while peer.alive:
            time.sleep(0.001)
        assert all(isinstance(peer.closed().error(), weft.PeerLost) for _ in range(100))


def test_a_closed_connection_says_so_at_once(pair):
    pair.peer.close().wait()
    pair.back.closed().wait()
    for endpoint in pair.peer, pair.back:
        assert not endpoint.alive and endpoint.closed().done() and endpoint.closed().error() is None
        assert endpoint.close().done() and isinstance(endpoint.send(1, b"late").error(), weft.Closed)


def test_names_are_unique_unless_chosen_and_are_text(pair):
    assert pair.peer.peer_name == pair.there.name != pair.here.name == pair.back.peer_name
    for name in "n" * 256, "two\nlines":
        with pytest.raises(weft.InvalidArgument, match="the worker's name"):
            weft.Worker(name=name)


def test_what_is_no_metadata_is_refused(pair):
    region = pair.there.context.allocate(8)
    blob = pair.there.metadata(pair.listener, {"region": region})
    for damaged in b"", blob[:-1], blob + b"\0", blob[:30] + b"?" + blob[31:], region.key:
        with pytest.raises(weft.InvalidKey, match="damaged"):
            pair.here.context.import_metadata(damaged)
    for regions in [region], {"part": region[:4]}, {1: region}:
        with pytest.raises(TypeError, match="regions"):
            pair.there.metadata(pair.listener, regions)
    with pytest.raises(TypeError, match="import_metadata"):
        pair.here.connect(blob)


def test_old_metadata_does_not_lead_to_a_restarted_peer(pair):
    with weft.Worker(name=pair.there.name) as earlier_life:
        old = pair.here.context.import_metadata(earlier_life.metadata(pair.listener.address))
    with pytest.raises(weft.WrongPeer, match="restarted"):
        pair.here.connect(old).wait()
