"""Each operation of a context, a worker and an endpoint, with its errors."""

import dataclasses
import logging
import pickle
import queue
import threading
import time

import numpy as np
import pytest
import weft


def test_settings_and_transports():
    context = weft.Context(transports=["shm", "tcp"], paths=3)
    assert (context.settings()["WEFT_PATHS"].value, context.settings()["WEFT_PATHS"].source) == ("3", "code")
    assert context.transports()["tcp"].usable
    with pytest.raises(weft.InvalidSetting, match="PATHS"):
        weft.Context(paths=0)
    for no_text in (None, b"bytes"):
        with pytest.raises(TypeError, match="secret"):
            weft.Context(secret=no_text)


def test_messages_match_by_tag_mask_and_source(connect, lane):
    pair = connect(transports=lane)
    assert lane in pair.peer.explain()
    assert pair.there.probe().wait() is None
    for tag in (0x101, 0x202, 2**64 - 1):
        pair.peer.send(tag, hex(tag).encode())
    assert pair.back.receive(2**64 - 1).wait().data == b"0x" + b"f" * 16
    assert pair.there.probe(0x200, mask=0xF00).wait() == weft.Message(pair.back, 0x202, 5)
    assert pair.there.receive(0x200, mask=0xF00, source=pair.back).wait().data == b"0x202"
    assert pair.there.receive().wait().source is pair.back


def test_an_urgent_read_overtakes_the_background(connect):
    pair, part = connect(transports="tcp"), 1 << 20
    _region, remote = pair.expose(np.ones(256 * part, np.uint8))
    here = np.zeros(257 * part, np.uint8)
    bulk = [pair.peer.read(here[at : at + part], remote.slice(at, part)) for at in range(0, 256 * part, part)]
    last = pair.peer.read(here[-part:], remote.slice(0, part), priority="urgent")
    last.wait()
    assert not bulk[-1].done()
    weft.wait_all(bulk)
    assert here.all()
    pair.peer.send(1, here[:part], priority="background")
    assert len(pair.there.receive().wait().data) == part
    with pytest.raises(ValueError, match="urgent"):
        pair.peer.put(here[:8], remote.slice(0, 8), priority="high")


def test_a_message_that_is_too_large_says_its_size(pair):
    pair.peer.send(1, bytes(100))
    with pytest.raises(weft.Truncated) as caught:
        pair.there.receive(1, bytearray(10)).wait()
    assert pickle.loads(pickle.dumps(caught.value)).real_size == 100


def test_a_claim_is_received_once_and_survives_a_bad_buffer(pair):
    pair.peer.send(1, b"claimed")
    claim = pair.there.claim(1).wait()
    with pytest.raises(weft.AccessDenied):
        claim.receive(pair.there.context.register(b"read only"))
    room = bytearray(claim.size)
    assert claim.receive(room).wait().source is claim.source is pair.back
    assert room == b"claimed"
    with pytest.raises(weft.InvalidArgument, match="already"):
        claim.receive(room)


