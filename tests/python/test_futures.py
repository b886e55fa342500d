"""Waiting, awaiting, cancelling and dropping."""

import asyncio
import contextlib
import queue
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import weft
from weft._asyncio import until_done


def test_many_threads_wait_for_one_future_while_python_runs(pair):
    received = pair.there.receive(1)
    with ThreadPoolExecutor(4) as pool:
        waits = [pool.submit(received.wait) for _ in range(4)]
        assert not received.done(within=0.05) and received.error() is None
        pair.peer.send(1, b"once")
        assert all(wait.result() is received.wait() for wait in waits)


def test_a_wait_that_gives_up_or_is_dropped_takes_nothing(pair):
    with pytest.raises(weft.TimedOut):
        pair.there.receive(1, bytearray(8)).wait(timeout=0.01)
    cancelled = pair.there.receive(1)
    cancelled.cancel()
    assert cancelled.done(within=60) and isinstance(cancelled.error(), weft.Cancelled)
    pair.there.receive(1)
    pair.there.probe().wait()  # The worker has seen the drop.
    pair.peer.send(1, b"kept")
    assert pair.there.receive(1).wait(timeout=60).data == b"kept"


def test_wait_all_waits_for_all_and_raises_the_first_failure(pair):
    pair.peer.send(1, b"too long")
    futures = [pair.there.receive(1, bytearray(1)), pair.there.receive(2)]
    pair.peer.flush().wait()
    with pytest.raises(weft.Truncated):
        weft.wait_all(futures, timeout=0.05)
    assert isinstance(futures[1].error(), weft.TimedOut)


def test_a_callback_runs_whether_it_is_added_early_or_late(pair):
    called, received = queue.Queue(), pair.there.receive(1)
    received.add_done_callback(called.put)
    pair.peer.send(1, b"")
    assert called.get(timeout=60) is received
    received.add_done_callback(called.put)
    assert called.get(timeout=60) is received


def test_await_gives_values_and_errors(pair):
    async def main():
        receives = asyncio.gather(*(pair.there.receive(tag) for tag in range(200)))
        for tag in reversed(range(200)):
            await pair.peer.send(tag, bytes([tag]))
        assert [message.data[0] for message in await receives] == list(range(200))
        with pytest.raises(weft.TimedOut):
            await pair.there.receive().timeout(0.01)
        with pytest.raises(weft.InvalidArgument, match="threaded"), weft.Worker(inline=True) as worker:
            await worker.next_note()

    asyncio.run(main())


def test_a_loop_that_only_polls_sees_each_outcome_once(pair):
    received, notes = [pair.there.receive(tag) for tag in range(50)], []
    for tag, future in enumerate(received):
        pair.peer.send(tag, bytes([tag]))
        pair.peer.notify(tag)
        while not future.done() or len(notes) <= tag:
            notes += pair.there.notes()
    assert [future.wait().data[0] for future in received] == [note.id for note in notes] == list(range(50))


class CountingLoop(asyncio.SelectorEventLoop):
    turns = 0

    def _run_once(self):
        self.turns += 1
        super()._run_once()


def test_an_await_that_skips_the_loop_gives_its_value_and_starves_nothing(pair):
    pair.peer.send(1, b"there")
    received, refused = finished(pair.there.receive(1)), finished(pair.there.receive(2).timeout(0))

    async def await_until(condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert (await received).data == b"there" and time.monotonic() < deadline

    async def take_turns(name, order):
        for _ in range(20):
            order.append(name)
            await received

    async def main(loop, near, far):
        turns, events, order = [-1], [], []
        await await_until(lambda: turns.append(loop.turns) or turns[-1] == turns[-2])
        with pytest.raises(weft.TimedOut):
            await refused
        loop.call_later(0.002, events.append, "timer")
        await await_until(lambda: events)
        loop.add_reader(near, lambda: events.append(near.recv(9)))
        far.send(b"socket")
        await await_until(lambda: b"socket" in events)
        await asyncio.gather(take_turns("a", order), take_turns("b", order))
        assert order == ["a", "b"] * 20

    near, far = socket.socketpair()
    with contextlib.closing(CountingLoop()) as loop, near, far:
        loop.run_until_complete(main(loop, near, far))


def test_an_awaiting_loop_sleeps(pair):
    with contextlib.closing(CountingLoop()) as loop:
        threading.Timer(0.2, pair.peer.send, (1, b"late")).start()
        assert loop.run_until_complete(pair.there.receive(1)).data == b"late"
        assert 0 < loop.turns < 8


def test_cancelling_a_task_stops_its_operation_and_frees_its_buffer(pair):
    async def main():
        buffer = bytearray(8)
        received = pair.there.receive(1, buffer)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(received, 0.01)
        assert isinstance(received.error(), weft.Cancelled)
        buffer.clear()
        pair.peer.send(1, b"kept")
        assert (await pair.there.receive(1)).data == b"kept"

    asyncio.run(main())


@pytest.mark.parametrize("into", [None, bytearray(4)], ids=["owned", "buffer"])
@pytest.mark.parametrize("start", [asyncio.ensure_future, asyncio.create_task, asyncio.gather])
def test_a_task_that_is_cancelled_before_its_first_step_stops_its_operation(pair, start, into):
    async def main():
        received = pair.there.receive(1, into)
        task = start(received)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert isinstance(received.error(), weft.Cancelled)
        pair.peer.send(1, b"kept")
        assert (await pair.there.receive(1)).data == b"kept"

    asyncio.run(main())


def test_polling_with_no_time_to_wait_loses_no_message(pair):
    async def main():
        got = []
        for number in range(50):
            pair.peer.send(1, bytes([number]))
            while len(got) <= number:
                with contextlib.suppress(TimeoutError):
                    got.append((await asyncio.wait_for(pair.there.receive(1), 0)).data[0])
        assert got == list(range(50))

    asyncio.run(main())


def test_many_tasks_run_one_future(pair):
    async def main():
        received = pair.there.receive(1)
        tasks = [asyncio.create_task(received) for _ in range(3)]
        assert not (await asyncio.wait(tasks, timeout=0.01))[0] and "pending" in repr(tasks[0])
        pair.peer.send(1, b"once")
        assert [message.data for message in await asyncio.gather(*tasks)] == [b"once"] * 3

    asyncio.run(main())


@pytest.mark.parametrize("is_timeout", [False, True])
def test_a_cancel_that_comes_too_late_loses_neither_the_message_nor_the_cancel(pair, is_timeout):
    got, received = [], pair.there.receive(1)

    async def receive():
        async with asyncio.timeout(0 if is_timeout else None):
            got.append((await received).data)
        await asyncio.sleep(0.01)

    async def main():
        task = asyncio.create_task(receive())
        await asyncio.sleep(0)
        pair.peer.send(1, b"raced")
        received.wait()  # The loop does not run meanwhile.
        if not is_timeout:
            task.cancel()
        await asyncio.wait([task])
        assert got == [b"raced"] and task.cancelled() != is_timeout

    asyncio.run(main())


def finished(future):
    future.done(within=60)
    return future


@pytest.mark.parametrize("how", ["cancel", "timeout", "interrupt"])
def test_a_loop_of_operations_that_have_finished_can_be_stopped(pair, how, request):
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, earlier))
    region = pair.there.context.allocate(8)
    remote = pair.here.context.import_key(region.key)

    async def put_for_long():
        for number in range(20_000):
            await finished(pair.peer.put(b"12345678", remote))
            if how == "interrupt" and number == 10:
                signal.raise_signal(signal.SIGINT)
        pytest.fail("it was not stopped")

    async def main():
        if how == "cancel":
            asyncio.get_running_loop().call_later(0.005, asyncio.current_task().cancel)
        async with asyncio.timeout(0.005 if how == "timeout" else None):
            await put_for_long()

    with pytest.raises({"cancel": asyncio.CancelledError, "timeout": TimeoutError}.get(how, KeyboardInterrupt)):
        asyncio.run(main())


