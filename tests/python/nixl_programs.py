"""Programs for NIXL. Each runs on the package that the command line names, and reports all that it has seen.

A program asserts what must hold on either package. What it yields must also be the same on both.
"""

import importlib
import inspect
import itertools
import json
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np

PROGRAMS = {}
SIZE = 1 << 20
nixl = None
_names = itertools.count()


def program(function):
    PROGRAMS[function.__name__] = function
    return function


def outcome(function, *arguments, **options):
    """The exception's name, with NIXL's status if it has one, or else the result where that is plain data."""
    try:
        result = function(*arguments, **options)
    except Exception as error:
        name = type(error).__name__
        return [name, str(error).split(":")[0]] if name.startswith("nixl") else name
    return repr(result) if isinstance(result, None | int | str | bytes | tuple | list | dict) else type(result).__name__


def until(condition):
    deadline = time.monotonic() + 30
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.001)
    return result


def side(size=SIZE, **config):
    """An agent with one registered array of random bytes."""
    number = next(_names)
    agent = nixl.nixl_agent(f"agent {number}", nixl.nixl_agent_config(capture_telemetry=True, **config))
    data = np.random.default_rng(number).integers(0, 256, size, np.uint8)
    registered = agent.register_memory([(data.ctypes.data, size, 0, "")], "DRAM")
    return SimpleNamespace(agent=agent, name=agent.name, data=data, base=data.ctypes.data, registered=registered)


def connected():
    here, there = side(), side()
    assert here.agent.add_remote_agent(there.agent.get_agent_metadata()) == there.name.encode()
    return here, there


def finish(agent, handle, *notification):
    assert agent.transfer(handle, *notification) in ("DONE", "PROC")
    until(lambda: agent.check_xfer_state(handle) == "DONE")
    telemetry = agent.get_xfer_telemetry(handle)
    assert 0 <= telemetry.postDuration <= telemetry.xferDuration < 30e6
    assert 0 <= time.monotonic() * 1e6 - telemetry.startTime < 30e6
    return telemetry.totalBytes, telemetry.descCount


def notifications(agent, count):
    arrived = {}

    def have_all():
        for name, new in agent.get_new_notifs().items():
            arrived.setdefault(name, []).extend(new)
        return sum(map(len, arrived.values())) >= count

    until(have_all)
    return arrived


def pages(base, size, count):
    return np.array([(base + page * size, size, 0) for page in range(count)], np.uint64)


def whole(owner, size=SIZE):
    return owner.agent.get_xfer_descs([(owner.base, size, 0)], "DRAM")


def flattened(rows):
    return [(address + block * stride, length) for address, length, _, stride, count in rows for block in range(count)]


@program
def interface():
    for kind in (nixl.nixl_agent, nixl.nixl_agent_config):
        for name, method in sorted(inspect.getmembers(kind, inspect.isfunction)):
            if name == "__init__" or not name.startswith(("_", "weft_")):
                parameters = inspect.signature(method).parameters.values()
                defaults = [list(p.default) if isinstance(p.default, tuple) else p.default for p in parameters]
                yield name, [(p.name, p.kind.name) for p in parameters], repr(defaults)
    yield vars(nixl.nixl_agent_config()), outcome(nixl.nixl_agent_config, sync_mode=1)
    yield sorted(name for name in dir(nixl._bindings) if name.startswith("nixl") and name.endswith(("Error", "DList")))
    yield nixl.DEFAULT_COMM_PORT, nixl.NIXL_INIT_AGENT, [mode.name for mode in nixl.nixl_thread_sync_t]
    yield [(repr(kind), str(kind), int(kind)) for kind in side().agent.nixl_mems.values()]
    yield outcome(nixl.nixl_agent, "")


@program
def backends():
    agent, other = nixl.nixl_agent("bare", nixl.nixl_agent_config(backends=["absent"])), side()
    yield list(agent.backends), "UCX" in agent.get_plugin_list()
    yield outcome(agent.get_agent_metadata), outcome(agent.get_new_notifs), outcome(agent.send_notif, "x", b"")
    yield outcome(agent.register_memory, other.registered)
    yield outcome(agent.add_remote_agent, other.agent.get_agent_metadata())
    yield outcome(agent.create_backend, "absent"), outcome(agent.create_backend, "UCX", {"num_workers": 1})
    yield outcome(agent.create_backend, "UCX", {"num_workers": "1"}), outcome(agent.create_backend, "UCX")
    for name in ("UCX", "absent"):
        yield agent.get_plugin_params(name), agent.get_plugin_mem_types(name)
        yield agent.get_backend_params(name), agent.get_backend_mem_types(name)
        yield outcome(agent.register_memory, other.registered, backends=[name])
        yield outcome(agent.query_memory, other.registered, name)


