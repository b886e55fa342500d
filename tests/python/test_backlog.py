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
