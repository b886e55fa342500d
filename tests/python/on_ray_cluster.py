"""What test_ray.py runs on two nodes. The cases share their actors, since each takes seconds to import PyTorch."""

import asyncio
import contextlib
import gc
import os
import pickle
import re
import signal
import subprocess
import sys
import time
import traceback
from pathlib import Path
from unittest import mock

import pytest
import ray
import ray_payloads
import torch
import weft.ray
from ray.exceptions import GetTimeoutError, RayActorError, RayDirectTransportError, RayTaskError
from ray.experimental import set_target_device_for_ref, set_target_for_ref
from ray_payloads import assert_same, every_kind, not_plain

LARGE = 64 << 20


# Neither class names Weft, so nothing but the transport brings it back after a restart.
@ray.remote(resources={"node1": 1}, max_restarts=1, max_concurrency=2)
class Threaded:
    @ray.method(tensor_transport="weft")
    def send(self, make):
        return make()

    def apply(self, function, *values):
        return function(*values)


@ray.remote(resources={"node0": 1}, max_restarts=1)
class Async:
    @ray.method(tensor_transport="weft")
    async def send(self, make):
        await asyncio.sleep(0)
        return make()

    async def apply(self, function, *values):
        return function(*values)


def on(actor, function, *values):
    return ray.get(actor.apply.options(max_task_retries=-1).remote(function, *values))


def exchange():
    return sys.modules["weft.ray._cluster"].exchange()


def lanes():
    return {re.search(r"lane (\w+)", each.wait().explain())[1] for each in exchange()._connections.values()}


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def nested():
    kinds = every_kind()
    return {"all": kinds, "again": (kinds[0], {"deep": [kinds[-1], "text", 3]}), "odd": not_plain()}


