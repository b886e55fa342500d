"""The back end for PyTorch's transports. `./run test-torch` runs this in a PyTorch that has the interface."""

import asyncio
import importlib
import importlib.metadata
import os
import pickle
import re
import signal
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest
import weft
from namespaces import IP, can_make_networks, in_own_network

torch = pytest.importorskip("torch", reason="PyTorch is not installed")
interface = importlib.import_module("torch_interface")
HERE = Path(__file__).parent
BRIEFLY = 0.02
needs_interface = pytest.mark.skipif(not interface.IS_REAL, reason="this PyTorch is older than 2.15")


@pytest.fixture
def make():
    made = []

    def transport(*arguments, **options):
        made.append(interface.new_transport(*arguments, listen="127.0.0.1:0", **options))
        return made[-1]

    yield transport
    for each in made:
        each.close()


@pytest.fixture
def linked(make, lane):
    first, second = make("cpu", transports=lane), make("cpu", transports=lane)
    first.connect(second.bind())
    second.connect(first.bind())
    return first, second


def exposed(transport, tensor):
    descriptor = transport.register_memory(tensor).to_remote_buffer()
    return type(descriptor).deserialize(descriptor.serialize())


def test_the_entry_point_names_the_back_end():
    (entry,) = importlib.metadata.entry_points(group="torch.distributed.transports", name="weft")
    assert entry.load() is importlib.import_module("weft.torch").WeftTransport


@pytest.mark.parametrize(
    ("absent", "words"),
    [(interface.NAME, f"The PyTorch here, {torch.__version__}, lacks"), ("torch", "no PyTorch is installed")],
)
def test_a_pytorch_that_is_too_old_or_missing_is_named(monkeypatch, absent, words):
    for name in [name for name in sys.modules if name.startswith("weft.torch")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, absent, None)
    with pytest.raises(ImportError, match="written for PyTorch 2.15.*" + re.escape(words)):
        importlib.import_module("weft.torch")


def test_each_form_of_a_transfer_has_moved_its_bytes_when_it_completes(linked, lane):
    first, second = linked
    source, target, copy = torch.zeros(3, 300_000, dtype=torch.bfloat16)
    out, back = first.register_memory(source).to_view(), first.register_memory(copy).to_mutable_view()
    remote = pickle.loads(pickle.dumps(exposed(second, target)))
    forms = [
        lambda verb, view: getattr(first, verb)(view, remote),
        lambda verb, view: getattr(first, verb)(view, remote, async_op=True).wait(),
        lambda verb, view: getattr(first, verb)(view, remote, async_op=True).get_future().wait(),
        lambda verb, view: asyncio.run(getattr(first, f"{verb}_async")(view, remote)),
        lambda verb, view: getattr(first, f"{verb}_batch")([(view[:7], remote), (view[7:], remote[7:])]),
        lambda verb, view: asyncio.run(getattr(first, f"{verb}_batch_async")([(view, remote), (view[:0], remote)])),
    ]
    for number, form in enumerate(forms, start=1):
        source.fill_(number)
        form("write", out)
        assert (target == number).all()
        form("read", back)
        assert (copy == number).all()
    assert all(lane in endpoint.explain() for endpoint in first._peers.endpoints.values())


def test_descriptors_choose_among_several_peers_who_each_get_their_notifications(make):
    hub, spokes = make(), [make(name=f"spoke-{number}") for number in range(3)]
    source, targets = torch.arange(12, dtype=torch.uint8), torch.zeros(3, 4, dtype=torch.uint8)
    view, remotes = hub.register_memory(source).to_view(), list(map(exposed, spokes, targets))
    assert not hub.connected()
    for spoke in spokes * 2:
        assert hub.connect(spoke.bind()) == 0
    hub.write_batch([(view.slice(4 * number, 4), remote) for number, remote in enumerate(remotes)])
    assert hub.connected() and torch.equal(targets.flatten(), source)
    hub.write(view[:4], remotes[1], notification=b"written")
    hub.send_notification("spoke-2", b"bare").wait()
    assert spokes[1].wait_notifications() == [(hub.peer_id, b"written")]
    assert asyncio.run(spokes[2].wait_notifications_async()) == [(hub.peer_id, b"bare")]
    assert spokes[0].wait_notifications(timeout=0) == []


