"""Weight sync: what arrives across unequal sharding, what is refused, and what failures and relays do to it."""

import collections
import dataclasses
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import namespaces
import pytest
import weft

torch = pytest.importorskip("torch")

from weft import weights  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
HERE = Path(__file__).parent
FOR_EVER = 1000  # As patience, so that a busy machine does not change who reads from whom.
STEP = 256 << 10


def eight_steps(version):
    """No two items are equal, within a version or between two."""
    items = torch.arange(8 * STEP // 4.0) + version * 8 * STEP // 4
    return {f"layer.{number}": layer for number, layer in enumerate(items.view(8, 256, 256))}


def serve_as_publisher(pipe, lane):
    with weights.Publisher(listen="127.0.0.1:0", settings={"transports": lane}) as publisher:
        publisher.publish(eight_steps(1))
        pipe.send(publisher.handle)
        pipe.recv()


def serve_as_relay(pipe, lane, handle, stops_at):
    """Its pull goes no further than that many bytes, which its worker passes on."""

    def progress(done, total):
        if done == stops_at:
            pipe.send(reader.address)
            pipe.recv()

    with weights.Reader(handle, settings={"transports": lane}) as reader:
        reader.pull(eight_steps(0), progress=progress)


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    """Of the tensors that the test makes."""
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("PyTorch finds no GPU")
    with torch.device(request.param):
        yield request.param


@pytest.fixture(autouse=True)
def _small_steps_and_one_thread(monkeypatch):
    monkeypatch.setattr(weights._store, "_LEAST_STEP", STEP)
    monkeypatch.setattr(weights._node, "SILENCE", 0.05)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def make(request, monkeypatch):
    """Makes publishers and readers on loopback."""
    nodes = []
    if "lane" in request.fixturenames:
        monkeypatch.setenv("WEFT_TRANSPORTS", request.getfixturevalue("lane"))

    def publisher(*handle, **options):
        nodes.append(weights.Publisher(*handle, listen="127.0.0.1:0", **options))
        return nodes[-1]

    def reader(source, **options):
        nodes.append(weights.Reader(getattr(source, "handle", source), **{"patience": FOR_EVER} | options))
        return nodes[-1]

    def ranks(count, **options):
        first = publisher(ranks=count, **options)
        return [first, *(publisher(first.handle, rank=rank, **options) for rank in range(1, count))]

    yield SimpleNamespace(publisher=publisher, reader=reader, ranks=ranks)
    for node in reversed(nodes):
        node.close()


@pytest.fixture
def start(lane):
    """Runs a function in a process, and gives that and its first word. A fork need not import PyTorch."""
    context, started = multiprocessing.get_context("fork"), []

    def start_one(function, *arguments):
        here, there = context.Pipe()
        process = context.Process(target=function, args=(there, lane, *arguments), daemon=True)
        process.start()
        there.close()
        started.append((process, here))
        return process, here.recv()

    yield start_one
    for process, _ in started:
        process.kill()
        process.join()


def end(process, how):
    os.kill(process.pid, how)
    if how == signal.SIGKILL:
        process.join()
    else:
        os.waitpid(process.pid, os.WUNTRACED)


def same(state, expected):
    return state.keys() == expected.keys() and all(torch.equal(state[name], expected[name]) for name in expected)


def zeros_like(state):
    return {name: torch.zeros_like(tensor) for name, tensor in state.items()}


def bytes_read(*readers):
    """By the address of the process that sent them, as Weft counts them."""
    counts = collections.Counter()
    for endpoint in (endpoint for reader in readers for endpoint in reader.worker.metrics().endpoints):
        counts[endpoint.peer] += sum(row.bytes for row in endpoint.operations if row.kind == "read")
    return counts


def once(action):
    """As progress, it acts after the first step."""
    left = [action]
    return lambda *_: left and left.pop()()


def tied_model(seed):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Embedding(4096, 64), torch.nn.BatchNorm1d(64), torch.nn.Linear(64, 4096))
    model[2].weight = model[0].weight
    return model


