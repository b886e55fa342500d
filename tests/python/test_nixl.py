"""What `weft.nixl` promises beyond NIXL, or where the real NIXL cannot be run beside it."""

import gc
import importlib.util
import os
import pickle
import re
import signal
import subprocess
import sys
import textwrap
import threading
import weakref
from pathlib import Path

import nixl_programs
import numpy as np
import pytest
import weft
from namespaces import IP, can_make_networks, in_own_network
from nixl_programs import SIZE, finish, notifications, until
from weft import nixl

nixl_programs.nixl = nixl


def agent(name, **parameters):
    made = nixl.nixl_agent(name, nixl.nixl_agent_config(capture_telemetry=True, backends=[]))
    made.create_backend("UCX", {"weft_listen": "127.0.0.1:0", **parameters})
    return made


def register(owner, array):
    return owner.register_memory([(array.ctypes.data, array.nbytes, 0, "")], "DRAM").trim()


def address_of(owner):
    return weft.Context().import_metadata(owner.get_agent_metadata()).address


def test_a_stranger_cannot_notify_and_is_disconnected():
    target, friend = agent("target"), agent("friend")
    friend.add_remote_agent(target.get_agent_metadata())
    with weft.Worker(name="friend") as stranger:
        for note in (b"short", bytes(16) + b"no token"):
            endpoint = stranger.connect(address_of(target)).wait()
            endpoint.notify(note).wait()
            until(lambda endpoint=endpoint: target.get_new_notifs() == {} and not endpoint.alive)
    friend.send_notif("target", b"true")
    assert notifications(target, 1) == {"friend": [b"true"]}


def test_a_connection_that_never_shows_the_token_is_closed(monkeypatch):
    monkeypatch.setattr(nixl._backend, "ADMISSION_TIMEOUT_S", 0.5)
    target, friend = agent("target"), agent("friend")
    friend.add_remote_agent(target.get_agent_metadata())
    with weft.Worker() as stranger:
        assert stranger.connect(address_of(target)).wait().closed().done(within=30)
    friend.send_notif("target", b"still here")
    assert notifications(target, 1) == {"friend": [b"still here"]}


def test_settings_and_the_secret_apply():
    target = agent("target", weft_secret="one")
    with pytest.raises(nixl.nixlBackendError, match="secret"):
        agent("other", weft_secret="two").add_remote_agent(target.get_agent_metadata())
    assert agent("same", weft_secret="one").add_remote_agent(target.get_agent_metadata()) == b"target"
    with pytest.raises(nixl.nixlBackendError, match="WEFT_PATHS"):
        agent("odd", weft_paths="300")


def test_serialised_descriptors_run_no_code():
    with pytest.raises(pickle.UnpicklingError, match="getpid"):
        agent("one").deserialize_descs(pickle.dumps(os.getpid))


def test_damaged_or_foreign_metadata_is_refused_and_harms_no_known_agent():
    here, there = agent("here"), agent("there")
    blob = there.get_agent_metadata()
    here.add_remote_agent(blob)
    with weft.Worker() as worker:
        for odd in (blob[:-9], blob[:20] + bytes([blob[20] ^ 1]) + blob[21:], worker.metadata(worker.listen())):
            with pytest.raises(nixl.nixlMismatchError, match="not the metadata"):
                here.add_remote_agent(odd)
    assert here.check_remote_metadata("there")


def test_errors_name_the_descriptor():
    here, data = agent("here"), np.zeros(4096, np.uint8)
    base = register(here, data)[0][0]
    with pytest.raises(nixl.nixlNotFoundError, match=f"descriptor 1, 2 bytes of DRAM_SEG at {base + 4095:#x}"):
        here.prep_xfer_dlist("", [(base, 1, 0), (base + 4095, 2, 0)], "DRAM")
    for row in [(base, 16, 0, 1 << 63, 3), (base, 16, 0, 1 << 62, 5), (base, 2**64 - 1, 0), (2**64 - 8, 16, 0)]:
        with pytest.raises(nixl.nixlNotFoundError, match="descriptor 0"):
            here.prep_xfer_dlist("", np.array([row], np.uint64), "DRAM")
    mine, theirs = (here.prep_xfer_dlist(name, [(base, 1, 0)], "DRAM") for name in ("", "here"))
    with pytest.raises(nixl.nixlInvalidParamError, match="remote index 1 is 4294967296"):
        here.make_prepped_xfer("READ", mine, [0, 0], theirs, np.array([0, 1 << 32]))
    handle = here.make_prepped_xfer("READ", mine, [0], theirs, [0])
    handle.release()
    mine.release()
    for call in (lambda: here.transfer(handle), lambda: here.make_prepped_xfer("READ", mine, [0], theirs, [0])):
        with pytest.raises(nixl.nixlInvalidParamError, match="released"):
            call()