@program
def descriptor_lists():
    agent = side().agent
    triples, quadruples = [(4096, 16, 0), (2**63 + 1, 32, 1)], [(4096, 16, 0, "a"), (8192, 32, 1, b"b")]
    rows = np.array(triples, np.uint64)
    sources = [triples, quadruples, rows, rows.view(np.int64), rows.astype(np.float64), np.asfortranarray(rows)]
    sources += [rows[:, :2], [], [[1, 2, 3]], [(1, 2)], [(1, 2, 3), (1, 2)], [(1, 2, 3), [1, 2, 3]], ((1, 2, 3),), 5]
    sources += [[(-1, 2, 3)], [(1.5, 2, 3)], [(np.uint64(1), np.int32(2), 3)]]
    sources += [agent.get_xfer_descs(triples, "DRAM"), agent.get_reg_descs(quadruples, "DRAM")]
    for source, memory_type in itertools.product(sources, ("DRAM", "cuda", "tape", None)):
        yield [outcome(make, source, memory_type) for make in (agent.get_xfer_descs, agent.get_reg_descs)]
    yield agent.get_remote_descs([(1, 2, 3, "b")], "VRAM")[0], outcome(agent.get_remote_descs, triples, "VRAM")

    for descs, items in ((sources[-2], triples), (sources[-1], quadruples)):
        yield repr((descs.getType(), descs.descCount(), descs.isEmpty(), descs[0], descs[1])), bool(descs)
        copy = agent.deserialize_descs(agent.get_serialized_descs(descs))
        yield copy == descs, pickle.loads(pickle.dumps(descs)) == descs, descs.index(items[1])
        copy.append(items[0])
        copy.addDesc(items[1])
        copy[0] = items[1]
        copy.remDesc(1)
        yield copy == descs, repr([copy[index] for index in range(copy.descCount())])
        yield outcome(copy.remDesc, 3), outcome(copy.index, (9, 9, 9, "")), outcome(copy.addDesc, (1, 2))
        copy.clear()
        yield copy.isEmpty(), type(descs)(nixl.DRAM_SEG, 2).descCount(), bool(copy)
    yield sources[-1].trim()[1]


@program
def tensors():
    torch = importlib.import_module("torch")
    here, there = side(), side()
    source, target = torch.arange(160.0).reshape(10, 16), torch.zeros(10, 16)
    here.agent.register_memory(target)
    yield there.agent.register_memory([source[:5], source[5:]]).descCount()
    yield [outcome(here.agent.get_xfer_descs, odd) for odd in (source.T, [source, source.T], source[0])]
    here.agent.add_remote_agent(there.agent.get_agent_metadata())
    theirs = here.agent.deserialize_descs(there.agent.get_serialized_descs(there.agent.get_xfer_descs(list(source))))
    handle = here.agent.initialize_xfer("READ", here.agent.get_xfer_descs(list(target)[::-1]), theirs, there.name)
    yield finish(here.agent, handle), here.agent.query_xfer_backend(handle)
    assert torch.equal(target, source.flip(0))


@program
def registration():
    here = side()
    agent, base = here.agent, here.base
    for descs, memory_type in [
        ([(base, 16, 0, "")], "FILE"),
        ([(base, 16, 0, "")], "VRAM"),
        ([(0, 16, 0, "")], "DRAM"),
        ([(base, 16, 0)], "DRAM"),
        ([(base, 0, 0, "")], "DRAM"),
        (nixl.nixlRegDList(nixl.DRAM_SEG), None),
    ]:
        yield outcome(agent.register_memory, descs, memory_type)
    yield outcome(agent.deregister_memory, agent.get_reg_descs([(base + 8, 16, 0, "")], "DRAM"))
    yield outcome(agent.deregister_memory, here.registered.trim())
    agent.register_memory(here.registered)
    for _ in range(3):
        yield outcome(agent.prep_xfer_dlist, "", whole(here)), outcome(agent.deregister_memory, here.registered)


