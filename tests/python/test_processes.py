"""Real processes: a connector's hand-over, a peer's death, Ctrl-C, forks, and the interpreter's exit."""

import queue
import signal
import time
from pathlib import Path

import numpy as np
import pytest
import weft

ROOT = Path(__file__).resolve().parents[2]


def test_pages_are_read_by_request_and_both_sides_poll(spawn, lane):
    prefill = spawn(
        """
        import time, numpy, weft
        worker = weft.Worker()
        cache = worker.context.register(numpy.arange(64).repeat(4096))
        listener = worker.listen()
        print(listener.address, cache.key.hex())
        freed = []
        while len(freed) < 8:
            freed += [note.text for note in worker.notes()]
            time.sleep(0.001)
        print(*sorted(freed))
        input()
        """,
        WEFT_TRANSPORTS=lane,
    )
    address, key = prefill.stdout.readline().split()
    cache, requests, finished = np.zeros((16, 4096), int), weft.Requests(), {}
    with weft.Worker() as worker:
        peer = worker.connect(address).wait()
        mine = weft.PageTable(worker.context.register(cache), 32 << 10)
        theirs = weft.RemotePageTable(worker.context.import_key(key), 32 << 10)
        for at, name in enumerate("abcdefgh"):
            requests.add(name, peer.read(mine[[at, 8 + at]], theirs[[5 * at, 63 - at]], note=name))
        while requests:
            finished |= requests.finished()
            time.sleep(0.001)
        assert prefill.stdout.readline() == "a b c d e f g h\n"
    assert finished == dict.fromkeys("abcdefgh")
    assert ([*range(0, 40, 5), *range(63, 55, -1)] == cache.T).all()


def test_a_killed_peer_fails_its_operations_and_is_reported(spawn, lane):
    other = spawn("import weft; it = weft.Worker().listen(); print(it.address); input()", WEFT_TRANSPORTS=lane)
    with weft.Worker() as worker:
        down = queue.Queue()
        worker.on_peer_down(lambda *what: down.put(what))
        peer = worker.connect(other.stdout.readline().strip()).wait()
        futures = [peer.receive(1), peer.send(1, bytes(4 << 20))]
        other.kill()
        for future in futures:
            with pytest.raises(weft.PeerLost):
                future.wait()
        endpoint, cause = down.get(timeout=60)
        assert endpoint is peer and isinstance(cause, weft.PeerLost)


@pytest.mark.parametrize(
    ("inline", "wait"),
    [
        (False, "future.wait()"),
        (True, "future.wait()"),
        (True, "while True: worker.progress(1000)"),
        (False, "asyncio.run(asyncio.wait_for(future, None))"),
    ],
)
def test_ctrl_c_ends_a_wait(spawn, inline, wait):
    waiter = spawn(f"""
        import asyncio, signal, weft
        signal.signal(signal.SIGINT, signal.default_int_handler)
        worker = weft.Worker(inline={inline})
        future = worker.receive(1, bytearray(8))
        try:
            print("waiting")
            {wait}
        except KeyboardInterrupt:
            print("interrupted")
        """)
    assert waiter.stdout.readline() == "waiting\n"
    time.sleep(0.1)
    waiter.send_signal(signal.SIGINT)
    assert waiter.communicate(timeout=60) == ("interrupted\n", "") and waiter.returncode == 0


def test_exit_with_everything_in_flight_is_clean(run, lane):
    run(
        """
        import atexit, threading, time
        atexit.register(time.sleep, 0.06)  # Runs after Weft's own.
        import weft

        class Slow:
            def __del__(self, sleep=time.sleep):
                sleep(0.12)  # Keeps the interpreter exiting while the daemon threads wake up.

        slow, worker = Slow(), weft.Worker()
        listener = worker.listen()
        peer = worker.connect(listener.address).wait()
        region = worker.context.register(bytearray(16 << 20))
        remote = worker.context.import_key(region.key)
        worker.on_active_message(1, lambda message: message.source.send_active(1, b""))
        peer.send_active(1, b"")
        peer.send(1, bytearray(4 << 20))
        kept = [worker.receive(2, bytearray(8)), *(peer.put(bytes(16 << 20), remote) for _ in range(8))]

        def wait_for_ever():
            time.sleep(0.03)  # Its worker is made too late to be closed.
            weft.Worker().next_note().wait()

        class Dawdler:
            def __dlpack__(self): ...
            def __dlpack_device__(self):
                while True:
                    time.sleep(0.01)  # In Python code that the extension has called.

        for target in (kept[0].wait, wait_for_ever, lambda: peer.send(1, Dawdler())):
            threading.Thread(target=target, daemon=True).start()
        """,
        WEFT_TRANSPORTS=lane,
    )


def test_a_send_that_finished_before_exit_arrives(run, lane):
    with weft.Worker() as worker, worker.listen() as listener:
        program = f"import weft; weft.Worker().connect('{listener.address}').wait().send(1, b'last words').wait()"
        run(program, WEFT_TRANSPORTS=lane)
        assert worker.receive(1).wait(timeout=60).data == b"last words"


def test_a_forked_child_leaves_its_parents_objects_alone_and_makes_its_own(run):
    output = run(
        """
        import os, sys, threading, weft
        worker = weft.Worker()
        listener, region, note = worker.listen(), worker.context.allocate(8), worker.next_note()
        address, key = listener.address, region.key
        if (child := os.fork()) == 0:
            for call in (note.wait, worker.metrics):
                try:
                    call()
                except weft.InvalidArgument:
                    print("refused")
            del worker, listener, region, note
            own, called = weft.Worker(), threading.Event()
            peer = own.connect(address).wait()
            put = peer.put(b"by child", own.context.import_key(key), note=1, visible=True)
            put.add_done_callback(lambda _: called.set())
            sys.exit(not called.wait(60))
        print(os.waitpid(child, 0)[1], note.wait(60).id, bytes(region).decode())
        """,
        PYTHONWARNINGS="ignore::DeprecationWarning",
    )
    assert output == "refused\nrefused\n0 1 by child\n"


def test_the_sample_hands_a_cache_over(run, lane):
    output = run(ROOT / "apps/python/samples/kv_handover.py", "--tokens=40", WEFT_TRANSPORTS=lane)
    assert "32 layers, 192 pages of 32 KiB, host memory: verified" in output