def test_indices_may_be_any_row_of_integers():
    here, data = agent("here"), np.arange(16, dtype=np.uint8)
    base = register(here, data)[0][0]
    mine, theirs = (here.prep_xfer_dlist(name, nixl_programs.pages(base, 1, 16), "DRAM") for name in ("", "here"))
    for make in (tuple, bytes, lambda row: np.repeat(row, 2)[::2], np.int16, lambda row: np.array(row, ">i4")):
        data[:3] = 0
        finish(here, here.make_prepped_xfer("READ", mine, range(3), theirs, make([9, 15, 8])))
        assert data[:3].tolist() == [9, 15, 8]
    for wrong in (np.int32([0, -1]), np.uint32([0, 1 << 31]), np.int64([0, -(1 << 32)]), [0, 16]):
        with pytest.raises(nixl.nixlInvalidParamError, match=f"local index 1 is {wrong[1]}, in a list of 16"):
            here.make_prepped_xfer("READ", mine, wrong, theirs, [2, 3])


def test_notifications_keep_their_order_behind_a_large_one(lane):
    here, there = agent("here", weft_transports=lane), agent("there", weft_transports=lane)
    here.add_remote_agent(there.get_agent_metadata())
    sent = [bytes([number]) * size for number, size in enumerate([1, 70_000, 2, 0, 200_000, 70_000, 3])]
    for notification in sent:
        here.send_notif("there", notification)
    assert notifications(there, len(sent)) == {"here": sent}


def test_an_agent_that_holds_its_own_handle_is_collected():
    here, data = agent("here"), np.zeros((2, 8), np.uint8)
    here.handle = here.initialize_xfer("WRITE", register(here, data[0]), register(here, data[1]), "here")
    finish(here, here.handle)
    worker = here.weft_worker
    del here
    gc.collect()
    with pytest.raises(weft.Closed):
        worker.notes()


@pytest.mark.parametrize("is_regular", [True, False])
def test_a_long_list_is_prepared_without_a_call_for_each_descriptor(is_regular):
    here, layers, count = agent("here"), [np.zeros(SIZE, np.uint8) for _ in range(4)], 200_000
    bases = np.array([register(here, layer)[0][0] for layer in layers])
    random, rows = np.random.default_rng(0), np.zeros((count, 3), np.int64)
    rows[:, 0] = bases[np.arange(count) % 4] + (
        np.arange(count) // 4 * 16 if is_regular else random.integers(0, SIZE // 2, count)
    )
    rows[:, 1] = 16 if is_regular else random.integers(1, 50_000, count)
    here.prep_xfer_dlist("", rows[:1], "DRAM")  # NumPy imports some of its modules at first use.
    calls = []
    sys.setprofile(lambda *_: calls.append(None))
    try:
        here.prep_xfer_dlist("", rows, "DRAM")
    finally:
        sys.setprofile(None)
    assert len(calls) < count / 100


@pytest.mark.parametrize("is_allocated", [False, True])
def test_deregistered_memory_is_out_of_reach_and_sends_no_notification(lane, is_allocated):
    here, there = agent("here", weft_transports=lane), agent("there", weft_transports=lane)
    source = np.ones(SIZE, np.uint8)
    target = np.frombuffer(there.weft_allocate(2 * SIZE), np.uint8)[SIZE:] if is_allocated else np.zeros_like(source)
    registered = there.register_memory([(target.ctypes.data, SIZE, 0, "")], "DRAM")
    here.add_remote_agent(there.get_agent_metadata())
    handle = here.initialize_xfer("WRITE", register(here, source), registered.trim(), "there")
    finish(here, handle)
    assert target.all()
    target[:] = 0
    there.deregister_memory(registered)
    with pytest.raises(nixl.nixlBackendError):
        finish(here, handle, b"x" * 100_000)
    here.send_notif("there", b"after")
    assert notifications(there, 1) == {"here": [b"after"]} and not target.any()


SERVER = """
    import sys, numpy as np
    from weft import nixl
    agent, data = nixl.nixl_agent("server", nixl.nixl_agent_config(backends=[])), np.ones(1 << 20, np.uint8)
    agent.create_backend("UCX", {"weft_listen": "127.0.0.1:0"})
    descs = agent.register_memory([(data.ctypes.data, data.nbytes, 0, "")], "DRAM").trim()
    print(agent.get_agent_metadata().hex(), agent.get_serialized_descs(descs).hex())
    sys.stdin.read()
"""


def add_server(here, server):
    metadata, descs = map(bytes.fromhex, server.stdout.readline().split())
    here.add_remote_agent(metadata)
    return here.deserialize_descs(descs)


def stop(server):
    server.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, server.pid, os.WSTOPPED)