@program
def prepared_transfers():
    here, there = connected()
    agent, random = here.agent, np.random.default_rng(1)
    mine = agent.prep_xfer_dlist("NIXL_INIT_AGENT", pages(here.base, 4096, 256), "DRAM")
    theirs = agent.prep_xfer_dlist(there.name.encode(), pages(there.base, 4096, 256), "DRAM")
    here_pages, there_pages = here.data.reshape(256, -1), there.data.reshape(256, -1)
    for operation, kind in itertools.product(("READ", "WRITE"), (np.int32, np.uint32, np.int64, list)):
        local, remote = random.permutation(256)[:100], random.permutation(256)[:100]
        expected_here, expected_there = here_pages.copy(), there_pages.copy()
        if operation == "READ":
            expected_here[local] = there_pages[remote]
        else:
            expected_there[remote] = here_pages[local]
        indices = [side.tolist() if kind is list else side.astype(kind) for side in (local, remote)]
        handle = agent.make_prepped_xfer(operation, mine, indices[0], theirs, indices[1], operation)
        indices[0][0] = indices[1][0] = 0
        yield finish(agent, handle), repr(notifications(there.agent, 1))
        assert (here_pages == expected_here).all() and (there_pages == expected_there).all()
        agent.release_xfer_handle(handle)
        agent.release_xfer_handle(handle)
    for skip in (False, True):
        handle = agent.make_prepped_xfer("READ", mine, [0, 1, 2, 5], theirs, [1, 2, 3, 4], skip_desc_merge=skip)
        yield finish(agent, handle)
    agent.release_dlist_handle(mine)
    theirs.release()
    yield finish(agent, handle), repr(mine).split()[-1]


@program
def strided_and_irregular_lists():
    """Random lists over several regions, against a copy of each descriptor in turn."""
    here, there, random = side(), side(), np.random.default_rng(2)
    second = np.zeros(SIZE, np.uint8)
    there.agent.register_memory([(second.ctypes.data, SIZE, 0, "")], "DRAM")
    here.agent.add_remote_agent(there.agent.get_agent_metadata())
    for trial in range(24):
        shapes = [(int(random.choice([1, 24, 100, 512])), int(random.integers(1, 9))) for _ in range(40)]
        sides = []
        for bases in ([here.base], [there.base, second.ctypes.data]):
            rows = [
                (int(random.choice(bases)) + slot * 16384 + int(random.integers(99)), length, 0, stride, count)
                for slot, (length, count) in zip(random.permutation(64).tolist(), shapes, strict=False)
                for stride in [length + int(random.choice([0, 0, 7, 512]))]
            ]
            flat = [(address, length, 0) for address, length in flattened(rows)]
            sides.append((np.array(rows, np.uint64) if random.integers(2) else flat, flat))
        (local, local_flat), (remote, remote_flat) = sides
        mine, theirs = (
            here.agent.prep_xfer_dlist("", local, "DRAM"),
            here.agent.prep_xfer_dlist(there.name, remote, "DRAM"),
        )
        indices = random.permutation(len(local_flat))[:60]
        arrays = [here.data, there.data, second]
        expected = [array.copy() for array in arrays]

        def view(address, length, _, arrays=arrays, expected=expected):
            offsets = [address - array.ctypes.data for array in arrays]
            return next(copy[at : at + length] for copy, at in zip(expected, offsets, strict=True) if 0 <= at < SIZE)

        for index in indices:
            source, target = (view(*local_flat[index]), view(*remote_flat[index]))[:: 1 if trial % 2 else -1]
            target[:] = source
        handle = here.agent.make_prepped_xfer("WRITE" if trial % 2 else "READ", mine, indices, theirs, indices)
        yield finish(here.agent, handle)[0]
        assert all((array == copy).all() for array, copy in zip(arrays, expected, strict=True))