def test_a_handler_may_wait_and_may_raise(pair, monkeypatch):
    raised = queue.Queue()
    monkeypatch.setattr("sys.excepthook", lambda kind, *_: raised.put(kind))
    pair.there.on_active_message(3, lambda it: it.source.send(1 // len(it.header), it.payload, sync=True).wait())
    pair.peer.send_active(3, b"")
    pair.peer.send_active(3, b"h", b"x" * 300_000)
    assert pair.here.receive(1).wait().data == b"x" * 300_000
    assert raised.get(timeout=60) is ZeroDivisionError


def test_a_header_handler_lands_the_payload(pair):
    target, landed = np.zeros(1 << 20, np.uint8), queue.Queue()
    pair.there.on_active_header(3, lambda header, claim: landed.put((header, claim.receive(target).wait().size)))
    pair.peer.send_active(3, b"header", np.ones_like(target))
    assert landed.get(timeout=60) == (b"header", 1 << 20) and target.all()


def test_a_slow_handler_holds_its_sender_back_and_misses_nothing(pair):
    go_on, seen, payload = threading.Event(), queue.Queue(), bytes(1 << 20)
    pair.there.on_active_message(3, lambda message: (go_on.wait(), seen.put(message.header[0])))
    sends = [pair.peer.send_active(3, bytes([number]), payload) for number in range(48)]
    try:
        assert not sends[-1].done(within=0.3)
    finally:
        go_on.set()
    assert [seen.get(timeout=60) for _ in sends] == list(range(48))


def test_puts_reads_and_lists(connect, lane):
    pair = connect(transports=lane)
    target = bytearray(16)
    _region, remote = pair.expose(target)
    first, second = pair.here.context.register(bytearray(b"abcd")), pair.here.context.allocate(4)
    pair.peer.put(b"XY", remote[-2:])
    pair.peer.put([(first[:2], remote[4:6]), (first[2:], remote.slice(0, 2))])
    pair.peer.flush().wait()
    assert target == b"cd\0\0ab" + bytes(8) + b"XY"
    pair.peer.read([(second[:2], remote[14:]), (second[2:], remote[4:8][:2])]).wait()
    assert bytes(second) == b"XYab"


def test_bad_arguments_raise_in_the_call(pair):
    _region, remote = pair.expose(bytearray(16))
    local = pair.here.context.allocate(16)
    for error, call in [
        (weft.OutOfBounds, lambda: remote[8:17]),
        (weft.OutOfBounds, lambda: local[:8].slice(4, 8)),
        (weft.OutOfBounds, lambda: local[-17:]),
        (weft.InvalidArgument, lambda: local[::2]),
        (weft.LengthMismatch, lambda: pair.peer.put(b"abc", remote)),
        (weft.Misaligned, lambda: pair.peer.fetch_add(remote[1:9], 1)),
        (weft.WrongPeer, lambda: pair.back.put(bytes(16), remote)),
        (weft.LimitExceeded, lambda: pair.peer.put(local, remote, note=bytes(65537))),
        (weft.InvalidArgument, lambda: pair.peer.put(local, remote, note=1, counter=remote[:8])),
        (weft.InvalidKey, lambda: pair.here.context.import_key(b"no key")),
        (weft.InvalidArgument, lambda: pair.here.context.allocate(8, "all")),
        (weft.InvalidArgument, lambda: pair.peer.flush().timeout(float("nan"))),
        (TypeError, lambda: pair.peer.put(local)),
        (TypeError, lambda: pair.peer.put([(remote, local)])),
        (TypeError, lambda: pair.peer.put(local, remote, after="stream")),
        (TypeError, lambda: pair.here.on_peer_down(3)),
    ]:
        with pytest.raises(error):
            call()


def test_a_flush_reports_a_dropped_put_that_failed_and_no_other(connect):
    pair = connect(transports="tcp")
    region, remote = pair.expose(bytearray(4))
    region.release()
    pair.peer.put(b"lost", remote, visible=True)
    with pytest.raises(weft.StaleKey):
        pair.peer.flush().wait()
    with pytest.raises(weft.StaleKey):
        pair.peer.put(b"seen", remote, visible=True).wait()
    pair.peer.flush().wait()


def test_a_flush_reports_a_failure_that_came_in_the_same_turn(pair):
    region, remote = pair.expose(bytearray(4))
    region.release()
    errors = queue.SimpleQueue()
    for _ in range(30):
        pair.peer.read(bytearray(4), remote)
        pair.peer.flush().add_done_callback(lambda flush: errors.put(flush.error()))
        assert isinstance(errors.get(timeout=60), weft.StaleKey)


def test_a_grant_opens_its_part_until_it_is_revoked(pair):
    region = pair.there.context.allocate(64)
    with region.grant(8, 4, "write") as grant:
        remote = pair.here.context.import_key(pickle.loads(pickle.dumps(grant.key)).hex())
        assert (len(remote), remote.access) == (4, "write")
        pair.peer.put(b"mine", remote, visible=True).wait()
    with pytest.raises(weft.Revoked):
        pair.peer.put(b"late", remote, visible=True).wait()
    assert bytes(region[8:12]) == b"mine"


def test_counters_and_atomics(connect, lane):
    pair = connect(transports=lane)
    region, word = pair.expose(np.zeros(1, np.uint64))
    reached = pair.there.wait_counter(region, 5)
    pair.peer.put(b"", word[:0], counter=word, amount=5)
    assert reached.wait() == 5
    assert pair.peer.fetch_add(word, -2).wait() == 5
    assert pair.peer.swap(word, 2**64 - 1).wait() == 3
    assert pair.peer.compare_swap(word, 0, 9).wait() == pair.peer.compare_swap(word, 2**64 - 1, 9).wait() == 2**64 - 1
    assert pair.peer.fetch_add(word, 0).wait() == 9


def test_a_note_holds_up_to_64_kib(pair):
    _region, remote = pair.expose(bytearray(1))
    text, data = "réquest-" * 100, bytes(range(256)) * 256
    pair.peer.put(b"x", remote, note=text).wait()
    pair.peer.read(bytearray(1), remote, note=data).wait()
    assert pair.there.next_note().wait().text == text
    assert pair.there.next_note().wait().data == data


def test_notify_sends_a_note_without_a_transfer(pair):
    for note in (7, "text", bytes(65536)):
        pair.peer.notify(note)
    pair.peer.flush().wait()
    first, second, third = pair.there.notes()
    assert (first.id, second.text, third.data) == (7, "text", bytes(65536))


def test_a_note_that_was_sent_and_not_confirmed_is_no_time_out(connect):
    pair = connect()
    still = weft.Worker(pair.there.context, inline=True)
    listener = still.listen()
    connecting = pair.here.connect(listener.address)
    _back = listener.accept().wait()
    while not connecting.done():
        still.progress()
    peer = connecting.wait()
    sent = peer.notify("late", visible=True).timeout(0.001)
    while not sent.done():  # A wait would drive the other worker.
        time.sleep(0.001)
    assert isinstance(sent.error(), weft.OutcomeUnknown) and sent.error().outcome_unknown
    assert still.next_note().wait().text == "late"
    with pytest.raises(weft.TimedOut) as plain:
        still.next_note().wait(timeout=0.001)
    assert not plain.value.outcome_unknown
    still.close()


def test_a_bare_note_is_not_sent_behind_a_failure_that_nobody_has_seen(pair):
    _region, remote = pair.expose(bytearray(1))
    released = pair.expose(bytearray(1))[1]
    failed = pair.peer.put(b"x", released)
    assert failed.done(within=30)
    refused = pair.peer.put(b"", remote[:0], note=1)
    assert refused.done(within=30)
    assert isinstance(failed.error(), weft.StaleKey)
    pair.peer.put(b"", remote[:0], note=2).wait()
    assert pair.there.next_note().wait().id == 2
    with pytest.raises(weft.StaleKey, match="an earlier transfer failed"):
        refused.wait()


def test_notes_are_polled_or_waited_for_in_one_order(pair):
    _region, remote = pair.expose(bytearray(1))
    for note in (np.int64(7), "request-8", b"\xff", *range(1000)):
        pair.peer.put(b"x", remote, note=note)
    pair.peer.flush().wait()
    first, second, third, *rest = pair.there.notes()
    assert (first.id, second.text, third.data, first.source) == (7, "request-8", b"\xff", pair.back)
    assert [note.id for note in rest] == list(range(1000))
    assert pair.there.notes() == []
    with pytest.raises(TimeoutError):
        pair.there.next_note().wait(timeout=0.01)
    pair.peer.read(bytearray(1), remote, note=1)
    pair.peer.read(bytearray(1), remote, note=2)
    assert pair.there.next_note().wait().id == 1
    pair.peer.flush().wait()
    assert [note.id for note in pair.there.notes()] == [2]


@pytest.mark.parametrize(
    "indices",
    [
        [5, 0, 3, 6],
        (np.int32(5), 0, 3, 6),
        *(np.array([5, 0, 3, 6], kind) for kind in ("i1", "u2", "i4", "u4", "i8", "u8")),
        np.array([[5, 3], [0, 6]]).T,
        np.array([6, 9, 3, 9, 0, 9, 5], np.int32)[::-2],
    ],
)
def test_pages_are_chosen_by_any_integers(pair, indices):
    _region, remote = pair.expose(np.arange(8))
    target = np.zeros(4, int)
    mine = weft.PageTable(pair.here.context.register(target), 8)
    pair.peer.read(mine[:], weft.RemotePageTable(remote, 8)[indices]).wait()
    assert target.tolist() == [5, 0, 3, 6]


def test_a_table_has_runs_and_strides_and_refuses_bad_indices(pair):
    layers = [np.arange(6), np.arange(10, 16)]
    mine = weft.PageTable(map(pair.here.context.register, layers), 8, stride=16)
    earlier = mine[range(6)]
    mine.add(pair.here.context.register(np.array([99, 98])), 8, count=1)
    target = np.zeros(7, int)
    _region, remote = pair.expose(target)
    theirs = weft.RemotePageTable(remote, 8)
    pair.peer.put(earlier, theirs[1:])
    pair.peer.put(mine[len(mine) - 1], theirs[0])
    pair.peer.put(mine[[]], theirs[np.array([])])
    pair.peer.flush().wait()
    assert target.tolist() == [99, 0, 2, 4, 10, 12, 14]
    for error, bad in [(IndexError, [7]), (IndexError, np.array([-1], "i4")), (ValueError, [0, 1])]:
        with pytest.raises(error):
            pair.peer.put(mine[bad], theirs[[0]])
    for bad in ([1.0], np.ones(1), [True], np.ones(1, bool), np.ones(1, ">i4"), None):
        with pytest.raises(TypeError):
            mine[bad]
    for bad in (slice(5, 8), slice(8, None), slice(-8, None)):
        with pytest.raises(weft.OutOfBounds, match="table of 7 pages"):
            mine[bad]
    with pytest.raises(TypeError, match="Register the memory"):
        weft.PageTable(remote, 8)


def test_100000_pages_take_one_call(connect, lane):
    pair = connect(transports=lane)
    source = np.arange(100_000 * 8).reshape(-1, 8)
    target, order = np.zeros_like(source), np.random.default_rng(0).permutation(len(source))
    _region, remote = pair.expose(source)
    mine, theirs = weft.PageTable(pair.here.context.register(target), 64), weft.RemotePageTable(remote, 64)
    pair.peer.read(mine[np.arange(len(source), dtype=np.int32)], theirs[order]).wait()
    assert (target == source[order]).all()


def test_requests_finish_when_all_their_operations_have(pair):
    requests = weft.Requests()
    requests.add("two", pair.there.receive(1))
    requests.add("two", last := pair.there.receive(2))
    requests.add("aborted", aborted := pair.there.receive(3))
    pair.peer.send(1, b"", sync=True).wait()
    assert requests.finished() == {} and "two" in requests
    pair.peer.send(2, b"")
    requests.cancel("aborted")
    assert last.done(within=60) and aborted.done(within=60)
    finished = requests.finished()
    assert finished["two"] is None and isinstance(finished["aborted"], weft.Cancelled) and len(requests) == 0


def test_metrics_and_prometheus_text(pair):
    pair.peer.send(1, bytes(100))
    pair.there.receive(1).wait()
    assert (pair.back.metrics().messages_received, pair.there.metrics().bytes_received) == (1, 100)
    (protocol,) = dataclasses.asdict(pair.peer.metrics())["protocols"]
    assert (protocol["protocol"], protocol["operations"], protocol["bytes"]) == ("eager", 1, 100)
    assert 'service="store"' in weft.prometheus_text(pair.here, pair.there, service="store")
    with pytest.raises(weft.InvalidArgument):
        weft.prometheus_text(pair.here, **{"no name": "x"})


def test_prometheus_reads_the_page_and_finds_labels_as_they_were_given(pair):
    parser = pytest.importorskip("prometheus_client.parser")
    pair.peer.send(1, bytes(100))
    pair.there.receive(1).wait()
    site = 'Zürich\0 "a\\b",\n{}'
    page = weft.prometheus_text(pair.here, pair.there, site=site, broken="\ud800")
    samples = [sample for family in parser.text_string_to_metric_families(page) for sample in family.samples]
    assert {(sample.labels["site"], sample.labels["broken"]) for sample in samples} == {(site, "?")}
    assert [sample.value for sample in samples if sample.name == "weft_received_bytes_total"] == [0, 100]
    assert pair.peer.name not in page and pair.back.name not in page


def test_log_lines_reach_a_handler():
    lines, context = queue.Queue(), weft.Context(log="debug")
    context.on_log(lambda *line: lines.put(line))
    with weft.Worker(context) as worker, worker.listen() as listener:
        worker.connect(listener.address).wait()
        level, text = lines.get(timeout=60)
    assert level in (logging.INFO, logging.DEBUG) and text


def test_an_inline_worker_runs_only_when_driven():
    with weft.Worker(inline=True) as worker, worker.listen() as listener:
        connected = worker.connect(listener.address)
        time.sleep(0.02)
        assert not connected.done()
        while not connected.done():
            worker.progress(0.01)
        connected.wait().send(1, b"inline")
        assert worker.receive(1).wait().data == b"inline"


def test_closing(pair):
    address = pair.listener.address
    pair.listener.close()
    with pytest.raises(ConnectionRefusedError):
        pair.here.connect(address).wait()
    pair.peer.close().wait()
    pair.back.closed().wait()
    waiting = pair.there.receive()
    pair.there.close()
    for call in (waiting.wait, pair.there.listen, pair.listener.accept, lambda: pair.back.send(1, b"").wait()):
        with pytest.raises(weft.Closed):
            call()