def test_nothing_lands_after_a_release(spawn):
    here, server, data = agent("here", weft_transports="tcp"), spawn(SERVER), np.zeros((2, SIZE), np.uint8)
    theirs = add_server(here, server)
    stop(server)
    handle = here.initialize_xfer("READ", register(here, data[0]), theirs, "server")
    assert here.transfer(handle) == "PROC"
    handle.release()
    server.send_signal(signal.SIGCONT)
    finish(here, here.initialize_xfer("READ", register(here, data[1]), theirs, "server"))
    assert data[1].all() and not data[0].any()


def test_nothing_lands_in_deregistered_memory_and_other_transfers_go_on(spawn, monkeypatch):
    monkeypatch.setattr(nixl._backend, "_CLOSE_TIMEOUT_S", 0.05)
    here, server, data = agent("here", weft_transports="tcp"), spawn(SERVER), np.zeros((2, SIZE), np.uint8)
    theirs = add_server(here, server)
    registered = [here.register_memory([(row.ctypes.data, SIZE, 0, "")], "DRAM") for row in data]
    stop(server)
    dropped, other = (here.initialize_xfer("READ", descs.trim(), theirs, "server") for descs in registered)
    assert here.transfer(dropped) == here.transfer(other) == "PROC"
    del dropped
    here.deregister_memory(registered[0])
    server.send_signal(signal.SIGCONT)
    until(lambda: here.check_xfer_state(other) == "DONE")
    finish(here, other)
    assert data[1].all() and not data[0].any()


def test_deregistering_lets_a_transfer_finish_and_refuses_the_next(spawn, monkeypatch):
    monkeypatch.setattr(nixl._backend, "_CLOSE_TIMEOUT_S", 60)
    here, server, data = agent("here", weft_transports="tcp"), spawn(SERVER), np.zeros(SIZE, np.uint8)
    theirs, registered = add_server(here, server), here.register_memory([(data.ctypes.data, SIZE, 0, "")], "DRAM")
    stop(server)
    handle = here.initialize_xfer("READ", registered.trim(), theirs, "server")
    here.transfer(handle)
    threading.Timer(0.1, server.send_signal, [signal.SIGCONT]).start()
    here.deregister_memory(registered)
    assert here.check_xfer_state(handle) == "DONE" and data.all()
    with pytest.raises(nixl.nixlNotFoundError, match="not registered"):
        finish(here, handle)


def test_a_transfer_is_done_only_when_its_large_notification_needs_the_sender_no_more():
    here, there, data = agent("here"), agent("there"), np.zeros((2, 8), np.uint8)
    theirs, notification = register(there, data[0]), b"x" * (1 << 20)
    here.add_remote_agent(there.get_agent_metadata())
    finish(here, here.initialize_xfer("WRITE", register(here, data[1]), theirs, "there"), notification)
    here.weft_worker.close()
    assert notifications(there, 1) == {"here": [notification]}


def test_an_agent_keeps_a_tensors_memory_until_it_is_deregistered():
    tensor, here = pytest.importorskip("torch", reason="PyTorch is not installed").zeros(4), agent("here")
    storage, registered = weakref.ref(tensor.untyped_storage()), here.register_memory(tensor)
    del tensor
    assert storage() is not None
    here.deregister_memory(registered)
    assert storage() is None


def test_a_restarted_agent_can_be_added_under_its_old_name(spawn, lane):
    here, data = agent("here", weft_transports=lane), np.zeros(SIZE, np.uint8)
    mine = register(here, data)
    for _ in range(2):
        server, data[:] = spawn(SERVER), 0
        finish(here, here.initialize_xfer("READ", mine, add_server(here, server), "server"))
        assert data.all() and here.weft_is_connected("server") and not here.weft_is_connected("stranger")
        server.kill()
        until(lambda: not here.weft_is_connected("server"))


def test_a_notification_leaves_although_its_sender_exits_at_once(run, lane):
    here = agent("here", weft_transports=lane)
    run(
        """
        import sys
        from weft import nixl
        agent = nixl.nixl_agent("brief", nixl.nixl_agent_config(backends=[]))
        agent.create_backend("UCX", {"weft_listen": "127.0.0.1:0"})
        agent.send_notif(agent.add_remote_agent(bytes.fromhex(sys.argv[1])), b"bye")
        """,
        here.get_agent_metadata().hex(),
    )
    assert notifications(here, 1) == {"brief": [b"bye"]}