def test_closing_ends_a_wait_for_notifications(make):
    transport = make()
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(transport.wait_notifications, timeout=600)
        asyncio.run(transport.close_async())
        with pytest.raises(RuntimeError, match="closed"):
            waiting.result()


def test_unregistering_ends_views_aliases_and_descriptors(linked):
    first, second = linked
    source, target = torch.ones(16), torch.zeros(16)
    view, memory = first.register_memory(source).to_view(), second.register_memory(target)
    alias, old = second.register_memory(target), memory.to_remote_buffer()
    first.write(view[:4], old)
    second.unregister_memory(alias)
    second.unregister_memory(memory)
    with pytest.raises(RuntimeError, match="unregistered"):
        memory.to_view()
    with pytest.raises(RuntimeError) as failure:
        first.write(view, old)
    assert isinstance(failure.value.__cause__, weft.StaleKey) and target.sum() == 1
    first.write(view, exposed(second, target))
    assert target.sum() == 16
    source.set_(torch.ones(16))
    with pytest.raises(RuntimeError, match="storage was replaced"):
        first.write(view, exposed(second, target))


def test_bad_input_is_refused_with_its_cause(make):
    first, second, stranger = make("cpu"), make(), make()
    first.connect(second.bind())
    target = torch.zeros(8, dtype=torch.uint8)
    memory, remote = first.register_memory(torch.ones(16, dtype=torch.uint8)), exposed(second, target)
    view, kind, phases = memory.to_view(0, 8), type(remote), torch.ones(4, dtype=torch.cfloat)
    first.register_memory(phases)
    for error, words, call in [
        (TypeError, "must be a torch.Tensor", lambda: first.register_memory(b"bytes")),
        (ValueError, "contiguous", lambda: first.register_memory(torch.ones(4, 4).t())),
        (ValueError, "contiguous", lambda: first.register_memory(torch.ones(4).to_sparse())),
        (ValueError, "lazy view", lambda: first.register_memory(phases.conj())),
        (ValueError, "empty", lambda: first.register_memory(torch.ones(0))),
        (ValueError, "expected a tensor on cpu", lambda: first.register_memory(torch.ones(4, device="meta"))),
        (ValueError, "CPU or CUDA", lambda: second.register_memory(torch.ones(4, device="meta"))),
        (TypeError, "not registered by this", lambda: second.unregister_memory(memory)),
        (ValueError, "outside", lambda: memory.to_view(17)),
        (ValueError, "exceeds", lambda: remote.slice(4, 5)),
        (ValueError, "step", lambda: view[::2]),
        (ValueError, "does not fit", lambda: first.write(memory.to_view(), remote)),
        (ValueError, "does not fit", lambda: first.write_batch([(view, remote), (view, remote[1:])])),
        (TypeError, "to_mutable_view", lambda: first.read(view, remote)),
        (TypeError, "local_buffer", lambda: first.write(target, remote)),
        (TypeError, "local_buffer", lambda: second.write(view, remote)),
        (TypeError, "remote_buffer", lambda: first.write(view, remote.serialize())),
        (ValueError, "connected peer", lambda: first.write(view, exposed(stranger, target))),
        (ValueError, "key", lambda: first.write(view, kind(remote.peer_id, b"damaged", -1, 0, 8))),
        (RuntimeError, "8", lambda: first.write(view, kind(remote.peer_id, remote.key, -1, 4, 8))),
        (ValueError, "nonnegative", lambda: first.write(view, remote, timeout=-1)),
        (ValueError, "finite", lambda: first.write(view, remote, timeout=float("nan"))),
        (TypeError, "number of seconds", lambda: first.write(view, remote, timeout=timedelta(seconds=1))),
        (ValueError, "zero-byte", lambda: first.write(view[:0], remote, notification=b"x")),
        (TypeError, "must be bytes", lambda: first.write(view, remote, notification="text")),
        (ValueError, "not connected", lambda: first.send_notification("nobody", b"x")),
        (ValueError, "malformed", lambda: kind.deserialize(remote.serialize()[:-1])),
        (ValueError, "different backend", lambda: kind.deserialize(b'{"backend": "nixl"}')),
        (ValueError, "not what bind", lambda: first.connect(b"\xff\x00")),
        (TypeError, "bytes", lambda: first.connect("127.0.0.1:1")),
    ]:
        with pytest.raises(error, match=words):
            call()
    assert not target.any()
    first.close()
    with pytest.raises(RuntimeError, match="closed"):
        first.write(view, remote)