def large():
    return torch.arange(LARGE // 8)


def check(make):
    return lambda got: assert_same(got, make())


def bytes_received():
    return int(re.search(r"eth0: *(\d+)", Path("/proc/net/dev").read_text())[1])


@contextlib.contextmanager
def in_mid_transfer():
    """Gives a call of `near`, which has received a part of its argument over a link that would take a minute."""
    network = os.open(f"/proc/{on(far, os.getpid)}/ns/net", os.O_RDONLY)

    def shape(rule):
        command = ["nsenter", f"--net=/proc/self/fd/{network}", "tc", "qdisc", *rule.split()]
        return subprocess.run(command, pass_fds=[network], check=False).returncode == 0

    sent = far.send.remote(large)
    ray.wait([sent], fetch_local=False)
    if not shape("add dev eth0 root tbf rate 8mbit burst 64k latency 20ms"):
        pytest.skip("this kernel cannot slow a link down with tbf")
    try:
        before, call = bytes_received(), near.apply.remote(len, sent)
        wait_until(lambda: bytes_received() > before + (512 << 10))
        yield call, sent
    finally:
        assert shape("del dev eth0 root")
        os.close(network)


def case_the_manuals_example():
    root = Path(__file__).parents[2]
    example = re.search(r"```python\n(.*?)```", (root / "docs/ray.md").read_text(), re.S)[1]
    assert example in (root / "README.md").read_text()
    exec(example, {"__name__": "__main__"})


def case_every_kind_crosses_nodes_over_tcp_in_both_directions():
    on(near, check(nested), far.send.remote(nested))
    on(far, check(nested), near.send.remote(nested))
    assert on(near, lanes) == on(far, lanes) == {"tcp"}


def case_within_a_node_it_takes_shared_memory():
    assert_same(ray.get(near.send.remote(nested)), nested())
    assert lanes() == {"shm"}


def case_a_value_without_tensors_arrives():
    assert on(near, lambda got: got, far.send.remote(lambda: ["text"])) == ["text"]


def case_one_object_reaches_many_receivers_many_times():
    def make():
        return [torch.arange(1 << 15), torch.ones(3)]

    sent = far.send.remote(make)
    ray.get([actor.apply.remote(check(make), sent) for actor in (near, near, near)])
    assert_same(ray.get([sent, far.send.remote(make), sent]), [make()] * 3)


def case_put_and_get():
    tensor = torch.arange(100)
    first, second = (ray.put([tensor], _tensor_transport="weft") for _ in range(2))
    del first
    on(far, check(lambda: [tensor]), second)
    on(far, lambda refs: assert_same(ray.get(refs[0]), [tensor]), [second])
    (theirs,) = on(far, lambda: [ray.put(torch.ones(5), _tensor_transport="weft")])
    assert_same(ray.get(theirs), torch.ones(5))


def case_targets_are_filled():
    sent, targets = far.send.remote(lambda: [torch.ones(2, 3).T, torch.tensor(4)]), [torch.zeros(3, 2), torch.tensor(0)]
    set_target_for_ref(sent, targets)
    assert all(got is target for got, target in zip(ray.get(sent), targets, strict=True))
    set_target_device_for_ref(sent, "cpu")
    assert_same([ray.get(sent), targets], [[torch.ones(3, 2), torch.tensor(4)]] * 2)


def case_a_stranger_is_refused():
    address, secret = on(far, lambda: (exchange()._origin[0], exchange()._secret))
    assert address.startswith("10.77.0.2:")
    for settings in {}, {"secret": exchange()._secret}, {"allow": "anyone"}:
        with pytest.raises(weft.ConnectionRefused):
            weft.Worker(weft.Context(**settings)).connect(address).wait()
    weft.Worker().connect(address, secret=secret).wait()


def case_it_encrypts_where_ray_does_and_keeps_to_the_users_settings():
    def made_with(**variables):
        with mock.patch.dict(os.environ, variables):
            made = weft.ray._cluster._make_exchange("127.0.0.1")
        return made.worker.context.settings()["WEFT_NETWORK"].value, made._secret is not None

    assert made_with() == ("trusted", True)
    assert made_with(RAY_USE_TLS="1") == made_with(WEFT_NETWORK="untrusted") == ("untrusted", True)
    assert made_with(WEFT_SECRET="the user's own") == ("untrusted", False)


def case_only_the_transfer_that_ray_names_is_called_off():
    transport, fetch = weft.ray.WeftTransport(), mock.Mock()
    earlier, current = (transport.get_communicator_metadata(None, None) for _ in range(2))

    def wait(seconds):
        transport.abort_transport("object", earlier)
        assert not fetch.cancel.called
        transport.abort_transport("object", pickle.loads(pickle.dumps(current)))

    fetch.wait = wait
    transport.wait_fetch_complete(weft.ray._transport.Request("object", [], fetch, current))
    assert fetch.cancel.called


def case_what_cannot_be_sent_gives_the_receiver_an_error():
    def without_memory():
        tensor = torch.ones(4)
        tensor.untyped_storage().resize_(0)
        return tensor

    with pytest.raises(RayTaskError, match=r"their sender could not offer them.*resized to 0"):
        on(near, len, far.send.remote(without_memory))


def case_registrations_go_with_their_references():
    def held():
        gc.collect()  # A traceback of an earlier case may hold a reference.
        return len(exchange()._offered)

    for step in range(int(os.environ.get("TEST_TRANSFERS", "50"))):
        sent = far.send.remote(lambda value=step: torch.full([1 << 14], value))
        assert on(near, lambda got: got[-1].item(), sent) == step
    assert on(far, held) > 0
    del sent
    wait_until(lambda: on(far, held) == on(near, held) == held() == 0)


def case_a_receiver_is_killed_in_mid_transfer_and_restarts():
    victim = on(near, os.getpid)
    with in_mid_transfer() as (call, sent):
        os.kill(victim, signal.SIGKILL)
    with pytest.raises(RayActorError):
        ray.get(call)
    assert on(near, os.getpid) != victim
    on(near, check(large), sent)


def case_a_sender_is_killed_in_mid_transfer_and_restarts():
    victim = on(far, os.getpid)
    with in_mid_transfer() as (call, sent):
        with pytest.raises(GetTimeoutError):
            ray.get(sent, timeout=0.2)
        os.kill(victim, signal.SIGKILL)
    with pytest.raises(RayTaskError, match=r"Weft could not fetch.*PeerLost.*may have died"):
        ray.get(call)
    assert on(far, os.getpid) != victim
    on(near, check(large), far.send.remote(large))
    with pytest.raises(RayDirectTransportError, match="may have died"):
        ray.get(sent)


if __name__ == "__main__":
    ray.cloudpickle.register_pickle_by_value(ray_payloads)
    ray.init(logging_level="ERROR")
    far, near = Threaded.remote(), Async.remote()
    for name, case in list(globals().items()):
        if name.startswith("case_"):
            try:
                case()
                print(f"\n{name} passed", flush=True)
            except pytest.skip.Exception as reason:
                print(f"\n{name} skipped: {reason}", flush=True)
            except (Exception, pytest.fail.Exception):
                traceback.print_exc()