def test_an_agent_that_goes_as_a_peer_comes_prints_no_traceback(monkeypatch):
    raised, may_go_on, has_gone_on = [], threading.Event(), threading.Event()
    monkeypatch.setattr(sys, "excepthook", lambda *error: raised.append(error))
    host, guest = agent("host"), agent("guest")
    with weft.Worker() as other:
        # All workers share one thread for their callbacks, so this holds the host's back.
        other.receive(1).timeout(0).add_done_callback(lambda _: may_go_on.wait(30))
        guest.add_remote_agent(host.get_agent_metadata())
        until(lambda worker=host.weft_worker: worker.metrics().endpoints)
        del host
        may_go_on.set()
        other.receive(1).timeout(0).add_done_callback(lambda _: has_gone_on.set())
        assert has_gone_on.wait(30) and not raised


def test_agents_that_come_and_go_leave_nothing(lane):
    def resources():
        gc.collect()
        return [len(list(Path("/proc/self", folder).iterdir())) for folder in ("fd", "task")]

    def visit():
        guest = agent("guest", weft_transports=lane)
        guest.send_notif(guest.add_remote_agent(host.get_agent_metadata()), b"hello")
        host.send_notif(host.add_remote_agent(guest.get_agent_metadata()), b"hello")
        notifications(host, 1)
        host.remove_remote_agent("guest")

    host = agent("host", weft_transports=lane)
    visit()
    before = resources()
    for _ in range(10):
        visit()
    until(lambda: not host.weft_worker.metrics().endpoints)
    until(lambda: all(now <= then for now, then in zip(resources(), before, strict=True)))


@pytest.mark.skipif(not can_make_networks(), reason="this kernel lets users make no network namespace")
def test_metadata_alone_reaches_an_agent_on_another_host():
    server = textwrap.dedent(SERVER).replace('{"weft_listen": "127.0.0.1:0"}', "{}")
    client = """
        import os, subprocess, sys, numpy as np
        from weft import nixl
        ip, server = sys.argv[1:]
        setup = f'{ip} link add far type veth peer name near netns {os.getpid()} && {ip} addr add 10.9.0.2/24 dev far'
        setup += f' && {ip} link set far up && exec "$@"'
        pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        command = ["unshare", "-n", "sh", "-c", setup, "sh", sys.executable, "-uc", server]
        with subprocess.Popen(command, **pipes) as far:
            metadata, descs = map(bytes.fromhex, far.stdout.readline().split())
            subprocess.run(f"{ip} addr add 10.9.0.1/24 dev near && {ip} link set near up", shell=True, check=True)
            agent, data = nixl.nixl_agent("client"), np.zeros(1 << 20, np.uint8)
            mine = agent.register_memory([(data.ctypes.data, data.nbytes, 0, "")], "DRAM").trim()
            name = agent.add_remote_agent(metadata)
            handle = agent.initialize_xfer("READ", mine, agent.deserialize_descs(descs), name)
            agent.transfer(handle)
            agent.weft_wait(handle, 60)
            assert agent.check_xfer_state(handle) == "DONE" and data.all()
    """
    command = ["env", "WEFT_SECRET=on both hosts", sys.executable, "-c", textwrap.dedent(client), IP, server]
    subprocess.run(in_own_network(command), check=True, timeout=150)


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="PyTorch is not installed")
@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_vram_is_read_and_written(device):
    torch = importlib.import_module("torch")
    if not torch.cuda.is_available():
        pytest.skip("PyTorch finds no GPU")
    here, there = agent("here"), agent("there")
    theirs = [torch.randn(64, 4096, device="cuda") for _ in range(4)]
    mine = [torch.zeros(64, 4096, device=device) for _ in range(4)]
    torch.cuda.synchronize()
    here.register_memory(mine)
    assert there.register_memory(theirs).getType() == nixl.VRAM_SEG
    here.add_remote_agent(there.get_agent_metadata())
    local = here.prep_xfer_dlist("", [page for layer in mine for page in layer])
    rows = np.array([(layer.data_ptr(), 16384, layer.get_device(), 16384, 64) for layer in theirs], np.uint64)
    remote = here.prep_xfer_dlist("there", rows, "VRAM")
    first, second = ((np.arange(4)[:, None] * 64 + blocks).ravel() for blocks in ([3, 9, 4], [60, 0, 17]))
    finish(here, here.make_prepped_xfer("READ", local, first, remote, second))
    finish(here, here.make_prepped_xfer("WRITE", local, first, remote, first, b"written"))
    assert notifications(there, 1) == {"here": [b"written"]}
    for near, far in zip(mine, theirs, strict=True):
        assert torch.equal(near[[3, 9, 4]].cuda(), far[[60, 0, 17]]) and torch.equal(far[[3, 9, 4]], far[[60, 0, 17]])
        assert near.count_nonzero() <= 3 * 4096


def test_the_manuals_examples_run():
    manual = (Path(__file__).resolve().parents[2] / "docs/nixl.md").read_text()
    examples = re.findall(r"```python\n(.*?)```", manual, re.S)
    assert examples
    subprocess.run(in_own_network([sys.executable, "-c", "\n".join(examples)]), check=True, timeout=150)