def test_a_secret_of_the_users_is_kept_out_of_the_url_and_no_url_replaces_it(make):
    secret = "random:" + "5" * 64
    first, second = make(secret=secret), make(secret=secret, log="off")
    assert secret.encode() not in second.bind() and first.connect(second.bind()) == 0
    for caller, called in (make(), second), (first, make(log="off")):
        with pytest.raises(RuntimeError, match="secret"):
            caller.connect(called.bind())


def test_a_stopped_peer_times_waits_out_and_a_killed_one_fails_them(make, spawn):
    peer = spawn(
        """
        import sys, torch, torch_interface
        tensor = torch.zeros(4 << 20, dtype=torch.uint8)
        for lane in "shm", "tcp":
            transport = torch_interface.new_transport(listen="127.0.0.1:0", transports=lane)
            print(transport.bind().hex(), transport.register_memory(tensor).to_remote_buffer().serialize().hex())
        sys.stdin.read()
        """,
        PYTHONPATH=os.pathsep.join([str(HERE), *sys.path]),
    )
    sides = []
    for lane in "shm", "tcp":
        url, descriptor = map(bytes.fromhex, peer.stdout.readline().split())
        transport = make(transports=lane, log="off")
        transport.connect(url)
        memory = transport.register_memory(torch.ones(4 << 20, dtype=torch.uint8))
        remote = type(memory.to_remote_buffer()).deserialize(descriptor)
        sides.append((transport, url, memory, remote))

    def stop():
        peer.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, peer.pid, os.WSTOPPED)

    for transport, _, memory, remote in sides:
        stop()
        with pytest.raises(TimeoutError, match="still pending"):
            transport.write(memory.to_view(), remote, timeout=BRIEFLY)
        with pytest.raises(TimeoutError, match="still pending"):
            asyncio.run(transport.write_async(memory.to_view(), remote, timeout=BRIEFLY))
        work = transport.write(memory.to_view(), remote, async_op=True)
        with pytest.raises(TimeoutError):
            work.wait(timedelta(seconds=BRIEFLY))
        with pytest.raises(RuntimeError, match="pending transfers"):
            transport.unregister_memory(memory)
        assert not work.is_completed() and work.exception() is None
        future = work.get_future()
        peer.send_signal(signal.SIGCONT)
        assert future.wait() == [] and work.is_success()
        weft.wait_all(transport._pending.all())  # Those whose waits timed out have gone on.
        copy = torch.zeros(4 << 20, dtype=torch.uint8)
        transport.read(transport.register_memory(copy).to_mutable_view(), remote)
        assert copy.all()

    stop()
    works = [transport.write(memory.to_view(), remote, async_op=True) for transport, _, memory, remote in sides]
    futures = [work.get_future() for work in works]
    closing, _, memory, remote = sides[1]
    closing.write(memory.to_view(), remote, async_op=True)
    with pytest.raises(TimeoutError):
        closing.close(timeout=BRIEFLY)
    with pytest.raises(RuntimeError, match="closed"):
        closing.bind()
    peer.kill()
    for work, future in zip(works, futures, strict=True):
        for wait in work.wait, future.wait:
            with pytest.raises(RuntimeError):
                wait()
        assert isinstance(work.exception().__cause__, weft.PeerLost)
    with pytest.raises(torch.distributed.DistNetworkError):  # For the write that nobody has waited for.
        closing.close()
    transport, _, memory, remote = sides[0]
    with pytest.raises(torch.distributed.DistNetworkError):
        transport.write(memory.to_view(), remote)
    assert not transport.connected()