@pytest.mark.parametrize("staged", [None, True, False])
def test_a_running_module_follows_the_trainer_in_place(make, lane, staged, device):
    trainer, model, publisher = tied_model(1), tied_model(2).eval(), make.publisher()
    reader, inputs, address = make.reader(publisher, staged=staged), torch.arange(5), model[0].weight.data_ptr()
    assert reader.latest() is None
    for version in (1, 2, 3):
        trainer.train()(inputs)
        expected = trainer.eval()(inputs)
        assert publisher.publish(trainer) == version == reader.latest()
        with torch.no_grad():
            trainer[0].weight.add_(1)  # The optimizer does not wait.
        assert reader.pull(model) == version == reader.version
        assert torch.equal(model(inputs), expected) and model[0].weight.data_ptr() == address
    assert (
        3 < bytes_read(reader)[publisher.address] / model[0].weight.nbytes < 3.2
    )  # The tied weight came once each time.

    model[2].bias.data = torch.zeros(4096)
    reader.pull(model)
    assert torch.equal(model(inputs), expected)


@pytest.mark.parametrize("snapshot", [True, False])
@pytest.mark.parametrize("staged", [True, False])
def test_any_dtype_and_any_strides(make, staged, snapshot, device):
    def state(fill):
        return {
            "transposed": fill(5, 7).T,
            "columns": fill(6, 9)[1:, 2:8:2],
            "channels_last": fill(2, 3, 4, 5).to(memory_format=torch.channels_last),
            "scalar": fill(()),
            "empty": fill(0, 3),
            "flags": fill(9) > 0,
            "bf16": fill(3).bfloat16(),
            "complex": fill(3).cfloat(),
            "fp8": fill(8).to(torch.float8_e4m3fn),
        }

    torch.manual_seed(0)
    published, publisher = state(torch.randn), make.publisher(snapshot=snapshot)
    publisher.publish(published)
    with torch.inference_mode():
        alike = state(torch.zeros)
    for model in (alike, {name: torch.zeros(value.shape, dtype=value.dtype) for name, value in published.items()}):
        with make.reader(publisher, staged=staged) as reader:
            reader.pull(model)
        assert all(model[name].tolist() == published[name].tolist() for name in published)


@pytest.mark.parametrize("staged", [None, True, False])
def test_every_bit_arrives_even_of_a_nan(make, staged, device):
    bits = torch.arange(1 << 16).short().repeat(1 << (8 if device == "cuda" else 0))
    publisher, model = make.publisher(), {name: torch.zeros(len(bits), dtype=torch.bfloat16) for name in "abc"}
    publisher.publish({name: bits.roll(ord(name)).view(torch.bfloat16) for name in model})
    make.reader(publisher, staged=staged).pull(model)
    assert all(torch.equal(tensor.view(torch.int16), bits.roll(ord(name))) for name, tensor in model.items())


@pytest.mark.parametrize("staged", [None, True, False])
def test_a_tensor_that_is_turned_in_place_between_pulls(make, staged, device):
    publisher, trainer, model = make.publisher(), {"w": torch.arange(9).view(3, 3)}, {"w": torch.arange(9).view(3, 3)}
    reader = make.reader(publisher, staged=staged)
    for turned in (trainer, model, trainer):
        turned["w"].data = turned["w"].T
        publisher.publish(trainer)
        reader.pull(model)
        assert same(model, trainer)


