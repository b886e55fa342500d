"""Slow handlers hold their senders back, whatever the ids."""

import threading


def test_the_handlers_of_a_worker_share_one_backlog(pair):
    may_go_on, handled = threading.Event(), threading.Semaphore(0)

    def handle(_message):
        may_go_on.wait(30)
        handled.release()

    payload, ids = bytes(9 << 20), range(8)
    for number in ids:
        pair.there.on_active_message(number, handle)
    sends = [pair.peer.send_active(number, b"", payload) for number in ids]
    assert not sends[-1].done(within=0.5)
    may_go_on.set()
    assert all(handled.acquire(timeout=30) for _ in ids)


def test_a_peer_goes_down_only_after_its_backlog_has_been_handled(pair):
    may_go_on, is_down, events = threading.Event(), threading.Event(), []

    def handle(_message):
        may_go_on.wait(30)
        events.append("message")

    def go_down(_peer, _cause):
        events.append("down")
        is_down.set()

    pair.there.on_active_message(1, handle)
    pair.there.on_peer_down(go_down)
    for payload in bytes(9 << 20), b"small", b"small":
        pair.peer.send_active(1, b"", payload).wait(30)
    pair.peer.close().wait(30)
    pair.back.closed().wait(30)
    may_go_on.set()
    assert is_down.wait(30) and events == ["message"] * 3 + ["down"]