@program
def long_lists():
    here, there, count = *connected(), SIZE // 4
    rows = np.zeros((count, 3), np.uint64)
    rows[:, 0], rows[:, 1] = np.arange(count) * 4, 4
    order = np.random.default_rng(3).permutation(count)
    mine = here.agent.prep_xfer_dlist("", rows + np.uint64([here.base, 0, 0]), "DRAM")
    theirs = here.agent.prep_xfer_dlist(there.name, rows[order] + np.uint64([there.base, 0, 0]), "DRAM")
    chosen = np.arange(0, count, 512)
    yield finish(here.agent, here.agent.make_prepped_xfer("READ", mine, chosen, theirs, chosen))
    assert (here.data.view(np.uint32)[chosen] == there.data.view(np.uint32)[order[chosen]]).all()


@program
def unprepared_lists_of_any_length():
    here, there, random, second = side(), side(), np.random.default_rng(4), np.zeros(SIZE, np.uint8)
    there.agent.register_memory([(second.ctypes.data, SIZE, 0, "")], "DRAM")
    here.agent.add_remote_agent(there.agent.get_agent_metadata())
    for count, operation in itertools.product((1, 2, 256, 257), ("READ", "WRITE")):
        lengths = random.integers(1, 2049, count)
        mine, theirs = (
            [arrays[at % len(arrays)][at * 2048 :][:size] for at, size in zip(places, lengths, strict=False)]
            for arrays in ([here.data], [there.data, second])
            for places in [random.permutation(512)]
        )
        expected = [piece.copy() for piece in (theirs if operation == "READ" else mine)]
        rows = [[(piece.ctypes.data, len(piece), 0) for piece in pieces] for pieces in (mine, theirs)]
        descs = [here.agent.get_xfer_descs(each, "DRAM") for each in rows]
        yield finish(here.agent, here.agent.initialize_xfer(operation, *descs, there.name, operation))[0]
        yield repr(notifications(there.agent, 1))
        assert all((a == b).all() and (b == c).all() for a, b, c in zip(expected, mine, theirs, strict=True))
    for row in [(there.base + SIZE - 15, 16, 0), (there.base, 16, 1), (8, 16, 0)]:
        refused = here.agent.get_xfer_descs([row], "DRAM")
        yield outcome(here.agent.initialize_xfer, "READ", whole(here, 16), refused, there.name)