@pytest.mark.parametrize("ahead", [0, 3])
def test_a_loop_that_always_finds_a_message_can_be_stopped_and_loses_none(pair, ahead):
    got, posted = [], []
    weft.wait_all([*(pair.peer.send(1, bytes([number])) for number in range(100)), pair.peer.flush()])

    async def main():
        while len(got) < 50:
            while len(posted) <= ahead:
                posted.append(finished(pair.there.receive(1)))
            got.append((await posted.pop(0)).data[0])
            if len(got) == 5:
                asyncio.current_task().cancel()

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(main())
    assert len(got) < 20
    assert [*got, pair.there.receive(1).wait().data[0]] == list(range(len(got) + 1))


def test_a_request_takes_futures_alone(pair):
    requests = weft.Requests()
    for wrong in [pair.peer.flush()], None:
        with pytest.raises(TypeError, match=r"one weft\.Future"):
            requests.add("request", wrong)
    assert requests.finished() == {} and len(requests) == 0


def test_a_transfer_tells_its_bytes_and_its_own_time(pair):
    _region, remote = pair.expose(bytearray(1 << 20))
    for move in pair.peer.put, pair.peer.read:
        for size in 8, 1 << 20:
            before = time.monotonic()
            future = finished(move(bytearray(size), remote[:size]))
            at_most = time.monotonic() - before
            time.sleep(0.002)
            assert future.timing().bytes == size and 0 < future.timing().seconds <= at_most and future.wait() is None
    with pytest.raises(weft.InvalidArgument, match="put or a read"):
        pair.peer.flush().timing()
    pair.peer.close().wait()
    with pytest.raises(weft.Closed):
        pair.peer.put(b"late", remote[:4]).timing()


def test_a_task_that_is_cancelled_again_still_waits_for_its_operation():
    class SlowToStop:
        """Stands in for an operation whose peer is in the middle of a copy."""

        def __init__(self, real):
            self.done, self.error, self._notify = real.done, real.error, real._notify

        def cancel(self): ...

        def __await__(self):
            return until_done(self)

    async def main(received):
        task = asyncio.ensure_future(SlowToStop(received))
        for _ in range(3):
            await asyncio.sleep(0)
            task.cancel()
        assert not (await asyncio.wait([task], timeout=0.02))[0]
        received.cancel()
        await asyncio.wait([task])
        assert task.cancelled()

    with weft.Worker() as worker:
        asyncio.run(main(worker.receive(1, bytearray(8))))


def test_threads_that_post_call_and_close_at_once_do_not_deadlock(pair):
    pair.there.on_active_message(1, lambda message: message.payload)
    rounds = [0] * 3

    def work(number):
        with pytest.raises(weft.Closed):
            while True:
                pair.peer.send_active(1, b"", bytearray(100))
                pair.here.on_active_message(2, print)
                pair.here.notes()
                pair.here.metrics()
                pair.peer.flush().wait()
                rounds[number] += 1

    with ThreadPoolExecutor(3) as pool:
        running = [pool.submit(work, number) for number in range(3)]
        while min(rounds) < 20 and not any(each.done() for each in running):
            time.sleep(0.01)
        pair.here.close()
        for each in running:
            each.result()