@pytest.mark.skipif(not can_make_networks(), reason="this kernel lets users make no network namespace")
def test_two_hosts_need_no_secret_by_hand_and_let_no_stranger_in():
    program = """
        import ctypes, json, multiprocessing, os, subprocess, sys, pytest, torch, torch_interface, weft
        ip = sys.argv[1]

        def join(pipe, tensor):
            while b"state UP" not in subprocess.check_output([ip, "link"]):
                pass
            transport = torch_interface.new_transport(transports="tcp", log="off")
            pipe.send((transport.bind(), transport.register_memory(tensor).to_remote_buffer()))
            url, remote = pipe.recv()
            transport.connect(url)
            copy = torch.zeros_like(tensor)
            transport.read(transport.register_memory(copy).to_mutable_view(), remote, notification=b"read")
            assert transport.wait_notifications()[0].payload == b"read"
            return transport, url, copy.unique().tolist()

        def far_host(pipe, near):
            assert ctypes.CDLL(None).unshare(0x40000000) == 0  # CLONE_NEWNET
            setup = f"{ip} link add far type veth peer name near netns {near} && {ip} addr add 10.9.0.2/24 dev far"
            subprocess.run(f"{setup} && {ip} link set far up", shell=True, check=True)
            pipe.send(None)
            transport, _, seen = join(pipe, torch.full([9000], 2))
            pipe.send(seen), pipe.recv()

        pipe, other_end = multiprocessing.Pipe()
        far = multiprocessing.get_context("fork").Process(target=far_host, args=(other_end, os.getpid()), daemon=True)
        far.start(), other_end.close(), pipe.recv()
        subprocess.run(f"{ip} addr add 10.9.0.1/24 dev near && {ip} link set near up", shell=True, check=True)
        transport, url, seen = join(pipe, torch.full([9000], 1))
        assert seen == [2] and pipe.recv() == [1]
        address = json.loads(url)[2]
        assert address.startswith("10.9.0.2:")
        for settings in {}, {"allow": "anyone"}, {"secret": "random:" + "0" * 64}:
            with pytest.raises(weft.ConnectionRefused):
                weft.Worker(weft.Context(**settings)).connect(address).wait()
        pipe.send(None), far.join()
        assert far.exitcode == 0
    """
    command = in_own_network([sys.executable, "-W", "ignore", "-c", textwrap.dedent(program), IP])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(HERE), *sys.path])}
    subprocess.run(command, check=True, timeout=150, env=environment)


@needs_interface
def test_ranks_meet_through_a_store():
    transports, store = importlib.import_module(interface.NAME), torch.distributed.HashStore()
    assert "weft" in transports.available_transports()

    def meet(rank):
        where = {"store": store, "rank": rank, "peer_rank": 1 - rank}
        if hasattr(transports, "new_transport_rank"):
            return transports.new_transport_rank("weft", "cpu", listen="127.0.0.1:0", **where)
        transport = transports.new_transport("weft", "cpu", listen="127.0.0.1:0")
        transport.connect_rank(tag="test", **where)
        return transport

    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(meet, range(2))
    with first, second:
        target = torch.zeros(4)
        work = first.write(first.register_memory(torch.ones(4)).to_view(), exposed(second, target), async_op=True)
        asyncio.run(transports.wait_all([work]))
        assert target.all()


@needs_interface
@pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch finds no GPU")
@pytest.mark.parametrize("lanes", ["shm,cuda_ipc", "tcp"])
def test_transfers_are_ordered_on_a_stream_and_replayed_in_a_graph(make, lanes):
    first, second = make("cuda", transports=lanes), make("cuda", transports=lanes)
    first.connect(second.bind())
    source, target, copy, total = (torch.zeros(1 << 18, device="cuda") for _ in range(4))
    out, back = first.register_memory(source).to_view(), first.register_memory(copy).to_mutable_view()
    remote, stream, graph = exposed(second, target), torch.cuda.Stream(), torch.cuda.CUDAGraph()

    def step():
        source.add_(1)
        first.write_stream(out, remote)
        first.read_stream(back, remote)
        total.add_(copy)

    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        step()
        assert (total.cpu() == 1).all()
    with torch.cuda.graph(graph, stream=stream):
        step()
    graph.replay()
    graph.replay()
    assert (total.cpu() == 1 + 2 + 3).all()


@needs_interface
def test_the_manuals_example_runs():
    examples = re.findall(r"```python\n(.*?)```", (HERE.parents[1] / "docs/pytorch.md").read_text(), re.S)
    on_host = [example for example in examples if not example.startswith("# On a GPU")]
    assert on_host
    subprocess.run(in_own_network([sys.executable, "-c", "\n".join(on_host)]), check=True, timeout=150)