@program
def lists_that_are_refused():
    here, there = connected()
    prepare, base = here.agent.prep_xfer_dlist, there.base
    for row in [(base - 1, 16, 0), (base + SIZE - 15, 16, 0), (base + SIZE - 16, 16, 0), (base, 16, 1), (base, 0, 0)]:
        descs = here.agent.get_xfer_descs([(base, 16, 0), row], "DRAM")
        yield outcome(prepare, there.name, descs), here.agent.check_remote_metadata(there.name, descs)
    for length, stride, count in [(16, 8, 4), (16, 0, 1), (16, 32, 0), (0, 32, 2), (16, SIZE // 2, 2), (16, SIZE, 2)]:
        yield outcome(prepare, there.name, np.array([(base, length, 0, stride, count)], np.uint64), "DRAM")
    rows = np.array([(base, 16, 0, 32, 4)] * 4, np.uint64)
    yield [outcome(prepare, there.name, odd, "DRAM") for odd in (rows[::2], rows[:0], rows.astype(float), rows[:, :4])]
    yield outcome(prepare, there.name, rows), outcome(prepare, there.name, rows, "VRAM")
    yield outcome(prepare, "stranger", rows, "DRAM"), outcome(prepare, "", rows, "DRAM")
    yield outcome(prepare, there.name, nixl.nixlXferDList(nixl.DRAM_SEG)), outcome(prepare, "", here.registered)


@program
def transfers_that_are_refused():
    here, there = connected()
    agent, before = here.agent, here.data.copy()
    mine = agent.prep_xfer_dlist("", [(here.base, 16, 0), (here.base + 16, 32, 0)], "DRAM")
    theirs = agent.prep_xfer_dlist(there.name, [(there.base, 16, 0), (there.base + 16, 32, 0)], "DRAM")
    for local, remote in [([0], [1]), ([0, 1], [1, 0]), ([2], [0]), ([0], [2]), ([-1], [1]), ([0], [0, 1]), ([], [])]:
        yield outcome(agent.make_prepped_xfer, "READ", mine, local, theirs, remote)
    for odd in ([0.5], np.zeros((1, 1), np.int32), 0):
        yield outcome(agent.make_prepped_xfer, "READ", mine, odd, theirs, [0])
    for operation, local, remote in [("COPY", mine, theirs), ("READ", theirs, mine), ("READ", mine, mine)]:
        yield outcome(agent.make_prepped_xfer, operation, local, [0], remote, [0])
    yield outcome(agent.make_prepped_xfer, "READ", mine, [0], theirs, [0], None)
    for arguments in [
        (whole(here, 16), whole(there, 17), there.name),
        (whole(here), whole(there), "stranger"),
        (whole(there), whole(there), there.name),
        (whole(here), whole(here), there.name),
        (here.registered, whole(there), there.name),
    ]:
        yield outcome(agent.initialize_xfer, "READ", *arguments)
    unposted = agent.initialize_xfer("READ", whole(here), whole(there), there.name)
    yield outcome(agent.check_xfer_state, unposted), outcome(agent.get_xfer_telemetry, unposted)
    yield outcome(nixl.nixl_agent("quiet").get_xfer_telemetry, unposted), outcome(agent.release_xfer_handle, unposted)
    assert (here.data == before).all()


@program
def telemetry_by_variable():
    for value, captures in (("y", False), ("n", True)):
        with mock.patch.dict(os.environ, NIXL_TELEMETRY_ENABLE=value):
            here = side()
            here.agent = nixl.nixl_agent(here.name, nixl.nixl_agent_config(capture_telemetry=captures))
        here.agent.register_memory(here.registered)
        handle = here.agent.initialize_xfer("READ", whole(here, 0), whole(here, 0), here.name)
        yield outcome(finish, here.agent, handle)


@program
def notifications_of_every_size():
    here, there = connected()
    handle = here.agent.initialize_xfer("WRITE", whole(here), whole(there), there.name, b"first")
    large = bytes(range(256)) * 1000
    for replacement in ((), (), ("second",), (), (large,)):
        finish(here.agent, handle, *replacement)
    assert notifications(there.agent, 5) == {here.name: [b"first"] * 2 + [b"second"] * 2 + [large]}
    empty = here.agent.initialize_xfer("READ", whole(here, 0), whole(there, 0), there.name, b"nothing")
    yield finish(here.agent, empty), repr(notifications(there.agent, 1))
    sent = [large[:size] for size in (0, 1, 33, 65519, 65520, 65521, 65536, 200000, 2)]
    for message in sent:
        here.agent.send_notif(there.name, message)
    assert sorted(notifications(there.agent, len(sent))[here.name]) == sorted(sent)

    yield outcome(here.agent.send_notif, "stranger", b""), outcome(here.agent.send_notif, there.name, 5)
    yield outcome(there.agent.send_notif, here.name, b"it has not been added")
    for text in ("one:é", "two", "three"):
        here.agent.send_notif(there.name, text)
    until(lambda: there.agent.check_remote_xfer_done(here.name, b"ree", tag_is_prefix=False))
    yield [there.agent.check_remote_xfer_done(here.name, tag) for tag in (b"ne", b"one", b"one")]
    yield repr(there.agent.update_notifs()), there.agent.get_new_notifs()


@program
def notifications_that_nobody_asks_for():
    here, there = connected()
    handle = here.agent.initialize_xfer("READ", whole(here, 64), whole(there, 64), there.name, bytes(60_000))
    for _ in range(150):
        finish(here.agent, handle)
    yield len(notifications(there.agent, 150)[here.name])


@program
def loopback():
    here = side()
    halves = [here.agent.get_xfer_descs([(here.base + offset, 4096, 0)], "DRAM") for offset in (0, 4096)]
    yield finish(here.agent, here.agent.initialize_xfer("WRITE", *halves, here.name, b"moved"))
    assert (here.data[:4096] == here.data[4096:8192]).all()
    later = np.zeros(4096, np.uint8)
    registered = here.agent.register_memory([(later.ctypes.data, 4096, 0, "")], "DRAM")
    yield finish(here.agent, here.agent.initialize_xfer("WRITE", halves[0], registered.trim(), here.name))
    assert (later == here.data[:4096]).all()
    here.agent.deregister_memory(registered)
    yield outcome(here.agent.prep_xfer_dlist, here.name, registered.trim())
    here.agent.send_notif(here.name, b"said")
    yield repr(notifications(here.agent, 2)), here.agent.check_remote_metadata(here.name)


@program
def metadata():
    here, there = connected()
    agent, blob = here.agent, there.agent.get_agent_metadata()
    yield [outcome(agent.add_remote_agent, odd) for odd in (b"", b"junk", None, agent.get_agent_metadata(), blob)]
    yield outcome(agent.add_remote_agent, nixl.nixl_agent(there.name).get_agent_metadata())
    yield [outcome(agent.make_connection, name) for name in (there.name, here.name, "stranger")]
    mine, theirs = agent.prep_xfer_dlist("", whole(here)), agent.prep_xfer_dlist(there.name, whole(there))
    handle = agent.make_prepped_xfer("READ", mine, [0], theirs, [0])
    yield [outcome(agent.remove_remote_agent, name) for name in ("stranger", here.name, there.name)]
    for _ in range(2):
        yield agent.check_remote_metadata(there.name), outcome(agent.transfer, handle)
        yield outcome(agent.make_prepped_xfer, "READ", mine, [0], theirs, [0])
        agent.add_remote_agent(blob)
    yield finish(agent, agent.initialize_xfer("READ", whole(here), whole(there), there.name))
    assert (here.data == there.data).all()


@program
def partial_metadata():
    here, there, more = side(), side(), np.ones(4096, np.uint8)
    extra = there.agent.get_reg_descs([(more.ctypes.data, 4096, 0, "")], "DRAM")
    partial = there.agent.get_partial_agent_metadata
    yield outcome(partial, extra)
    there.agent.register_memory(extra)
    for blob in (
        partial(extra),
        partial(nixl.nixlRegDList(nixl.DRAM_SEG)),
        partial(extra),
        partial(there.registered, True),
    ):
        yield outcome(here.agent.add_remote_agent, blob)
        yield [here.agent.check_remote_metadata(there.name, descs) for descs in (None, extra.trim(), whole(there))]
    yield finish(here.agent, here.agent.initialize_xfer("READ", whole(here, 4096), extra.trim(), there.name))
    assert here.data[:4096].all()


@program
def addresses_that_are_registered_again():
    def read(here, there, offset, size):
        here.data[:] = 0
        theirs = here.agent.get_xfer_descs([(there.base + offset, size, 0)], "DRAM")
        yield finish(here.agent, here.agent.initialize_xfer("READ", whole(here, size), theirs, there.name))
        assert (here.data[:size] == there.data[offset : offset + size]).all()

    for is_partial in (False, True):
        here, there = connected()
        old = there.agent.get_agent_metadata()
        there.agent.deregister_memory(there.registered)
        part = there.agent.register_memory([(there.base + 4096, 8192, 0, "")], "DRAM")
        new = there.agent.get_partial_agent_metadata(part) if is_partial else there.agent.get_agent_metadata()
        here.agent.add_remote_agent(new)
        yield from read(here, there, 4096, 4096)
        if not is_partial:
            here.agent.add_remote_agent(old)
            yield from read(here, there, 8192, 4096)

    here, there = connected()
    part = there.agent.register_memory([(there.base + 4096, 8192, 0, "")], "DRAM")
    here.agent.add_remote_agent(there.agent.get_partial_agent_metadata(part))
    yield from read(here, there, 0, SIZE)
    there.agent.deregister_memory(there.registered)
    yield from read(here, there, 4096, 8192)


@program
def metadata_by_address():
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        ports = [first.getsockname()[1], second.getsockname()[1]]
    here, there = (side(enable_listen_thread=True, listen_port=port) for port in ports)
    yield [outcome(call) for call in (here.agent.send_local_metadata, here.agent.invalidate_local_metadata)]
    yield outcome(here.agent.fetch_remote_metadata, there.name)
    here.agent.fetch_remote_metadata(there.name, "127.0.0.1", ports[1])
    here.agent.send_local_metadata("127.0.0.1", ports[1])
    until(lambda: here.agent.check_remote_metadata(there.name) and there.agent.check_remote_metadata(here.name))
    yield finish(here.agent, here.agent.initialize_xfer("WRITE", whole(here), whole(there), there.name))
    assert (here.data == there.data).all()
    here.agent.invalidate_local_metadata("127.0.0.1", ports[1])
    until(lambda: not there.agent.check_remote_metadata(here.name))
    here.agent.send_partial_agent_metadata(here.registered, True, ip_addr="127.0.0.1", port=ports[1])
    until(lambda: there.agent.check_remote_metadata(here.name, whole(here)))


@program
def threads():
    here, there = (side(sync_mode=nixl.nixl_thread_sync_t.NIXL_THREAD_SYNC_STRICT) for _ in range(2))
    here.agent.add_remote_agent(there.agent.get_agent_metadata())
    mine = here.agent.prep_xfer_dlist("", pages(here.base, 8192, 128), "DRAM")
    theirs = here.agent.prep_xfer_dlist(there.name, pages(there.base, 8192, 128), "DRAM")

    def write(first):
        for page in range(first, 128, 4):
            finish(here.agent, here.agent.make_prepped_xfer("WRITE", mine, [page], theirs, [page], bytes([page])))

    writers = [threading.Thread(target=write, args=(first,)) for first in range(4)]
    for writer in writers:
        writer.start()
    yield repr(sorted(notifications(there.agent, 128)[here.name]))
    for writer in writers:
        writer.join()
    assert (here.data == there.data).all()


@program
def a_peer_that_stops_and_dies():
    """Over tcp, where a transfer needs the peer to run."""
    command = [sys.executable, __file__, sys.argv[1], "--serve"]
    variables = os.environ | {"UCX_TLS": "tcp,self", "WEFT_TRANSPORTS": "tcp"}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=variables) as process:
        try:
            blob, base = json.loads(next(line for line in process.stdout if line.startswith(b'["')))
            here = side()
            name = here.agent.add_remote_agent(bytes.fromhex(blob))
            theirs = here.agent.get_xfer_descs([(base, SIZE, 0)], "DRAM")
            handle = here.agent.initialize_xfer("READ", whole(here), theirs, name)
            yield finish(here.agent, handle)
            process.send_signal(signal.SIGSTOP)
            os.waitid(os.P_PID, process.pid, os.WSTOPPED)
            yield here.agent.transfer(handle), outcome(here.agent.transfer, handle)
            yield here.agent.check_xfer_state(handle), outcome(here.agent.get_xfer_telemetry, handle)
        finally:
            process.kill()
    yield until(lambda: (state := outcome(here.agent.check_xfer_state, handle)) != "'PROC'" and state)
    yield outcome(here.agent.release_xfer_handle, handle), outcome(here.agent.remove_remote_agent, name)
    yield here.agent.check_remote_metadata(name), outcome(here.agent.send_notif, name, b"")


@program
def raw_buffers():
    here, addresses = side(), [nixl._utils.malloc_passthru(4096) for _ in range(2)]
    logger = importlib.import_module(f"{nixl.__name__}.logging").get_logger("program")
    nixl._utils.ba_buf(addresses[0], 4096)
    lists = [here.agent.register_memory([(address, 4096, 0, "")], "DRAM") for address in addresses]
    yield finish(here.agent, here.agent.initialize_xfer("WRITE", lists[0].trim(), lists[1].trim(), here.name))
    yield nixl._utils.verify_transfer(*addresses, 4096), logger.name.split(".")[-1]
    for descs, address in zip(lists, addresses, strict=True):
        here.agent.deregister_memory(descs)
        nixl._utils.free_passthru(address)


def serve():
    there = side()
    there.agent = nixl.nixl_agent("server")  # The name that `side` gave it is also that of the other process's.
    there.agent.register_memory(there.registered)
    print(json.dumps([there.agent.get_agent_metadata().hex(), there.base]), flush=True)
    sys.stdin.read()


def run_all(report):
    global _names
    seen = {}
    for name, function in PROGRAMS.items():
        _names, seen[name] = itertools.count(), {"seen": [], "failure": None}
        try:
            for observation in function():
                seen[name]["seen"].append(observation)
        except Exception:
            seen[name]["failure"] = traceback.format_exc()
    report.write_text(json.dumps(seen))


if __name__ == "__main__":
    if sys.argv[1] == "nixl":
        # NIXL's protobuf crashes if it is loaded after that of conda-forge's PyTorch, which `import nixl` imports.
        importlib.import_module("nixl_cu12")
    nixl = importlib.import_module(sys.argv[1])
    if sys.argv[2] == "--serve":
        serve()
    else:
        run_all(Path(sys.argv[2]))
        if sys.argv[1] == "nixl":
            os._exit(0)  # With PyTorch loaded, it crashes as the process exits.
