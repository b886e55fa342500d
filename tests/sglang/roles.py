"""What runs in a server's processes: the calls that SGLang's launcher and schedulers make, without a model."""

import collections
import pickle
import sys
import time
from pathlib import Path

import numpy as np
import sglang.srt.disaggregation.nixl
import sglang.srt.model_loader  # noqa: F401 - Or each fork would import these two.
from pools import Pools
from sglang.srt.disaggregation.base.conn import KVPoll
from sglang.srt.disaggregation.common.conn import KVTransferError
from sglang.srt.disaggregation.mode import DisaggregationMode
from sglang.srt.disaggregation.utils import KVClassType, TransferBackend, get_kv_class
from sglang.srt.managers.disagg_service import start_disagg_service
from sglang.srt.plugins import load_plugins
from sglang.srt.runtime_context import SpawnRanks, get_disagg, get_parallel, publish
from sglang.srt.server_args import prepare_server_args

PATIENCE_S = 120


def wait_until(condition, what):
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.002)


def class_of(kind):
    return get_kv_class(TransferBackend(get_disagg().disaggregation_transfer_backend), kind)


class Launcher:
    """A server's first process, which reads the flags and runs the bootstrap server."""

    def __init__(self, flags):
        load_plugins()
        self._server_args = prepare_server_args(flags)
        self._server_args.resolve_once()
        publish(self._server_args, role="tokenizer")
        self._bootstrap_server = start_disagg_service()

    def server_args(self):
        return pickle.dumps(self._server_args)

    def manager_class(self):
        return class_of(KVClassType.MANAGER).__name__

    def has_imported(self, module):
        return module in sys.modules


class Rank:
    def __init__(self, pickled_server_args, rank, model):
        server_args = pickle.loads(pickled_server_args)
        load_plugins()
        publish(server_args, role="scheduler", ranks=SpawnRanks(world_rank=rank, gpu_id=0))
        mode = DisaggregationMode(server_args.disaggregation_mode)
        self._model, self._requests = model, {}
        self._pools = Pools(model, mode == DisaggregationMode.PREFILL, rank, server_args.tp_size)
        args = self._pools.kv_args(rank)
        args.ib_device = get_disagg().disaggregation_ib_device
        if server_args.disaggregation_transfer_backend == "nixl":  # SGLang would call it VRAM, which NIXL refuses.
            args.kv_data_mem_kinds = ["DRAM"] * len(args.kv_data_ptrs)
        with get_parallel().override(pp_group=None):  # The ranks form no process group.
            self._manager = class_of(KVClassType.MANAGER)(args, mode, server_args, model.is_mla)
        if model.prepares_state:
            self._manager._prepared_state_components = frozenset(range(len(model.state)))

    def _places(self, request):
        """Its pages, its slot for auxiliary data, and its places for each kind of state."""
        pages, (slot,), *state = (self._pools.places(request, kind) for kind in ("kv", "aux", *self._model.state))
        return np.array(pages, np.int32), slot, state or None

    def outcome(self, request):
        """Waits for its end, and gives "" or the reason for its failure."""
        party = self._requests.pop(request.room)
        wait_until(lambda: party.poll() in (KVPoll.Success, KVPoll.Failed), f"the end of room {request.room}")
        if party.poll() == KVPoll.Success:
            party.clear()
            return ""
        try:
            party.failure_exception()
        except KVTransferError as error:
            return str(error)

    def abort(self, request):
        self._requests[request.room].abort()

    def bytes_by_lane(self):
        totals = collections.Counter()
        for row in self._manager.weft_agent.weft_worker.metrics().operations:
            totals[row.lane] += row.bytes
        return +totals

    def wait_until_holding(self, holdings):
        wait_until(lambda: self.holdings() == holdings, f"the process to hold {holdings} again")

    def holdings(self):
        own = Path("/proc/self")
        return {"descriptors": len([*(own / "fd").iterdir()]), "mappings": (own / "maps").read_text().count("memfd:")}


class PrefillRank(Rank):
    def open(self, request, bootstrap):
        self._pools.fill(request)
        self._requests[request.room] = class_of(KVClassType.SENDER)(self._manager, bootstrap, request.room)

    def admit(self, request):
        sender, (pages, slot, _) = self._requests[request.room], self._places(request)
        wait_until(lambda: sender.poll() != KVPoll.Bootstrapping, f"decode's pages for room {request.room}")
        sender.init(len(pages), slot)

    def send(self, request, chunk):
        pages, _, state = self._places(request)
        is_last = chunk == request.chunks - 1
        self._requests[request.room].send(np.array_split(pages, request.chunks)[chunk], state if is_last else None)

    def wait_until_writing(self, request):
        wait_until(lambda: self._manager.awaits_dequeued_chunk(request.room), "the worker to take a chunk")

    def wait_until_chunks_landed(self, request, count):
        wait_until(lambda: self._manager.send_counts(request.room)[1] == count, f"{count} chunks to land")

    def cut_connections(self):
        for name in self._manager.decode_kv_args_table:
            self._manager.weft_agent._known(name).endpoint.close().wait()


class DecodeRank(Rank):
    def claim_backend(self, name):
        self._manager.transfer_backend = name

    def reaches(self, bootstrap):
        return self._manager.try_ensure_parallel_info(bootstrap)

    def open(self, request, bootstrap):
        assert self.reaches(bootstrap)
        receiver = self._requests[request.room] = class_of(KVClassType.RECEIVER)(self._manager, bootstrap, request.room)
        receiver.init(0)
        receiver.send_metadata(*self._places(request))

    def may_free(self, request):
        """Whether prefill has said that it writes no more into the pages of this aborted request."""
        return self._manager.is_abort_release_safe(request.room, 1)

    def wait_until_free(self, request):
        wait_until(lambda: self.may_free(request), "prefill to acknowledge the abort")

    def take(self, request):
        return self._pools.take(request)

    def is_blank(self):
        return self._pools.is_blank()