@pytest.mark.parametrize("settings", [{}, {"paths": 1}], ids=["by_weft", "by_pytorch"])
def test_tensors_that_come_again_are_copied_alike_and_not_kept_alive(make, connect, settings):
    def state(version):
        items = torch.arange(8 * STEP // 4.0) + version * 8 * STEP // 4
        long, turned, wide, odd = (part.clone() for part in items.split([STEP, STEP // 2, STEP // 2 - 7, 7]))
        return {"long": long, "turned": turned.view(256, -1).T, "wide": wide.double(), "odd": odd[1:]}

    trainer, model = state(0), state(0)
    publisher = make.publisher(dtype={"wide": torch.float32}, settings=settings)
    reader = make.reader(publisher, cast=True, settings=settings)
    for version in range(1, 6):
        if version == 4:
            trainer["long"].data, model["long"].data = trainer["long"].clone(), model["long"].clone()
        torch._foreach_copy_(list(trainer.values()), list(state(version).values()))
        publisher.publish(trainer)
        writes = model["long"]._version
        assert reader.pull(model) == version and same(model, state(version))
        assert model["long"]._version > writes  # Autograd knows.
    has_route = "shm peer copies" in connect(**settings).peer.explain()
    assert publisher._loopback.is_usable == reader._loopback.is_usable == has_route  # A failure would end its use.
    storages = [weakref.ref(each.pop("long").untyped_storage()) for each in (trainer, model)]
    assert not any(storage() is not None for storage in storages)


def tensor_parallel(whole, rank, ranks, scale):
    """As an inference engine holds them: Q, K and V in one tensor, a padded vocabulary, and a split by columns."""
    vocabulary = whole["embed"].chunk(ranks)[rank]
    tensors = {
        "qkv": torch.cat([whole[name].chunk(ranks)[rank] for name in "qkv"]),
        "gate_up": torch.cat([half.chunk(ranks)[rank] for half in whole["gate_up"].chunk(2)]),
        "out": whole["out"].chunk(ranks, 1)[rank],
        "embed": torch.cat([vocabulary, torch.zeros(-(-11 // ranks) - len(vocabulary), 6)]),
        "norm": whole["norm"],
    }
    tensors = {name: tensor * scale for name, tensor in tensors.items()}
    return tensors, {
        **weights.fused(tensors["qkv"], {"q": 24, "k": 12, "v": 12}, 0, rank, ranks),
        "gate_up": weights.split(tensors["gate_up"], 0, rank, ranks, size=(12, 12)),
        "out": weights.split(tensors["out"], -1, rank, ranks),
        "embed": weights.split(tensors["embed"], 0, rank, ranks, size=11),
        "norm": tensors["norm"],
    }


@pytest.mark.parametrize("staged", [True, False])
@pytest.mark.parametrize(("trainers", "readers"), [(1, 4), (3, 2), (2, 3), (4, 1)])
def test_tensor_parallel_slices_of_other_widths(make, trainers, readers, staged, device):
    torch.manual_seed(0)
    shapes = {"q": (24, 6), "k": (12, 6), "v": (12, 6), "gate_up": (24, 6), "out": (6, 24), "embed": (11, 6), "norm": 6}
    whole, ranks = {name: torch.randn(shape) for name, shape in shapes.items()}, make.ranks(trainers)
    for rank, publisher in enumerate(ranks):
        publisher.publish(tensor_parallel(whole, rank, trainers, 1)[1])
    for rank in range(readers):
        tensors, described = tensor_parallel(whole, rank, readers, 0)
        make.reader(ranks[0], staged=staged).pull(described)
        assert same(tensors, tensor_parallel(whole, rank, readers, 1)[0])


@pytest.mark.skipif(not namespaces.can_make_networks(), reason="this kernel lets users make no network namespace")
def test_dtensors_and_fsdp2_on_four_ranks_and_the_manuals_examples(tmp_path):
    arguments = HERE / "weights_programs.py", tmp_path / "meeting", HERE.parents[1] / "docs/weights.md"
    command = namespaces.in_own_network([sys.executable, *arguments])
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    ended = subprocess.run(command, capture_output=True, text=True, timeout=150, env=environment, check=False)
    assert (ended.returncode, ended.stdout.count("done")) == (0, 4), ended.stderr


@pytest.mark.parametrize("staged", [True, False])
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"c": torch.zeros(1)}, 'Not published: "c"'),
        ({"b": None}, 'Not in the model: "b"'),
        ({"b": torch.zeros(3, 2)}, r'"b" is \(3, 2\) here and \(2, 3\) there'),
        ({"b": torch.zeros(2, 3).bfloat16()}, "torch.bfloat16 here and torch.float32 there.*cast=True"),
    ],
)
def test_a_model_that_does_not_fit_is_left_alone(make, staged, change, cause):
    publisher, fitting = make.publisher(), {"a": torch.zeros(4), "b": torch.zeros(2, 3)}
    publisher.publish({name: tensor + 1 for name, tensor in fitting.items()})
    model = {name: tensor for name, tensor in (fitting | change).items() if tensor is not None}
    reader = make.reader(publisher, staged=staged)
    with pytest.raises(weights.Mismatch, match=cause):
        reader.pull(model)
    assert not any(tensor.any() for tensor in model.values()) and reader.version is None
    assert reader.pull(fitting) == 1 and fitting["b"].all()


def test_ranks_that_do_not_make_a_whole(make):
    first, second = make.ranks(2)
    reader, model = make.reader(first), {"w": torch.zeros(6)}
    for publisher in (first, second):
        publisher.publish({"w": weights.split(torch.ones(3), 0, 0, 2)})
    with pytest.raises(weights.Mismatch, match=r'none of the publisher\'s 2 ranks has "w"\[3:6\]'):
        reader.pull(model)
    first.publish({"w": torch.ones(4)})
    second.publish({"w": torch.ones(2)})
    with pytest.raises(weights.Mismatch, match=r'rank 1 published "w" .* \(2,\)'):
        reader.pull(model)
    assert not model["w"].any()
    with pytest.raises(weft.InvalidArgument, match="rank 1 has joined already"):
        make.publisher(first.handle, rank=1)


def test_converting_and_passing_over(make, device):
    trained = {"w": torch.linspace(0, 1, 9), "count": torch.tensor([300_001]), "value_head": torch.ones(1)}
    for publishing, reading in (({"dtype": torch.bfloat16}, {}), ({}, {"cast": True})):
        publisher = make.publisher(**publishing)
        publisher.publish(trained)
        model = {"w": torch.zeros(9).bfloat16(), "count": torch.tensor([0]), "cache": torch.tensor([7])}
        make.reader(publisher, strict=False, **reading).pull(model)
        assert same(model, {"w": trained["w"].bfloat16(), "count": trained["count"], "cache": torch.tensor([7])})


def test_weights_that_are_tied_on_one_side(make, device):
    publisher, one, other = make.publisher(), torch.zeros(4), torch.zeros(4)
    reader = make.reader(publisher)
    publisher.publish(dict.fromkeys("ab", torch.ones(4)))
    reader.pull({"a": one, "b": other})
    assert one.all() and other.all()
    for value, published, model in ((2, "ab", "b"), (3, "a", "ab")):
        publisher.publish(dict.fromkeys(published, torch.full([4], float(value))))
        reader.pull(dict.fromkeys(model, one))
        assert (one == value).all()
    publisher.publish({"a": torch.ones(4), "b": torch.ones(4)})
    reader.pull({"a": one, "b": one})
    publisher.publish({"a": torch.zeros(4), "b": -torch.ones(4)})
    with pytest.raises(weights.Mismatch, match='"a" and "b" are tied in the model'):
        reader.pull({"a": one, "b": one})
    assert (one == 1).all()


def test_bad_input_is_named(make):
    publisher, ones = make.publisher(), torch.ones(4)
    publisher.publish({"weight": torch.ones(2, 2)}, 5)
    reader, copying = make.reader(publisher), torch.nn.Linear(2, 2, bias=False)
    copying.register_state_dict_post_hook(lambda _, state, *rest: state.update(weight=state["weight"].clone()))
    refusals = {
        "versions rise": lambda: publisher.publish({"w": ones}, 5),
        "is empty": lambda: publisher.publish({}),
        '"w" is a str': lambda: publisher.publish({"w": "text"}),
        "not a list": lambda: publisher.publish([ones]),
        '"w" is on the meta device': lambda: publisher.publish({"w": ones.to("meta")}),
        '"w" is sparse': lambda: publisher.publish({"w": ones.to_sparse()}),
        '"weight" belongs to a lazy module': lambda: publisher.publish(torch.nn.LazyLinear(2)),
        '"weight" is expanded': lambda: reader.pull({"weight": ones[:2].expand(2, 2)}),
        'gives a copy for "weight"': lambda: reader.pull(copying),
        "not for both": lambda: reader.pull({"w": ones}, 1, after=0),
        "does not lie in": lambda: weights.Part(ones, [6], [3]),
        "no rank 2 among 2": lambda: weights.split(ones, 0, 2, 2),
        "Give the sizes before the split": lambda: weights.fused(ones, {"q": 2, "k": 2}, 0, 0, 2),
        "takes a Publisher's handle": lambda: weights.Reader(publisher.address),
    }
    for cause, call in refusals.items():
        with pytest.raises((weft.InvalidArgument, TypeError), match=cause):
            call()
    assert reader.pull(torch.nn.Linear(2, 2, bias=False)) == 5


@pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch finds no GPU")
@pytest.mark.parametrize("copies_on", ["cpu", "cuda"])
def test_copies_and_tensors_on_either_side_of_the_bus(make, copies_on):
    trainer = {"host": torch.zeros(1 << 20), "gpu": torch.zeros(1 << 20, device="cuda")}
    publisher, model = make.publisher(device=copies_on), zeros_like(trainer)
    reader = make.reader(publisher, device=copies_on)
    torch.cuda._sleep(100_000_000)  # The optimizer's kernels are still in the stream.
    torch._foreach_add_(list(trainer.values()), 1)
    publisher.publish(trainer)
    reader.pull(model)
    assert same(model, trainer)


def test_ranks_at_different_versions_give_a_whole_one_or_none(make, monkeypatch):
    monkeypatch.setattr(weights._peers, "_GRACE_SECONDS", FOR_EVER)  # A slow answer would be another time-out.

    def publish(rank, version):
        rank.publish({"w": weights.split(torch.full([2], version), 0, rank is not first, 2)}, version)

    first = make.publisher(ranks=2, keep=2)
    reader, model = make.reader(first), {"w": torch.zeros(4, dtype=torch.int64)}
    assert reader.latest() is None
    with pytest.raises(weft.TimedOut, match="rank 0 has no version, while rank 1 has not joined"):
        reader.pull(model, timeout=0)
    second = make.publisher(first.handle, rank=1)
    for rank, version in ((first, 1), (second, 1), (first, 2)):
        publish(rank, version)
    assert reader.pull(model) == 1
    publish(first, 3)
    with pytest.raises(weft.TimedOut, match="rank 0 has version 2 and 3, while rank 1 has version 1"):
        reader.pull(model, timeout=0)
    assert model["w"].tolist() == [1] * 4
    with ThreadPoolExecutor() as pool:
        pulled = pool.submit(reader.pull, model, after=1)
        publish(second, 3)
        assert pulled.result() == 3 and model["w"].tolist() == [3] * 4
    with pytest.raises(weights.VersionGone, match="version 2 is no longer published"):
        reader.pull(model, 2)


def test_a_pull_keeps_its_version_while_newer_ones_are_published(make, lane, monkeypatch):
    monkeypatch.setattr(weights._publisher, "_SPARED_SECONDS", FOR_EVER)
    publisher, model = make.publisher(), eight_steps(0)
    publisher.publish(eight_steps(1))
    reader = make.reader(publisher)

    def publish_more():
        for version in (2, 3):
            publisher.publish(eight_steps(version))

    assert reader.pull(model, progress=once(publish_more)) == 1 and same(model, eight_steps(1))
    assert reader.fetch(model) == 3 and same(model, eight_steps(1))
    publisher.close()
    assert reader.pull(model, 3) == 3 and same(model, eight_steps(3))


@pytest.mark.parametrize("staged", [True, False])
def test_a_version_that_is_overwritten_is_never_mixed_in(make, lane, staged):
    publisher, trainer, model = make.publisher(snapshot=False), eight_steps(1), eight_steps(0)
    publisher.publish(trainer)
    reader = make.reader(publisher, staged=staged)

    def step():
        publisher.withdraw(timeout=0)
        torch._foreach_add_(list(trainer.values()), 8 * STEP // 4)
        publisher.publish(trainer)

    with pytest.raises(weights.VersionGone if staged else weights.PartlyWritten, match="withdrawn the version"):
        reader.pull(model, 1, progress=once(step))
    assert same(model, eight_steps(0)) == staged
    assert reader.pull(model, progress=once(step)) == 3 and same(model, eight_steps(3))


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
def test_a_publisher_that_ends_in_mid_pull_leaves_the_model_whole(make, start, lane, how):
    process, handle = start(serve_as_publisher)
    reader, model = make.reader(handle), eight_steps(0)
    assert reader.latest() == 1

    def end_it():
        end(process, how)
        if how == signal.SIGKILL:
            reader._directory._first.endpoint.closed().done(within=60)

    if (lane, how) == ("shm", signal.SIGSTOP):  # Its memory is mapped, so a reader needs nothing of it.
        assert reader.pull(model, progress=once(end_it)) == 1 and same(model, eight_steps(1))
        return
    expected, timeout = (weft.PeerLost, 60) if how == signal.SIGKILL else (weft.TimedOut, 0.5)
    with pytest.raises(expected, match=f"publisher rank 0 at {handle.address}|of version 1"):
        reader.pull(model, timeout=timeout, progress=once(end_it))
    assert same(model, eight_steps(0)) and reader.version is None


def test_a_wait_for_the_next_version_ends_with_the_publisher(make, start):
    process, handle = start(serve_as_publisher)
    reader = make.reader(handle)
    assert reader.latest() == 1
    end(process, signal.SIGKILL)
    with pytest.raises(weft.PeerLost, match="publisher rank 0"):
        reader.pull(eight_steps(0), after=1, timeout=60)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
def test_a_relay_that_ends_in_mid_pull_is_passed_by(make, start, how):
    publisher, model = make.publisher(), eight_steps(0)
    publisher.publish(eight_steps(1))
    process, _ = start(serve_as_relay, publisher.handle, 3 * STEP)
    reader = make.reader(publisher, patience=0.1 if how == signal.SIGSTOP else FOR_EVER)
    reader.pull(model, progress=once(lambda: end(process, how)), timeout=60)
    assert same(model, eight_steps(1))


def test_a_slow_relay_is_passed_by(make, lane):
    publisher, models = make.publisher(), [eight_steps(0), eight_steps(0)]
    publisher.publish(eight_steps(1))
    slow, reader, has_begun, may_go_on = (
        make.reader(publisher),
        make.reader(publisher, patience=0.1),
        threading.Event(),
        threading.Event(),
    )
    with ThreadPoolExecutor() as pool:
        pulled = pool.submit(slow.pull, models[0], progress=once(lambda: (has_begun.set(), may_go_on.wait())))
        has_begun.wait()
        try:
            reader.pull(models[1], timeout=60)
        finally:
            may_go_on.set()
    assert pulled.result() == 1 and all(same(model, eight_steps(1)) for model in models)


def test_a_reader_without_a_copy_passes_on_during_its_pull(make, lane, device):
    publisher, first, second = make.publisher(), eight_steps(0), eight_steps(0)
    publisher.publish(eight_steps(1))
    relay, reader = make.reader(publisher, staged=False), make.reader(publisher, staged=False)
    has_read, pulled = threading.Event(), []
    with ThreadPoolExecutor() as pool:

        def begin_the_other():
            pulled.append(pool.submit(reader.pull, second, progress=once(has_read.set)))
            pulled[0].add_done_callback(lambda _: has_read.set())
            has_read.wait()

        relay.pull(first, progress=once(begin_the_other))
        torch._foreach_zero_(list(first.values()))
    assert pulled[0].result() == 1 and same(second, eight_steps(1)) and bytes_read(reader)[relay.address] >= STEP


def test_a_relay_may_go_on_to_the_next_version(make, lane):
    publisher, first, second = make.publisher(keep=2), eight_steps(0), eight_steps(0)
    publisher.publish(eight_steps(1))
    relay, reader = make.reader(publisher), make.reader(publisher)
    relay.pull(first)
    first["layer.0"].zero_()  # What it passes on is not its model.
    publisher.publish(eight_steps(2))
    reader.pull(second, 1, progress=once(lambda: relay.pull(first)))
    assert same(first, eight_steps(2)) and same(second, eight_steps(1))
    assert bytes_read(reader)[relay.address] >= STEP


@pytest.mark.parametrize("widths", [(1,) * 8, (4, 2, 1, 1)], ids=["alike", "unequal"])
def test_the_source_sends_under_twice_the_model_for_eight_readers(make, lane, widths):
    whole, publisher = eight_steps(1), make.publisher()
    shares = [(rank, ranks) for ranks in widths for rank in range(ranks)]
    readers = [make.reader(publisher) for _ in shares]

    def pull(reader, share):
        mine = {name: torch.zeros(256, 256 // share[1]) for name in whole}
        reader.pull({name: weights.split(tensor, 1, *share) for name, tensor in mine.items()})
        return same(mine, {name: tensor.chunk(share[1], 1)[share[0]] for name, tensor in whole.items()})

    with ThreadPoolExecutor(8) as pool:
        outcomes = pool.map(pull, readers, shares)
        publisher.publish(whole)
        assert all(outcomes)
    assert 1 <= bytes_read(*readers)[publisher.address] / (8 * STEP) < 2


def test_the_handle_lets_its_holder_in_and_nobody_else(make, monkeypatch):
    monkeypatch.setenv("WEFT_TRANSPORTS", "tcp")
    publisher, model = make.publisher(), {"w": torch.zeros(3)}
    publisher.publish({"w": torch.ones(3)})
    handle = pickle.loads(pickle.dumps(publisher.handle))
    assert handle.secret not in repr(handle) and handle.key not in repr(handle)
    with pytest.raises(weft.ConnectionRefused, match="secret"):
        make.reader(dataclasses.replace(handle, secret=None)).pull(model)
    assert make.reader(handle).pull(model) == 1 and model["w"].all()
    assert make.publisher(settings={"secret": "the site's own"}).handle.secret is None


def test_closing_ends_a_pull_that_waits(make):
    reader = make.reader(make.publisher())
    with ThreadPoolExecutor() as pool:
        pulled = pool.submit(reader.pull, {"w": torch.zeros(1)}, timeout=60)
        while not bytes_read(reader).total() and not pulled.done():
            pass
        reader.close()
        assert isinstance(pulled.exception(), weft.Closed)
